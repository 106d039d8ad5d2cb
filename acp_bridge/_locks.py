"""Locks between processes. The system frees them when their holder dies."""

import os
import sys
from pathlib import Path
from typing import BinaryIO


def open_lock(path: Path) -> BinaryIO:
    return open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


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
        # Closing alone is not enough while a forked child shares the descriptor.
        with file:
            fcntl.flock(file, fcntl.LOCK_UN)
