"""Asking the person at the terminal whether a tool call may run."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

import anyio

from acp_bridge._cli import output
from acp_bridge._model.types import PermissionRequest
from acp_bridge._model.values import dig
from acp_bridge.events import ToolCall

_SCREEN_LINES = 20


def open_keyboard() -> int | None:
    """A descriptor to read answers from, if someone can see a question and answer it."""
    if os.name != "posix" or not output.is_terminal(sys.stderr):
        return None
    with suppress(OSError):  # there is no controlling terminal
        keyboard = os.open("/dev/tty", os.O_RDONLY)
        if os.tcgetpgrp(keyboard) == os.getpgrp():
            return keyboard
        os.close(keyboard)
        return None  # a job in the background would be stopped by reading
    return sys.stdin.fileno() if output.is_terminal(sys.stdin) else None


async def ask(keyboard: int, screen: anyio.Lock, request: PermissionRequest) -> bool | str:
    """Anything but a yes is a no. `screen` is held so that no output pushes the question away."""
    import termios

    # A provider may offer no grant but a standing one, which a plain yes must not give.
    always = next((option for option in request.options if option.kind == "allow_always"), None)
    await anyio.lowlevel.checkpoint()  # the text that came before the question is shown first
    async with screen:
        termios.tcflush(keyboard, termios.TCIFLUSH)  # what was typed earlier answers nothing
        call = request.tool_call
        output.note(f"Permission needed ({output.one_line(call.tool_kind)}):", "yellow")
        lines = [f"  | {line}" for detail in _details(call) for line in detail.split("\n")]
        output.note(shown := "\n".join(lines))
        if len(lines) > _SCREEN_LINES or len(shown) > _SCREEN_LINES * 80:
            start = output.one_line(call.title)[:200]
            output.note(f"Scroll up to read all {len(lines)} lines of: {start}", "yellow")
        more = f", a = {output.one_line(always.name)[:200]}" if always else ""
        output.note(f"Allow? [y = once, N = no{more}] ", "yellow", end="")
        typed = b""
        try:
            await anyio.wait_readable(keyboard)
            typed = os.read(keyboard, 4096)
        finally:
            if not typed.endswith(b"\n"):
                output.note("")
    answer = typed.strip().lower()
    return always.id if always and answer in (b"a", b"always") else answer in (b"y", b"yes")


def _details(call: ToolCall) -> Iterator[str]:
    """All that is asked, uncut: the part that is left out could be the one that matters."""
    yield call.title or call.name or call.id
    for location in call.locations:
        yield f"path: {location.get('path')}"
    given = call.raw_input if isinstance(call.raw_input, dict) else {"input": call.raw_input}
    for key, value in given.items():
        if value is not None:
            yield f"{key}: {value if isinstance(value, str) else json.dumps(value)}"
    for part in call.content:
        if part.get("type") == "diff" and part.get("newText") not in given.values():
            yield from _diff(part)
        elif text := dig(part, "content", "text"):
            yield str(text)


def _diff(part: dict[str, object]) -> Iterator[str]:
    import difflib

    old, new = (str(part.get(key) or "").split("\n") for key in ("oldText", "newText"))
    path = str(part.get("path"))
    return difflib.unified_diff(old if part.get("oldText") else [], new, path, path, lineterm="")
