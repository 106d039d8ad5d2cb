"""The text, the output and the exit code of codex's commands."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from acp_bridge._acp.calls import (
    FINISHED,
    CallReader,
    Fields,
    Reading,
    as_code,
    as_text,
    command_text,
    text_in,
)
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.codex.config import codex_home
from acp_bridge._providers.files import files_in

_CUT_AT_BYTES = 64_000  # Its log keeps 64 KiB of a command's output, or a little less.
# One word of a shell's that is made of several quoted parts.
_IN_PARTS = re.compile(r"""(?:'[^']*+'|"(?:[^"\\]|\\.)*+"|[^\s'"]++){2,}+""", re.DOTALL)


class CodexCalls(CallReader):
    def command(self, call: Fields, update: Fields) -> str | None:
        text = super().command(call, update)
        # Codex quotes a command for its shell. 2.13 undoes that only if it took one pair of quotes.
        if text and text[0] in "'\"" and _IN_PARTS.fullmatch(text):
            try:
                return "".join(shlex.split(text))
            except ValueError:
                return text
        return text

    def result(self, call: Fields, update: Fields) -> Reading | None:
        if call.get("status") not in FINISHED:
            return None
        raw = update.get("rawOutput")
        code = as_code(dig(update, "_meta", "terminal_exit", "exit_code"))
        if code is None:  # A command that only reads or searches has no terminal.
            code = as_code(dig(raw, "exit_code"))
        if code is None:
            returned = text_in(dig(raw, "result", "content"))  # by an MCP server
            return super().result(call, update) if returned is None else Reading(returned)
        whole = as_text(dig(raw, "formatted_output"))  # 1.10 has it.
        output = call.get("output", "") if whole is None else whole
        # The pieces may lack what it printed first, and one that only reads comes with no text.
        return Reading(output, code, is_in_log=whole is None or "command" not in call)

    def logs(self, launch: Launch, session_id: str) -> Iterable[Path]:
        root = codex_home(launch.env) / "sessions"
        ours = (path for path in root.glob("*/*/*/rollout-*") if path.stem.endswith(session_id))
        return [file.path for file in files_in(root, ours).values()]

    def in_record(self, record: Any) -> Iterator[tuple[str, Reading]]:
        item = dig(record, "payload", "item")
        if dig(item, "type") == "CommandExecution":
            output, command = as_text(item.get("aggregated_output")), item.get("command")
            if output and len(output.encode()) >= _CUT_AT_BYTES:
                output = None  # The pieces have more of it.
            yield str(item.get("id")), Reading(output, command=command_text(command))
