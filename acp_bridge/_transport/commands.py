"""Telling the commands that an agent has started from the rest of its process tree.

Agents give each command a session of its own, and keep their helpers and MCP servers in theirs.
So a command is a new process in another session, or a new one with a command's text for its
arguments, or else descends from one of those. What descends from an older job or from a server
is not one.
"""

import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress

import psutil

from acp_bridge._transport.tree import Trees, session_of, with_descendants

_QUOTING = re.compile(r"""[\s'"\\]""")


class Commands(Trees):
    """The part of one tree that is to end while the rest runs on."""

    def __init__(
        self,
        marker: str,
        root: int,
        other_roots: Collection[int],
        since: float,
        texts: Sequence[str],
        servers: Sequence[str],
    ) -> None:
        """`texts` are the commands as far as they are known, and `servers` the servers' arguments.

        A process is new if it began after `since`, a reading of `process_clock`.
        """
        super().__init__({})
        self._tree = Trees({marker: root}, other_roots)
        self._root = root
        self._since = since
        self._texts = _endings(texts)
        self._servers = _endings(servers)

    def find(self) -> list[psutil.Process]:
        """The living commands. Earlier finds are remembered."""
        parents, sessions, arguments, new = {}, {}, {}, set()
        for process in self._tree.find():
            with suppress(psutil.Error):
                arguments[process] = _QUOTING.sub("", "".join(process.cmdline()))
                parents[process], sessions[process] = process.ppid(), session_of(process.pid)
                if self._is_new(process) and process.pid != self._root:
                    new.add(process)
        apart = {process for process in parents if sessions[process] != self._root}
        named = {process for process in new if arguments[process].endswith(self._texts)}
        old_sessions = {sessions[process] for process in apart - new}
        spared = {process for process in apart if sessions[process] in old_sessions}
        spared |= {
            p for p in parents.keys() - (new & apart) if arguments[p].endswith(self._servers)
        }
        commands = (new & apart) - with_descendants(spared, parents)
        commands |= named | (self._members & parents.keys())
        self._members = with_descendants(commands, parents)
        return list(self._members)

    def _is_new(self, process: psutil.Process) -> bool:
        if sys.platform != "linux":
            return process.create_time() >= self._since
        # Linux counts whole ticks from its start, and psutil adds the time of that.
        ticks = os.sysconf("SC_CLK_TCK")
        began = round((process.create_time() - psutil.boot_time()) * ticks)
        return began >= int(self._since * ticks)


def _endings(texts: Sequence[str]) -> tuple[str, ...]:
    """Without quotes and spaces, a command reads the same before and after a shell has split it."""
    return tuple(filter(None, (_QUOTING.sub("", text) for text in texts)))
