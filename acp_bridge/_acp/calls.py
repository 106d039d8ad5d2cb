"""Reading a tool call's command, output and exit code, which the protocol gives no fields."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig, objects

FINISHED = ("completed", "failed")
Fields = dict[str, Any]
"""Those of a call or of an update to it, by their names on the wire. The kind is `tool_kind`."""

_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")


class Reading(NamedTuple):
    """What has become known of a call. None leaves a field as it was."""

    output: str | None = None
    exit_code: int | None = None
    command: str | None = None
    failed: bool = False
    """Whether it failed with no exit code, as a command that is killed does."""
    is_watched_job: bool = False
    """Whether it runs on in the background, and its end will make the agent begin a turn."""
    is_in_log: bool = False
    """Whether the agent's own log has, or may yet get, more than this."""


Unsettled = Mapping[str, Reading]
"""What earlier lines of a log said of the calls of which it may get more, by their ids."""


class CallReader:
    """Reads the calls of an agent that follows the protocol. A profile may have a subclass."""

    def command(self, call: Fields, update: Fields) -> str | None:
        """Asked of each update to a call that executes something. `call` includes the update."""
        return command_text(dig(update, "rawInput", "command"))

    def result(self, call: Fields, update: Fields) -> Reading | None:
        """Asked of each update that has `content`, `rawOutput` or `_meta`.

        Until a call ends, its content mostly says what it will do. Only a running command's is
        taken for output.
        """
        status, raw = call.get("status"), update.get("rawOutput")
        is_running_command = status == "in_progress" and "command" in call
        if status not in FINISHED and not is_running_command:
            return None
        if update.get("sessionUpdate") != "tool_call_update" and status not in FINISHED:
            return None
        output = content_text(update.get("content"))
        if output is None and isinstance(raw, str):
            output = raw
        stated = dig(update, "_meta", "terminal_exit")
        if call.get("tool_kind") == "execute":  # Any other tool may return such a field as data.
            stated = stated or raw
            if isinstance(raw, dict) and raw.keys() == {"output", "exit_code"}:
                output = if_text(raw["output"])  # The content has it marked up for people.
        if not isinstance(stated, dict):
            return Reading(output)
        return Reading(output, as_code(stated.get("exit_code", stated.get("exitCode"))))

    def logs(self, launch: Launch, session_id: str) -> Iterable[Path]:
        """The files of JSON lines that `is_in_log` refers to. It blocks."""
        return ()

    def in_record(self, record: Any, unsettled: Unsettled) -> Iterator[tuple[str, Reading]]:
        """The calls that a line of those files tells of, each with its id."""
        return iter(())


def command_text(stated: Any) -> str | None:
    """A command that is given as one string, or as a list of arguments."""
    match stated:
        case str():
            return stated
        case [str(shell), "-c" | "-lc", str(script)] if _SHELL.fullmatch(shell):
            return script
        case [_, *_] if all(isinstance(word, str) for word in stated):
            return shlex.join(stated)
    return None


def content_text(content: Any) -> str | None:
    """The text in a list of ACP's or MCP's content blocks; None if there is none."""
    texts = []
    for part in objects(content):
        block = part.get("content", part)
        if isinstance(block, dict) and isinstance(block.get("text"), str):
            texts.append(block["text"])
    return "\n".join(texts) if texts else None


def if_text(stated: Any) -> str | None:
    return stated if isinstance(stated, str) else None


def as_code(stated: Any) -> int | None:
    return stated if type(stated) is int else None
