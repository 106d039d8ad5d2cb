"""What a session of codex is opened with, and what codex makes of a prompt."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch
from acp_bridge._providers.codex.config import is_older
from acp_bridge._providers.codex.folder import Measures, folder_of
from acp_bridge._providers.dialect import ESCAPE, Dialect
from acp_bridge._providers.setup import Setup

# Neither generation has a command that drops the conversation. Other names are text.
_COMMON: dict[str, CommandKind] = {
    "compact": "turn",
    "logout": "forbidden",
    "review": "turn",
    "review-branch": "turn",
    "review-commit": "turn",
}
# Its init is a prompt, whose write asks as any other does.
_OLDER: dict[str, CommandKind] = {**_COMMON, "init": "turn"}
_CURRENT: dict[str, CommandKind] = {
    **_COMMON,
    "goal": "turn",
    "mcp": "local",
    "plan": "local",
    "rename": "local",
    "skills": "local",
    "status": "local",
}
# 2.13 skips white space, as JavaScript defines it, both before and after the slash.
_COMMAND = re.compile(r"[\s\ufeff]*/[\s\ufeff]*([^\s\ufeff]+)(.*)", re.DOTALL)
_OLDER_COMMAND = re.compile(r"/(\S+)(.*)", re.DOTALL)


class CodexDialect(Dialect):
    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        folder = folder_of(setup)
        measures = folder.older if is_older(agent) else folder.current
        obstacle = measures.obstacle
        if measures.guards and not _can_guard(agent, measures):
            files = ", ".join(map(str, folder.kept_out))
            obstacle = f"This version of codex-acp is not known to keep out {files}."
        if obstacle:
            raise BridgeError(
                "unsupported",
                f"{agent.provider} will not start in {launch.cwd}. {obstacle} If you trust the "
                "folder, set trust_folder=True on the provider, or pass --trust-folder.",
            )
        if measures.unloads and not is_older(agent):
            # 2.13 trusts the directory as it is spelled here, and looks it up without the dot.
            return {"cwd": os.path.join(launch.cwd, ".")}
        return {}

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        if agent.can("title"):  # or 2.13 shows the prompt to another model, to make one up
            await client.call("session/set_title", {"sessionId": client.session_id, "title": title})

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        older = is_older(agent)
        name, argument = split_command(blocks[0], _OLDER_COMMAND if older else _COMMAND)
        if older:
            return (
                "none" if name.startswith("review-") and not argument else _OLDER.get(name, "none")
            )
        name = name.lower()
        if name in ("goal", "review-branch", "review-commit") and not argument:
            return "local"  # it only prints how to use it
        if name == "goal" and argument.lower() in ("clear", "pause"):
            return "local"
        return _CURRENT.get(name, "none")

    def as_text(self, blocks: Sequence[Block]) -> list[Block]:
        """Only the first block can be a command, and only under a name that codex knows."""
        first, *others = blocks
        if split_command(first)[0].lower() in {*_CURRENT, *_OLDER, "undo"}:  # 0.13 has /undo
            first = first | {"text": ESCAPE + first["text"]}
        return [first, *others]


def split_command(block: Block, pattern: re.Pattern[str] = _COMMAND) -> tuple[str, str]:
    """The name and the argument, or two empty texts if the block is no command."""
    found = pattern.match(block["text"]) if block["type"] == "text" else None
    return (found[1], found[2].strip()) if found else ("", "")


def _can_guard(agent: Agent, measures: Measures) -> bool:
    if is_older(agent):
        return agent.version >= (0, 15)
    if measures.unloads:  # by an accident of that version
        return agent.version[:2] == (2, 13)
    return agent.can("title")  # a thread that makes one up ignores our overrides
