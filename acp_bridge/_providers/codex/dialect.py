"""What a session of codex is opened with, and what codex makes of a prompt."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._model.content import COMMON_IMAGES, Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch
from acp_bridge._providers.codex.config import PACKAGE
from acp_bridge._providers.codex.folder import folder_of
from acp_bridge._providers.codex.preload import check_preload
from acp_bridge._providers.dialect import ESCAPE, Dialect
from acp_bridge._providers.setup import Setup

# It has no command that drops the conversation. Other names are text.
_KINDS: dict[str, CommandKind] = {
    "compact": "turn",
    "goal": "turn",
    "logout": "forbidden",
    "mcp": "local",
    "plan": "local",
    "rename": "local",
    "review": "turn",
    "review-branch": "turn",
    "review-commit": "turn",
    "skills": "local",
    "status": "local",
}
# 2.13 skips white space, as JavaScript defines it, both before and after the slash.
_COMMAND = re.compile(r"[\s\ufeff]*/[\s\ufeff]*([^\s\ufeff]+)(.*)", re.DOTALL)
# Which of a folder's settings are loaded has changed between versions, and may change again.
_NEWEST_KNOWN_TO_UNLOAD = (2, 14)


class CodexDialect(Dialect):
    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        check_preload(agent, PACKAGE)
        folder = folder_of(setup)
        measures = folder.measures
        obstacle = measures.obstacle
        if measures.unloads and agent.version[:2] > _NEWEST_KNOWN_TO_UNLOAD:
            files = ", ".join(map(str, folder.kept_out))
            obstacle = f"This version of codex-acp is not known to keep out {files}."
        if obstacle:
            raise BridgeError(
                "unsupported",
                f"{agent.provider} will not start in {launch.cwd}. {obstacle} If you trust the "
                "folder, set trust_folder=True on the provider, or pass --trust-folder.",
            )
        if measures.unloads:
            # Up to 2.13 it trusts the directory as it is spelled here, whatever it is told, and
            # looks it up without the dot.
            return {"cwd": os.path.join(launch.cwd, ".")}
        return {}

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        if agent.can("title"):  # or 2.13 shows the prompt to another model, to make one up
            await client.call("session/set_title", {"sessionId": client.session_id, "title": title})

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        name, argument = split_command(blocks[0])
        name = name.lower()
        if name in ("goal", "review-branch", "review-commit") and not argument:
            return "local"  # it only prints how to use it
        if name == "goal" and argument.lower() in ("clear", "pause"):
            return "local"
        return _KINDS.get(name, "none")

    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        return COMMON_IMAGES  # 2.13 pastes other bytes into the prompt, as base64.

    def as_text(self, blocks: Sequence[Block]) -> list[Block]:
        """Only the first block can be a command, and only under a name that codex knows."""
        first, *others = blocks
        if split_command(first)[0].lower() in _KINDS:
            first = first | {"text": ESCAPE + first["text"]}
        return [first, *others]


def split_command(block: Block) -> tuple[str, str]:
    """The name and the argument, or two empty texts if the block is no command."""
    found = _COMMAND.match(block["text"]) if block["type"] == "text" else None
    return (found[1], found[2].strip()) if found else ("", "")
