"""Finding and ending all that a child process started.

Providers put tools in process groups and sessions of their own, and orphans lose their parent,
so no one link is enough. A process belongs to a tree if it is in the root's session, carries
the tree's marker in its environment, or descends from one that does.

The watchdog imports this file on its own, so it imports nothing from the package.
"""

import errno
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

import psutil

_TERM_SECONDS = 0.5
_KILL_SECONDS = 2.0


class Trees:
    """Blocks: call it from a thread. Raises OSError if no descriptor is free to look with."""

    def __init__(self, roots: Mapping[str, int], other_roots: Collection[int] = ()) -> None:
        """`roots` maps each marker to its root's process id, or to 0 if that is not known."""
        self._markers = set(roots)
        self._roots = set(roots.values()) - {0}
        # A descendant cannot join a session that existed apart from it: skip those unread.
        self._foreign = {0, session_of(os.getpid()), *other_roots} - self._roots
        self._members: set[psutil.Process] = set()

    def find(self) -> list[psutil.Process]:
        """The living members. Earlier finds are remembered, by id and start time."""
        members = {member for member in self._members if _alive(member)}
        parents = {}
        for pid in psutil.pids():
            session = session_of(pid)
            if session in self._foreign:
                continue
            try:
                process = psutil.Process(pid)
                parents[process] = process.ppid()
                if session in self._roots or not self._markers.isdisjoint(process.environ()):
                    members.add(process)
            except (psutil.Error, OSError) as error:  # gone already, or another user's
                if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                    raise
        members = with_descendants(members, parents)
        # Once a session is empty its id is free for a stranger to take.
        self._roots &= {session_of(member.pid) for member in members}
        self._members = members
        return [member for member in members if _alive(member)]

    def memory(self) -> int:
        """The resident bytes of the members last found."""
        total = 0
        for member in self._members:
            with suppress(psutil.Error):
                total += member.memory_info().rss
        return total

    def wait(self, seconds: float) -> None:
        """Polls, because a process can only wait for its own children."""
        deadline = time.monotonic() + seconds
        while any(map(_alive, self._members)) and time.monotonic() < deadline:
            time.sleep(0.005)

    def end(self) -> None:
        """Ask, then force, and look again for what was started meanwhile."""
        force_at = time.monotonic() + _TERM_SECONDS
        while (members := self.find()) and time.monotonic() < force_at + _KILL_SECONDS:
            force = time.monotonic() >= force_at
            for member in members:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    member.kill() if force else member.terminate()
            self.wait(_TERM_SECONDS)


def with_descendants(
    processes: set[psutil.Process], parents: Mapping[psutil.Process, int]
) -> set[psutil.Process]:
    while True:
        pids = {process.pid for process in processes}
        children = {child for child, parent in parents.items() if parent in pids} - processes
        if not children:
            return processes
        processes = processes | children


def session_of(pid: int) -> int:
    if not hasattr(os, "getsid"):  # Windows has no sessions
        return pid
    try:
        return os.getsid(pid)
    except OSError:
        return 0


def _alive(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie once its first thread has ended, though others may run on.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False
