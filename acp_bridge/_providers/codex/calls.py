"""The text, the output and the exit code of codex's commands."""

import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from acp_bridge._acp.calls import (
    FINISHED,
    CallReader,
    Fields,
    Reading,
    Unsettled,
    as_code,
    command_text,
    content_text,
    if_text,
)
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.codex.config import codex_home
from acp_bridge._providers.files import files_in

_CUT_AT_BYTES = 64_000  # Its log keeps 64 KiB of a command's output, or a little less.
# One word of a shell's that is made of several quoted parts.
_IN_PARTS = re.compile(r"""(?:'[^']*+'|"(?:[^"\\]|\\.)*+"|[^\s'"]++){2,}+""", re.DOTALL)
# Codex takes double quotes only for a command that has a single one.
_IN_DOUBLE = re.compile(r""""(?=.*')(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_REPORT = re.compile(
    r"Chunk ID: .*\nWall time: .*\nProcess exited with code (-?\d{1,9})\n"
    r"(?:Original token count: .*\n)?Output:\n"
)


class CodexCalls(CallReader):
    def command(self, call: Fields, update: Fields) -> str | None:
        text = super().command(call, update)
        # Codex quotes a command for its shell. 2.13 undoes that only if it took one pair of quotes,
        # and 1.10 only if those were single.
        if text and text[0] in "'\"" and (_IN_PARTS.fullmatch(text) or _IN_DOUBLE.fullmatch(text)):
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
            returned = content_text(dig(raw, "result", "content"))  # by an MCP server
            return super().result(call, update) if returned is None else Reading(returned)
        whole = if_text(dig(raw, "formatted_output"))  # 1.10 has it.
        output = call.get("output", "") if whole is None else whole
        # Either may lack what it printed first, and a command that only reads comes with no text.
        return Reading(output, code, is_in_log=True)

    def logs(self, launch: Launch, session_id: str) -> Iterable[Path]:
        root = codex_home(launch.env) / "sessions"
        ours = (path for path in root.glob("*/*/*/rollout-*") if path.stem.endswith(session_id))
        return [file.path for file in files_in(root, ours).values()]

    def in_record(self, record: Any, unsettled: Unsettled) -> Iterator[tuple[str, Reading]]:
        payload = dig(record, "payload")
        item = dig(payload, "item")
        if dig(item, "type") == "CommandExecution":
            output, command = if_text(item.get("aggregated_output")), item.get("command")
            if output and len(output.encode()) >= _CUT_AT_BYTES:
                output = None  # The pieces have more of it.
            code = as_code(item.get("exit_code"))
            yield str(item.get("id")), Reading(output, code, command_text(command), is_in_log=True)
        # 1.10 has the first moments of a command's output only in what it gives the model.
        elif dig(payload, "type") == "function_call_output":
            call_id = str(payload.get("call_id"))
            if call_id in unsettled:
                yield call_id, _completed(unsettled[call_id], _reported(payload.get("output")))
        elif dig(payload, "type") == "custom_tool_call_output":
            # Nothing says which of a script's commands a result belongs to.
            results = list(_printed_by_script(payload.get("output")))
            is_sure = len(unsettled) == len(results) == 1
            for call_id, reading in unsettled.items():
                yield call_id, _completed(reading, results[0] if is_sure else Reading())


def _reported(given: Any) -> Reading:
    report = _REPORT.match(if_text(given) or "")
    return Reading(given[report.end() :], int(report[1])) if report else Reading()


def _printed_by_script(given: Any) -> Iterator[Reading]:
    for part in objects(given):
        text = if_text(part.get("text")) or ""
        if text.startswith('{"chunk_id":'):
            with suppress(ValueError):  # A long one is cut in the middle.
                result = from_json(text)
                yield Reading(if_text(result.get("output")), as_code(result.get("exit_code")))


def _completed(logged: Reading, given: Reading) -> Reading:
    """With the output that the model was given, if that is the same with more in front."""
    ends_alike = logged.output is not None and (given.output or "").endswith(logged.output)
    is_whole = not (given.output or "").startswith("Warning: truncated output")
    if ends_alike and is_whole and given.exit_code == logged.exit_code:
        logged = logged._replace(output=given.output)
    return logged._replace(is_in_log=False)
