"""The back end that Linux itself has. It needs no program and no namespace, but can only allow.

So nothing inside a writable directory can be excepted. Nor does it govern socket files.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from acp_bridge._sandbox import landlock_main
from acp_bridge._sandbox.paths import Paths
from acp_bridge._sandbox.scope import inside, real

OLDEST_VERSION = 2  # Before it, no file could be moved to another directory.
GOVERNS_TRUNCATION = 3
_DEVICES = ("full", "null", "ptmx", "pts", "random", "shm", "tty", "urandom", "zero")


def version() -> int:
    """The kernel's, or 0 if it has no Landlock."""
    return landlock_main.version()


def command(paths: Paths, whole: Sequence[Path], *, closes_sockets: bool) -> list[str]:
    """What to put in front of the agent's command.

    A hidden path is left out by granting all that lies beside it instead. That misses files which
    are made later, so it is not done to the directories in `whole`.
    """
    hidden = [path for path in map(real, paths.hidden) if os.path.exists(path)]
    read, listed = [Path("/proc"), *whole], list(paths.listed)
    for path in dict.fromkeys(map(real, paths.read)):
        if os.path.exists(path) and not inside(path, whole):
            parts = list(_without(path, hidden))
            read += parts
            listed += [path] if parts != [path] and path not in hidden else []
    write = [*paths.write, *paths.scratch, *(Path("/dev", name) for name in _DEVICES)]
    rules = {"list": listed, "read": read, "write": write, "closes_sockets": closes_sockets}
    # Not a virtual environment's interpreter, nor its site packages: both may be in the folder.
    python = [os.path.realpath(sys.executable), "-I", "-S"]
    return [*python, landlock_main.__file__, json.dumps(rules, default=str)]


def _without(path: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    if not any(each.is_relative_to(path) for each in hidden):
        yield path
    elif path not in hidden:
        for entry in path.glob("*"):
            if not entry.is_symlink():  # A rule on a link would grant what it leads to.
                yield from _without(entry, hidden)
