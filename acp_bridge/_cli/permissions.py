"""Asking the person at the terminal whether a tool call may run."""

import json
import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress

import anyio
from anyio.to_thread import run_sync

from acp_bridge._cli import output
from acp_bridge._cli.render import Renderer
from acp_bridge._model.content import text_in
from acp_bridge._model.types import PermissionRequest
from acp_bridge._model.values import dig
from acp_bridge.events import ToolCall

_SCREEN_LINES = 20
_POLL_SECONDS = 0.05
_COMPARED_BYTES = 256 * 1024
_DIFF_FIELD = re.compile(r"(file_?)?(path|name|content|text)|(old|new)_?(str|string|text)", re.I)


def open_keyboard() -> int | None:
    """A descriptor to read answers from, if someone can see a question and answer it."""
    if os.name != "posix" or not output.is_terminal(sys.stderr):
        return None
    with suppress(OSError):  # there is no controlling terminal
        keyboard = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
        if os.tcgetpgrp(keyboard) == os.getpgrp():
            return keyboard
        os.close(keyboard)
        return None  # a job in the background would be stopped by reading
    return sys.stdin.fileno() if output.is_terminal(sys.stdin) else None


async def ask(keyboard: int, renderer: Renderer, request: PermissionRequest) -> bool | str:
    """Anything but a yes is a no. The screen is held, so no output pushes the question away."""
    import termios

    # An agent may offer no grant but a standing one, which a plain yes must not give.
    always = next((option for option in request.options if option.kind == "allow_always"), None)
    call = request.tool_call
    renderer.tools.asking(call)
    await anyio.lowlevel.checkpoint()  # the text that came before the question is shown first
    async with renderer.screen:
        lines = await run_sync(_lines_of, call)
        termios.tcflush(keyboard, termios.TCIFLUSH)  # what was typed earlier answers nothing
        output.note(f"Permission needed ({output.one_line(call.tool_kind)}):", "yellow")
        output.note(shown := "\n".join(lines))
        if len(lines) > _SCREEN_LINES or len(shown) > _SCREEN_LINES * 80:
            start = output.one_line(call.title)[:200]
            output.note(f"Scroll up to read all {len(lines)} lines of: {start}", "yellow")
        more = f", a = {output.one_line(always.name)[:200]}" if always else ""
        output.note(f"Allow? [y = once, N = no{more}] ", "yellow", end="")
        typed = b""
        try:
            typed = await _read_line(keyboard)
        finally:
            if not typed.endswith(b"\n"):
                output.note("")
    answer = typed.strip().lower()
    return always.id if always and answer in (b"a", b"always") else answer in (b"y", b"yes")


async def _read_line(keyboard: int) -> bytes:
    """On macOS the event loop uses kqueue, which cannot poll /dev/tty, so a thread uses `select`.

    Each wait is short and reads nothing, so a cancel is prompt and leaves no thread behind.
    """
    while True:
        ready, _, _ = await run_sync(select.select, [keyboard], [], [], _POLL_SECONDS)
        if ready:
            with suppress(BlockingIOError):  # Ctrl-C has discarded the line meanwhile.
                return os.read(keyboard, 4096)


def _lines_of(call: ToolCall) -> list[str]:
    """It may read a file, so call it in a thread."""
    return [f"  | {line}" for detail in _details(call) for line in detail.split("\n")]


def _details(call: ToolCall) -> Iterator[str]:
    """All that is asked, uncut: the part that is left out could be the one that matters.

    Only an input that a diff shows already is not repeated.
    """
    yield call.title or call.name or call.id
    for location in call.locations:
        yield f"path: {location.get('path')}"
    diffs = [part for part in call.content if part.get("type") == "diff"]
    in_diffs = [part.get(key) for part in diffs for key in ("path", "oldText", "newText")]
    given = call.raw_input if isinstance(call.raw_input, dict) else {"input": call.raw_input}
    for key, value in given.items():
        is_in_diff = _DIFF_FIELD.fullmatch(key) and value in in_diffs
        if value is not None and not is_in_diff:
            yield f"{key}: {value if isinstance(value, str) else json.dumps(value)}"
    for part in call.content:
        if part.get("type") == "diff":
            yield from _diff(part)
        elif text := dig(part, "content", "text"):
            yield str(text)


def _diff(part: dict[str, object]) -> Iterator[str]:
    import difflib

    path, new = str(part.get("path")), str(part.get("newText") or "")
    # An agent may give no old text although it overwrites a file, which would then look new.
    old = _text_on_disk(path) if part.get("oldText") is None else str(part["oldText"])
    if old is None:
        yield "This replaces all that the file holds now, if anything, which cannot be shown."
        old = ""
    old_lines, new_lines = (text.split("\n") if text else [] for text in (old, new))
    # A final newline begins no further line. It stays if only one side has it, as that is a change.
    if all(text.endswith("\n") for text in (old, new) if text):
        old_lines, new_lines = old_lines[:-1], new_lines[:-1]
    if old_lines == new_lines:
        yield f"No line of {path} changes."
    yield from difflib.unified_diff(old_lines, new_lines, path, path, lineterm="")


def _text_on_disk(path: str) -> str | None:
    """Empty if there is no such file, and None if it is not a small text that we may read."""
    if not os.path.isabs(path):  # The agent's directory need not be ours.
        return None
    if not os.path.exists(path):
        return ""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _COMPARED_BYTES:
            return None
        # Should a pipe have taken the file's place meanwhile, opening it must not wait.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return text_in(file.read(_COMPARED_BYTES) or b"")
    except OSError:
        return None
