"""How requests must be worded for an agent to take them as they are meant."""

from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

from acp_bridge._acp import verbs
from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch
from acp_bridge._providers.setup import Setup

ESCAPE = "\u200b"
"""In front of a text, it keeps an agent from reading a command there. White space does not."""


class Dialect:
    """The defaults follow the protocol."""

    renews_system_prompt = False
    """Whether it is known to heed the system prompt that a conversation is resumed with."""

    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        """What to lay over every request that opens a session. Raises to refuse this version."""
        return {}

    def system_prompt_fields(self, agent: Agent, text: str) -> dict[str, Any] | None:
        """What to add to a request that opens a session; None if it must ride on a prompt."""
        return verbs.system_prompt_fields(agent, text)

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        """Runs once for each session that the provider has just made."""

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind | None:
        """What the agent would make of a prompt, or None to go by the trait `commands`.

        `listed` has the names of the commands that the process last announced.
        """
        return None

    def as_text(self, blocks: Sequence[Block]) -> list[Block]:
        """Applied to every prompt that is not to be a command, with all that rides along."""
        return [escaped(block) for block in blocks]

    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        """Globs for the types of attached bytes that reach the model. It runs in a thread.

        The protocol cannot say which these are, and agents drop the others without an error.
        """
        return ("*",)

    def reword(self, blocks: list[Block]) -> list[Block]:
        """A prompt in the form in which all of it reaches the model."""
        return blocks


def command_name(block: Block, signs: str = "/") -> str | None:
    """The word after the sign that a block of text begins with, white space aside."""
    text = block["text"].lstrip() if block["type"] == "text" else ""
    return text.split(maxsplit=1)[0][1:] if text and text[0] in signs else None


def escaped(block: Block, signs: str = "/") -> Block:
    """The block as plain text, if it begins with one of the signs."""
    if command_name(block, signs) is None:
        return block
    return block | {"text": ESCAPE + block["text"]}


def with_plain_path(block: Block) -> Block:
    """For an agent that takes what follows a link's `file://` for a path, escapes and all."""
    if block["type"] != "resource_link" or not block["uri"].startswith("file://"):
        return block
    return block | {"uri": unquote(block["uri"].replace("file://localhost/", "file:///", 1))}
