"""Changing an agent's home and logs, neither of which can be trusted.

A confined agent can plant a link in its home, and a log may come from an archive.
"""

import glob
import io
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger("acp_bridge")

Record = dict[str, Any]
"""One line of a log."""

SET_ASIDE = ".set-aside"
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)  # Windows has neither the flag nor a sandbox.


def is_behind_link(top: Path, path: Path) -> bool:
    return path.resolve() != top.resolve() / path.relative_to(top)


def checked(top: Path, path: Path) -> Path:
    if is_behind_link(top, path):
        raise PermissionError(f"{path} is behind a link")
    return path


def plain_files(top: Path, *patterns: str) -> list[Path]:
    paths = (path for pattern in patterns for path in top.glob(pattern))
    return [path for path in paths if path.is_file() and not is_behind_link(top, path)]


def record_of(line: bytes) -> Record:
    """Empty if the line is no JSON object. Agents too skip one that is half written."""
    try:
        record = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def blanked(log: bytes, stand_in: Callable[[Record], Record | None]) -> bytes:
    """With a stand-in for each record that is given one. Lines keep their lengths, so marks hold.

    A line that cannot be read here is emptied, since the agent might make something of it.
    """
    lines = []
    for line in io.BytesIO(log):
        record, room = record_of(line), len(line) - 1
        other = stand_in(record) if record else {}
        if other is None:
            lines.append(line)
        else:
            text = json.dumps(other, separators=(",", ":")).encode() if other else b""
            lines.append((text if len(text) <= room else b"").ljust(room) + b"\n")
    return b"".join(lines)


def remove(top: Path, path: Path) -> None:
    """Delete a file, a link or a whole folder below `top`, and what was set aside from it.

    What lies behind a link is left, since an agent could have made one to any of the user's files.
    """
    remove_set_aside(top, path)
    with suppress(FileNotFoundError), _reach(top, path) as place:
        if place:
            name, folder = place
            if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                shutil.rmtree(name, dir_fd=folder)
            else:
                os.unlink(name, dir_fd=folder)
        elif os.path.lexists(path):
            logger.warning("%s is behind a link, so it is not deleted.", path)


def remove_set_aside(top: Path, path: Path) -> None:
    for aside in list(path.parent.glob(f"{glob.escape(path.name)}.*{SET_ASIDE}")):
        remove(top, aside)


@contextmanager
def editing(top: Path, path: Path) -> Iterator[io.BufferedRandom | None]:
    """A plain file below `top`, to be changed in place. None if it is missing, or behind a link."""
    if not path.is_file() or is_behind_link(top, path):
        yield None
        return
    with _reach(top, path) as place, ExitStack() as held:
        flags = os.O_RDWR | _NO_FOLLOW | getattr(os, "O_BINARY", 0)
        yield place and held.enter_context(open(os.open(place[0], flags, dir_fd=place[1]), "r+b"))


def blank_lines(top: Path, path: Path, key: str, ids: Iterable[str]) -> None:
    """Write spaces over some conversations' lines in a log that all of them share.

    Another process may be adding to it, and would lose a line if the file were replaced.
    """
    with editing(top, path) as file:
        if not file:
            return
        ids, start = list(ids), 0
        for line in file.readlines():
            if any(id_.encode() in line for id_ in ids) and record_of(line).get(key) in ids:
                file.seek(start)
                file.write(b" " * len(line.rstrip(b"\n")))
            start += len(line)


@contextmanager
def _reach(top: Path, path: Path) -> Iterator[tuple[str, int | None] | None]:
    """A name and the descriptor of its folder, which no later link can lead elsewhere."""
    if top not in path.parents or is_behind_link(top, path.parent):
        yield None
    elif os.open not in os.supports_dir_fd:
        yield str(path), None
    else:
        with ExitStack() as held:
            folder = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, folder)
            for part in path.parent.relative_to(top).parts:
                folder = os.open(part, os.O_RDONLY | os.O_DIRECTORY | _NO_FOLLOW, dir_fd=folder)
                held.callback(os.close, folder)
            yield path.name, folder


def set_aside(path: Path) -> None:
    aside = path.rename(path.with_name(f"{path.name}.{os.urandom(4).hex()}{SET_ASIDE}"))
    logger.warning("This copy of a conversation had gone its own way, and is kept as %s.", aside)
