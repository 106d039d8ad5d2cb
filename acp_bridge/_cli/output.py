"""All that the commands print. Text passes through here so that none of it drives a terminal."""

import json
import logging
import os
import re
import select
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

import anyio
import click
from pydantic import BaseModel

if TYPE_CHECKING:
    from rich.console import Console

CLOSED = 141
"""The exit code once stdout is closed, as if by SIGPIPE."""

Cell = str | tuple[str, str]
"""Text, or text and a colour."""

_CONTROLS = r"\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff"
_IN_A_PIPE = re.compile(f"[{_CONTROLS}]")  # it may end on a terminal too, through `tee`
_ON_A_TERMINAL = re.compile(rf"[{_CONTROLS}\f\r\u2028-\u202e\u2066-\u2069]")
_WHOLE_ID_CHARS = 36
_LAST_LINE_SECONDS = 1

_spinning: list["Console"] = []
_mid_line = False
_unsent = bytearray()
"""The rest of what `stream` was writing when it was cancelled."""


def is_terminal(file: TextIO | None) -> bool:
    return file is not None and file.isatty()


def safe(text: str, *, piped: bool = False) -> str:
    """The text with its control characters spelled out. Newlines and tabs stay."""
    pattern = _IN_A_PIPE if piped else _ON_A_TERMINAL
    return pattern.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """For a name or title, which must not pass for a line of ours."""
    return safe(" ".join(text.replace("\t", " ").splitlines()).strip())


def spelled(value: str | bool) -> str:
    """An option's value as it is typed."""
    return str(value).lower() if isinstance(value, bool) else value


def assignments(choices: Mapping[str, str | bool | None]) -> str:
    """Those that are set, as `--option` takes them."""
    return " ".join(f"{key}={spelled(v)}" for key, v in choices.items() if v is not None)


def paint(text: str, colour: str | None, *, stderr: bool = False) -> str:
    """In colour, or "dim", if the stream that it is for should have any."""
    unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if not colour or unwanted or not is_terminal(sys.stderr if stderr else sys.stdout):
        return text
    return click.style(text, dim=True) if colour == "dim" else click.style(text, fg=colour)


def write(text: str) -> None:
    """To stdout, as it is. Unbuffered, so that nothing is left to get stuck at the exit."""
    global _mid_line
    on_terminal = is_terminal(sys.stdout)
    write_bytes(text.encode(sys.stdout.encoding if on_terminal else "utf-8", "replace"))
    if text and on_terminal:
        _mid_line = not text.endswith("\n")


async def stream(text: str) -> None:
    """As `write`, but a reader that stalls does not keep signals from being heard."""
    if os.name != "posix" or sys.stdout is None or sys.stdout.isatty():
        write(text)
        return
    _unsent.extend(text.encode(errors="replace"))
    while _unsent:
        if not _send_a_piece(0):
            await anyio.wait_writable(sys.stdout.fileno())


def _send_a_piece(patience: float) -> bool:
    """As much as a ready pipe is sure to take. False if it is not ready in time."""
    if ready := bool(select.select([], [sys.stdout], [], patience)[1]):
        write_bytes(bytes(_unsent[: select.PIPE_BUF]))
        del _unsent[: select.PIPE_BUF]
    return ready


def write_bytes(data: bytes) -> None:
    if sys.stdout is None:
        raise click.exceptions.Exit(CLOSED)
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]
        except BlockingIOError:
            select.select([], [sys.stdout], [])
        except BrokenPipeError:
            raise click.exceptions.Exit(CLOSED) from None


def end_line() -> None:
    """Keep what comes next off the line that an answer has begun on the terminal."""
    if _mid_line:
        write("\n")


def say(text: str) -> None:
    """A line on stdout."""
    write(safe(text, piped=not is_terminal(sys.stdout)) + "\n")


def note(text: str, colour: str | None = None, *, end: str = "\n") -> None:
    """A line on stderr."""
    text = safe(text)
    if _spinning:
        _spinning[-1].print(text, style=colour, soft_wrap=True)
        return
    with suppress(OSError):  # with stderr gone, there is nowhere to say so
        if is_terminal(sys.stderr):
            end_line()
        click.echo(paint(text, colour, stderr=True) + end, err=True, nl=False)


def json_line(value: object) -> str:
    """In ASCII, which escapes every control character. pydantic's encoder refuses deep nesting."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False) + "\n"
    except ValueError:  # an agent sent NaN or Infinity, which JSON lacks
        lenient = json.dumps(value, default=_plain)
        return json.dumps(json.loads(lenient, parse_constant=lambda name: None)) + "\n"


def print_json(value: object) -> None:
    if _unsent:
        print_last_json(value)
    else:
        write(json_line(value))


def print_last_json(value: object) -> None:
    """After any line that was cut short. Gives up on a reader that has stopped reading."""
    if os.name != "posix" or sys.stdout is None:
        print_json(value)
        return
    _unsent.extend(json_line(value).encode())
    while _unsent and _send_a_piece(_LAST_LINE_SECONDS):
        pass


def _plain(value: object) -> Any:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {key: v for key, v in value if key not in fields or not fields[key].exclude}
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[Cell]]) -> None:
    """To stdout. A terminal gets cells folded to its width, and a pipe gets a line for each row."""
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[cell if isinstance(cell, tuple) else (cell, "") for cell in row] for row in rows]
    titles = header or [""] * max(map(len, cells), default=0)
    columns = [Column(title, overflow="fold") for title in titles]
    if columns and all(len(row[0][0]) <= _WHOLE_ID_CHARS for row in cells):
        columns[0].no_wrap = True  # it has the ids, which are there to be copied
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(header))
    for row in cells:
        table.add_row(*(Text(one_line(text), style=colour) for text, colour in row))
    console = _console(width=None if is_terminal(sys.stdout) else 100_000)
    with console.capture() as drawn:
        console.print(table)
    write(re.sub(r" +$", "", drawn.get(), flags=re.MULTILINE))


@contextmanager
def spinner(text: str) -> Iterator[None]:
    """On stderr, if that is a terminal. It leaves nothing behind."""
    if not is_terminal(sys.stderr):
        yield
        return
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    _spinning.append(console := _console(stderr=True))
    wheel = Spinner("dots" if console.encoding.startswith("utf") else "line", Text(one_line(text)))
    try:
        with Live(wheel, console=console, transient=True, redirect_stdout=False):
            yield
    finally:
        _spinning.remove(console)


def _console(*, stderr: bool = False, width: int | None = None) -> "Console":
    from rich.console import Console

    return Console(
        stderr=stderr,
        width=width,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record), "yellow" if record.levelno >= logging.WARNING else "dim")


def show_logs(verbosity: int) -> None:
    logging.basicConfig(handlers=[_Notes()], format="%(message)s")
    logging.getLogger("acp_bridge").setLevel(max(logging.WARNING - 10 * verbosity, logging.DEBUG))
