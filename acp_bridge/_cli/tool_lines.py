"""The lines on stderr that tell of a turn's tool calls.

Some agents mark a call as in progress and only then ask for permission to run it. Its `tool:` line
would claim that it runs while the question is still open. Nothing says whether a question will
follow, so the line waits until the call is granted or ends, or until a moment has passed.
"""

import math

import anyio

from acp_bridge._acp.calls import FINISHED
from acp_bridge._cli import output
from acp_bridge.events import ToolCall

_QUESTION_SECONDS = 0.5
_OUTPUT_LINES = 5
_LINE_CHARS = 300


class ToolLines:
    def __init__(self) -> None:
        self._waiting: dict[str, ToolCall] = {}
        self._waiting_since = 0.0
        self._asked: set[str] = set()
        """The calls whose question has no answer yet."""
        self._refused: set[str] = set()
        self._shown: dict[str, list[str]] = {}

    @property
    def deadline(self) -> float:
        """When `show_waiting` is due, on the event loop's clock."""
        return self._waiting_since + _QUESTION_SECONDS if self._waiting else math.inf

    def update(self, call: ToolCall) -> None:
        if call.id in self._refused:  # Its failure and its output only repeat the refusal.
            return
        if call.status in FINISHED:
            self._show(call)
        elif call.status == "pending" or call.id in self._asked:
            return  # A pending call's title is often a placeholder, and it may yet be refused.
        elif call.id in self._shown:
            self._show(call)
        else:
            if call.id not in self._waiting:
                self._waiting_since = anyio.current_time()
            self._waiting[call.id] = call

    def asking(self, call: ToolCall) -> None:
        self._waiting.pop(call.id, None)
        self._asked.add(call.id)

    def decided(self, call: ToolCall, *, granted: bool) -> None:
        self._asked.discard(call.id)
        self._waiting.pop(call.id, None)
        if granted:
            self._refused.discard(call.id)
            self._show(call)
        else:
            self._refused.add(call.id)
            output.note(f"tool refused: {title_of(call)}", "dim")

    def show_waiting(self) -> None:
        for call in list(self._waiting.values()):
            self._show(call)

    def _show(self, call: ToolCall) -> None:
        self._waiting.pop(call.id, None)
        if call.status == "failed":
            ending = [f"  | {_shortened(line)}" for line in end_of_output(call)]
            lines = [f"tool failed: {title_of(call)}", *ending]
        else:
            lines = [f"tool: {title_of(call)}"]
        if self._shown.get(call.id) != lines:
            self._shown[call.id] = lines
            output.note("\n".join(lines), "dim")


def title_of(call: ToolCall) -> str:
    return output.one_line(call.title or call.name or call.id)


def end_of_output(call: ToolCall) -> list[str]:
    """Its last lines, after one that counts any others."""
    lines = (call.output or "").rstrip().splitlines()
    if len(lines) <= _OUTPUT_LINES:
        return lines
    return [f"[{len(lines) - _OUTPUT_LINES} earlier lines]", *lines[-_OUTPUT_LINES:]]


def _shortened(line: str) -> str:
    """A program may print megabytes on one line."""
    if len(line) <= _LINE_CHARS:
        return line
    half = _LINE_CHARS // 2
    return f"{line[:half]} [...] {line[-half:]}"
