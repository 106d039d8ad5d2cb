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
        servers: Sequence[Sequence[str]],
    ) -> None:
        """`texts` are the running commands as far as they are known, and `servers` the servers'.

        A process is new if it began after `since`, a reading of `process_clock`.
        """
        super().__init__({})
        self._tree = Trees({marker: root}, other_roots)
        self._root = root
        self._since = since
        self._texts = set(filter(None, map(_bare, texts)))
        self._servers = [_operands(server[1:]) or _operands(server) for server in servers]

    def find(self) -> list[psutil.Process]:
        """The living commands. Earlier finds are remembered."""
        parents, sessions, arguments, new = {}, {}, {}, set()
        for process in self._tree.find():
            with suppress(psutil.Error):
                arguments[process] = process.cmdline()
                parents[process], sessions[process] = process.ppid(), session_of(process.pid)
                if self._is_new(process) and process.pid != self._root:
                    new.add(process)
        apart = {process for process in parents if sessions[process] != self._root}
        servers = {
            process
            for process in parents.keys() - (new & apart)
            if process.pid != self._root and self._is_server(arguments[process])
        }
        old_sessions = {sessions[process] for process in apart - new}
        jobs = {process for process in apart if sessions[process] in old_sessions}
        commands = (new & apart) - with_descendants(jobs, parents)
        # An agent may run its commands in one lasting shell, which looks like an older job.
        commands |= {process for process in new if self._runs_command(arguments[process])}
        commands -= with_descendants(servers, parents)
        self._members = with_descendants(commands | (self._members & parents.keys()), parents)
        return list(self._members)

    def _runs_command(self, arguments: Sequence[str]) -> bool:
        """Whether they are a command's own words, or give it to a shell."""
        script = arguments[-1:] if {"-c", "-lc"} & set(arguments[:-1]) else []
        return not self._texts.isdisjoint(map(_bare, ["".join(arguments), *script]))

    def _is_server(self, arguments: Sequence[str]) -> bool:
        words = _operands(arguments)
        return any(words[-len(server) :] == server for server in self._servers)

    def _is_new(self, process: psutil.Process) -> bool:
        if sys.platform != "linux":
            return process.create_time() >= self._since
        # Linux counts whole ticks from its start, and psutil adds the time of that.
        ticks = os.sysconf("SC_CLK_TCK")
        began = round((process.create_time() - psutil.boot_time()) * ticks)
        return began >= int(self._since * ticks)


def _bare(text: str) -> str:
    """Without quotes and spaces, a command reads the same before and after a shell has split it."""
    return _QUOTING.sub("", text)


def _operands(arguments: Sequence[str]) -> list[str]:
    """What is left of them once a launcher has had its way: `npx -y x` becomes `npm exec x`."""
    words = " ".join(arguments).split()
    return [os.path.basename(word) for word in words if not word.startswith("-")]
