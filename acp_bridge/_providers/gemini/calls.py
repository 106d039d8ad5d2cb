"""The text, the output and the exit code of Gemini CLI's commands.

On the wire every command that ran is `completed`, and 0.47 sends no output. Its log has the report
that the model was given, and beside that the terminal's screen.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from acp_bridge._acp.calls import CallReader, Fields, Reading, Unsettled, content_text, if_text
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.files import is_log
from acp_bridge._providers.gemini.files import GeminiFiles

_SHELL_TOOL = "run_shell_command"
_REPORT = re.compile(
    r"(?:<untrusted_context[^>\n]*>\n)?Output: (.*)\nProcess Group PGID: \d+"
    r"(?:\n</untrusted_context>)?",
    re.DOTALL,
)
_CUT_SHORT = re.compile(r"(<untrusted_context[^>\n]*>\n)?Command was (automatically )?cancelled")
_REMARKS = ("Background PIDs", "Signal", "Exit Code")
"""The lines that may follow the output in a report, from the last to the first."""
_SURELY_ON_SCREEN = 20


class GeminiCalls(CallReader):
    def command(self, call: Fields, update: Fields) -> str | None:
        if _is_command(call):
            return if_text(update.get("title"))
        return super().command(call, update)

    def result(self, call: Fields, update: Fields) -> Reading | None:
        if not _is_command(call):
            return super().result(call, update)
        if update.get("status") != "completed":
            return None
        screen = content_text(update.get("content"))
        if screen is not None:
            screen = "\n".join(line.rstrip() for line in screen.split("\n"))
        return Reading(screen, is_in_log=True)

    def logs(self, launch: Launch, session_id: str) -> Iterable[Path]:
        found = GeminiFiles(launch, session_id).search(0)
        return [file.path for name, file in found.items() if is_log(name)]

    def in_record(self, record: Any, unsettled: Unsettled) -> Iterator[tuple[str, Reading]]:
        for call in objects(dig(record, "toolCalls")):
            for part in objects(call.get("result")):
                report = if_text(dig(part, "functionResponse", "response", "output"))
                if report and call.get("name") == _SHELL_TOOL:
                    yield str(call.get("id")), _read_report(report, call.get("resultDisplay"))


def _is_command(call: Fields) -> bool:
    """Each id begins with the name of the tool. That of an MCP server's tool begins with `mcp_`."""
    return call.get("tool_kind") == "execute" and call["toolCallId"].startswith(_SHELL_TOOL)


def _read_report(report: str, display: Any) -> Reading:
    """A command may print what reads like a remark of the CLI's. Then its screen has that too."""
    framed = _REPORT.fullmatch(report)
    if not framed:
        return Reading(failed=bool(_CUT_SHORT.match(report)))
    output, screen, remarks = framed[1], _screen_text(display), {}
    for name in _REMARKS:
        before, _, line = output.rpartition("\n")
        if not line.startswith(f"{name}: "):
            continue
        on_screen = _repeats(line, screen or "")
        if screen is None or on_screen > _SURELY_ON_SCREEN:  # Some may have scrolled off.
            return Reading(output)
        if _repeats(line, output) <= on_screen:
            break
        output, remarks[name] = before, line.removeprefix(f"{name}: ")
    if output == "(empty)" and "(empty)" not in (screen or ""):
        output = ""
    code = remarks.get("Exit Code", "0")
    if "Signal" in remarks or not re.fullmatch(r"-?\d{1,10}", code):
        return Reading(output, failed=True)
    return Reading(output, int(code))


def _screen_text(display: Any) -> str | None:
    """It is text, or rows of coloured pieces."""
    if not isinstance(display, list):
        return if_text(display)
    return "".join(str(piece.get("text")) for row in display for piece in objects(row))


def _repeats(line: str, text: str) -> int:
    """How many times the text ends in the line, however a terminal has wrapped and padded them."""
    line, text = "".join(line.split()), "".join(text.split())
    count = 0
    while text.endswith(line, 0, len(text) - count * len(line)):
        count += 1
    return count
