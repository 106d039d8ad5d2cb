"""What the host has put on the disk for one process, and removes when that process has gone.

The watchdog removes it for a host that was killed. It imports this file on its own, so this imports
nothing from the package.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PLACEHOLDER_TIME = 123_456_789
"""A placeholder's time of last change, in seconds. One that the user writes to loses this mark."""


class Leftovers(NamedTuple):
    """Paths as `pinned` gives them, which need not exist."""

    temporary: Sequence[str] = ()
    """Files and directories that are this process's alone."""
    placeholders: Sequence[str] = ()
    """Those that stand in for missing settings. Other processes may rely on them too."""

    def remove(self) -> None:
        """For the watchdog, which has nobody to tell of a failure and goes on with the rest."""
        for path in map(Path, self.temporary):
            with suppress(OSError):
                if is_diverted(path):
                    continue
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink()
        for path in map(Path, self.placeholders):
            with suppress(OSError):
                if not is_diverted(path):
                    remove_placeholders(path.parent, [path])


def pinned(path: str | Path) -> str:
    """The path without the links that lead to its directory, so that a later one shows."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def is_diverted(path: Path) -> bool:
    """Whether a directory of a pinned path is now a link, which may lead to the user's files."""
    return pinned(path) != str(path)


def remove_placeholders(directory: Path, paths: Sequence[Path]) -> None:
    """Raises OSError while a process relies on them, as it then has a lock on their directory."""
    import fcntl  # Windows has neither this nor placeholders.

    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for path in paths:
            if not os.path.lexists(path) or path.lstat().st_mtime != PLACEHOLDER_TIME:
                continue
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that has yet to exec shares the lock.
        os.close(descriptor)
