"""A prompt from the command line's argument, stdin and files."""

import json
import mimetypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from acp_bridge._cli import output
from acp_bridge._model.content import (
    COMMON_IMAGES,
    Image,
    Part,
    Resource,
    text_in,
    to_blocks,
    type_by_signature,
)
from acp_bridge._model.errors import BridgeError
from acp_bridge._session.typed_output import OutputFormat


def gather(prompt: str | None, attachments: Sequence[str], limit: int) -> list[Part]:
    """The attachments, then the prompt. `limit` is the most bytes to read from one source."""
    if prompt is None and output.is_terminal(sys.stdin):
        raise click.UsageError("Missing argument 'PROMPT'. Give it, or pipe it in.")
    from_stdin = prompt in (None, "-")
    if attachments.count("-") + from_stdin > 1:
        raise click.UsageError("stdin can be read once: as the prompt, or as one attachment.")
    parts = [_attachment(name, read_source(name, limit)) for name in attachments]
    if from_stdin and (prompt := text_in(read_source("-", limit))) is None:
        message = "stdin is not UTF-8 text. To attach it, give a PROMPT and --attach -."
        raise BridgeError("invalid_argument", message)
    parts += [prompt] if prompt and prompt.strip() else []
    to_blocks(parts)  # an empty prompt is refused before a session is made for it
    return parts


def schema(name: str, limit: int) -> dict[str, Any]:
    """The JSON Schema in a file, checked before a session is made for it."""
    try:
        found = json.loads(read_source(name, limit))  # from bytes, it also takes UTF-16 and a BOM
    except (ValueError, RecursionError) as error:
        raise BridgeError("invalid_argument", f"{name} is not JSON: {error}.") from None
    if not isinstance(found, dict):
        raise BridgeError("invalid_argument", f"{name} must hold a JSON Schema, as one object.")
    try:
        return OutputFormat.of(found).schema
    except BridgeError as error:
        raise BridgeError(error.kind, name + error.message.removeprefix("output")) from None


def stdin_has_unread_data() -> bool:
    if os.name != "posix" or sys.stdin is None or sys.stdin.isatty():
        return False
    import fcntl
    import termios

    with suppress(OSError):  # such as /dev/null
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def read_source(name: str, limit: int, setting: str = "message_bytes") -> bytes:
    """A file, or stdin for `-`. `setting` is the field of `Limits` that `limit` comes from."""
    if name == "-" and output.is_terminal(sys.stdin):
        output.note("Reading from the terminal. End with Ctrl-D.", "dim")
    if name == "-" and sys.stdin is None:
        return b""
    try:
        with click.open_file(name, "rb") as file:
            data: bytes = file.read(limit + 1)
    except OSError as error:
        raise BridgeError("invalid_argument", f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > limit:
        what = "stdin" if name == "-" else name
        message = f"{what} is larger than {limit:,} bytes. Raise Limits.{setting} to allow it."
        raise BridgeError("limit_exceeded", message, remedy="raise_limit")
    return data


def _attachment(name: str, data: bytes) -> Part:
    """Told apart by content: stdin has no name, and `.ts` or `.svg` would mislead."""
    media_type, text = type_by_signature(data), text_in(data)
    if media_type in COMMON_IMAGES:
        return Image(data=data, mime_type=media_type)
    uri = "stdin:" if name == "-" else Path(os.path.abspath(name)).as_uri()
    if not media_type and text is not None:
        return Resource(uri=uri, text=text)
    guessed, compression = mimetypes.guess_type(uri)
    known = guessed if guessed and not compression else "application/octet-stream"
    return Resource(uri=uri, data=data, mime_type=known)
