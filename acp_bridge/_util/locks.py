"""Locks between processes. The system frees them when their holder dies."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from acp_bridge._util.descriptors import close_on_fork


def open_lock(path: Path) -> BinaryIO:
    return close_on_fork(open(path, "ab", buffering=0, opener=_open_private))


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


if sys.platform == "win32":
    import msvcrt

    def lock(file: BinaryIO, *, wait: bool) -> bool:
        while True:
            try:
                msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
            except OSError:  # LK_LOCK gives up after ten seconds
                if not wait:
                    return False
            else:
                return True

    def unlock(file: BinaryIO) -> None:
        file.close()

else:
    import fcntl

    def lock(file: BinaryIO, *, wait: bool) -> bool:
        # Unlike lockf, flock also refuses a second holder inside this process.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def unlock(file: BinaryIO) -> None:
        if file.closed:  # this is a forked child, and the lock is its parent's
            return
        # Closing alone is not enough while a child that has yet to exec shares the descriptor.
        with file:
            fcntl.flock(file, fcntl.LOCK_UN)
