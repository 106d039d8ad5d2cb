"""When a file was made. Unlike its other times, that outlasts a rename and cannot be set."""

import ctypes
import os
import struct

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("I76xqI164x")  # the fields that were filled in, and the time of birth

# Python gives a time of birth on macOS, and has no call for it on Linux.
_statx = getattr(ctypes.CDLL(None), "statx", None)


def born_at(path: bytes, found: os.stat_result) -> float:
    """In seconds since 1970. Where the system does not say, the time of its last write."""
    buffer = ctypes.create_string_buffer(_STATX.size)
    if _statx and _statx(_AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, buffer) == 0:
        filled, seconds, nanoseconds = _STATX.unpack(buffer.raw)
        if filled & _STATX_BTIME and seconds:
            return float(seconds + nanoseconds / 10**9)
    return float(getattr(found, "st_birthtime", found.st_mtime))
