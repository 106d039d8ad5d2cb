"""Changing an agent's home and logs, neither of which can be trusted.

A confined agent can plant a link in its home, and a log may come from an archive.
"""

import io
import json
import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

logger = logging.getLogger("acp_bridge")

Record = dict[str, Any]


def is_inside(home: Path, path: Path) -> bool:
    """Whether it is reached from the home through no link."""
    return path.resolve() == home.resolve() / path.relative_to(home)


def checked(home: Path, path: Path) -> Path:
    if not is_inside(home, path):
        raise PermissionError(f"{path} is behind a link")
    return path


def plain_files(home: Path, *patterns: str) -> list[Path]:
    paths = (path for pattern in patterns for path in home.glob(pattern))
    return [path for path in paths if path.is_file() and is_inside(home, path)]


def remove(home: Path, paths: Iterable[Path]) -> None:
    """Files, links and whole folders. What a link leads to stays."""
    for path in list(paths):
        if not is_inside(home, path.parent):
            logger.warning("%s is behind a link, so it is not deleted.", path)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def record_of(line: bytes) -> Record:
    """Empty if the line is no JSON object."""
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
