"""File descriptors: keeping them out of forked children, and running out of them."""

import errno
import os
import weakref
from typing import BinaryIO

from acp_bridge._model.errors import BridgeError

_private: "weakref.WeakSet[BinaryIO]" = weakref.WeakSet()


def close_on_fork(file: BinaryIO) -> BinaryIO:
    """For a lock or a pipe that must end with this process, though a fork of it lives on."""
    _private.add(file)
    return file


def _close_private() -> None:
    for file in _private:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)


def limit_reached(error: OSError) -> BridgeError | None:
    """The error to raise in its place, if the cause is a limit on open files."""
    if error.errno == errno.EMFILE:
        limit = f" of {os.sysconf('SC_OPEN_MAX')}" if hasattr(os, "sysconf") else ""
        problem = f"This process has reached its limit{limit} open files. Raise `ulimit -n`"
    elif error.errno == errno.ENFILE:
        problem = "The system has reached its limit of open files. Raise `fs.file-max`"
    else:
        return None
    return BridgeError("limit_exceeded", f"{problem}, or set max_live lower.", retryable=True)


def probe_limit(needed: int) -> BridgeError | None:
    """The same, after a library has failed to open something and will not say why."""
    opened = []
    try:
        for _ in range(needed):
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return limit_reached(error)
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None
