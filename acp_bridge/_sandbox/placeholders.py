"""Keeping an agent from making a settings file that the user does not have.

Bubblewrap can protect only what exists. So an empty file or directory stands in for each missing
one, until the last confined process that uses its directory has gone.
"""

import fcntl
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

logger = logging.getLogger("acp_bridge")

_MARK = 123_456_789
"""A placeholder's time of last change, in seconds. One that the user writes to loses the mark."""


@contextmanager
def standing_in(texts: Mapping[Path, str]) -> Iterator[None]:
    """A path without a dot in its name becomes a directory."""
    with ExitStack() as stack:
        for directory in dict.fromkeys(path.parent for path in texts):
            if os.path.isdir(directory) and os.access(directory, os.W_OK):
                here = [path for path in texts if path.parent == directory]
                stack.enter_context(_held(directory, here))
                for path in here:
                    _make(path, texts[path])
        yield


@contextmanager
def _held(directory: Path, paths: Sequence[Path]) -> Iterator[None]:
    """Every process that relies on the directory's placeholders has a shared lock on it."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in paths:
                _remove(path)
        except OSError as error:
            logger.debug("The placeholders in %s stay for now: %s", directory, error)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that has yet to exec shares the lock.
            os.close(descriptor)


def _make(path: Path, text: str) -> None:
    try:
        if "." in path.name:
            with path.open("x") as file:
                file.write(text)
        else:
            path.mkdir()
    except FileExistsError:
        return
    os.utime(path, (_MARK, _MARK))


def _remove(path: Path) -> None:
    if not os.path.lexists(path) or path.lstat().st_mtime != _MARK:
        return
    if path.is_dir():
        path.rmdir()
    else:
        path.unlink()
