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

from acp_bridge._transport.leftovers import PLACEHOLDER_TIME, remove_placeholders

logger = logging.getLogger("acp_bridge")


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
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that has yet to exec shares the lock.
        os.close(descriptor)
        try:
            remove_placeholders(directory, paths)
        except OSError as error:
            logger.debug("The placeholders in %s stay for now: %s", directory, error)


def _make(path: Path, text: str) -> None:
    try:
        if "." in path.name:
            with path.open("x") as file:
                file.write(text)
        else:
            path.mkdir()
    except FileExistsError:
        return
    os.utime(path, (PLACEHOLDER_TIME, PLACEHOLDER_TIME))
