"""The directory that outlives an agent: its record, its sessions and its rules' counters.

Many processes share it and any of them may be killed, so a file is either only appended to,
under a lock, or replaced whole.
"""

import fcntl
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from ._wire import Json, encode, write_all

RECORD = "record.jsonl"


def default_home() -> str:
    """In the user's state directory, or among temporary files if that cannot be written."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    home = os.path.join(state, "fake-providers")
    with suppress(OSError):
        os.makedirs(home, mode=0o700, exist_ok=True)
        if os.access(home, os.W_OK):
            return home
    import tempfile  # slow to import

    home = os.path.join(tempfile.gettempdir(), f"fake-providers-{os.getuid()}")
    os.makedirs(home, mode=0o700, exist_ok=True)
    if os.lstat(home).st_uid != os.getuid():  # its script would be another user's too
        raise PermissionError(f"{home} is another user's. Set FAKE_PROVIDER_HOME.")
    return home


def new_id() -> str:
    """A version 4 UUID, without the import time of `uuid`."""
    d = os.urandom(16).hex()
    return f"{d[:8]}-{d[8:12]}-4{d[13:16]}-a{d[17:20]}-{d[20:]}"


def append(path: str, data: bytes) -> int:
    """Add lines to a file, and return its size before them."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        size = os.fstat(descriptor).st_size
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        write_all(descriptor, b"\n" + data if torn else data)
        return size
    finally:
        os.close(descriptor)


def replace(path: str, data: bytes) -> None:
    temporary = f"{path}.{new_id()}.tmp"
    append(temporary, data)
    # The kernel's own stamps are too coarse to tell two quick versions apart.
    os.utime(temporary, ns=(time.time_ns(),) * 2)
    os.replace(temporary, path)


def read(path: str, start: int = 0, size: int = -1) -> bytes:
    """Part of a file. A missing file is empty."""
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(size)
    except FileNotFoundError:
        return b""


def entries(data: bytes) -> Iterator[Json]:
    for line in data.splitlines():
        try:
            yield json.loads(line)
        except ValueError:
            continue  # Its writer was killed half-way.


class Home:
    def __init__(self, directory: str) -> None:
        self._directory = os.path.abspath(directory)
        for name in ("", "sessions", "conversations", "counters"):
            os.makedirs(self.path(name), mode=0o700, exist_ok=True)

    def path(self, *names: str) -> str:
        return os.path.join(self._directory, *names)

    def record(self, kind: str, **facts: object) -> None:
        entry = {"type": kind, "pid": os.getpid(), "time": time.time(), **facts}
        append(self.path(RECORD), encode(entry))

    def record_start(self, profile: str, version: str) -> None:
        env = {os.fsdecode(k): hashlib.sha256(v).hexdigest() for k, v in os.environb.items()}
        self.record(
            "start", profile=profile, version=version, argv=sys.argv[1:], cwd=os.getcwd(), env=env
        )

    def count(self, name: str) -> int:
        """How many times any process has counted `name` before."""
        return append(self.path("counters", name), b"\n")
