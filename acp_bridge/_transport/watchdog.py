"""The host's side of the watchdog: one small process, alive while any child is."""

import importlib.util
import json
import logging
import math
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import anyio
from anyio.abc import Process

from acp_bridge._transport.leftovers import Leftovers
from acp_bridge._util.descriptors import close_on_fork
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")

MARKER_PREFIX = "ACP_BRIDGE_TREE_"
_RESTART_PAUSE_SECONDS = 0.5  # something may be killing it on sight
_FINISH_SECONDS = 5  # more than it takes to end a tree


class Watchdog:
    def __init__(self) -> None:
        self.roots: dict[str, int] = {}
        # Apart from the default limiter, which the application may have filled.
        self.threads = anyio.CapacityLimiter(16)
        self._process: Process | None = None
        self._pipe: BinaryIO | None = None
        self._deadlines: dict[str, float] = {}
        self._leftovers: dict[str, Leftovers] = {}
        self._left_to_it: set[str] = set()
        self._lock = anyio.Lock()
        self._replaced = Signal()

    @asynccontextmanager
    async def guard(self, leftovers: Leftovers | None = None) -> AsyncIterator[str]:
        """Watch one tree. Yields the name of the variable that must mark its root."""
        marker = MARKER_PREFIX + os.urandom(8).hex().upper()
        try:
            self.track(marker, 0)
            if leftovers and any(leftovers):
                self._leftovers[marker] = leftovers
                self._tell_leftovers(marker)
            await self._adjust()
            yield marker
        finally:
            del self.roots[marker]
            self._deadlines.pop(marker, None)
            if self._leftovers.pop(marker, None):  # This process is alive to remove them itself.
                self._tell_leftovers(marker)
            if marker not in self._left_to_it:
                self._tell(f"{marker} -\n")
            await self._adjust()

    def track(self, marker: str, pid: int) -> None:
        self.roots[marker] = pid
        self._tell(f"{marker} {pid} {self._deadlines.get(marker, math.inf)}\n")

    def end_at(self, marker: str, deadline: float) -> None:
        """Have a tree ended at that `time.monotonic()`, even if this process is frozen by then."""
        if marker in self.roots and marker not in self._left_to_it:
            self._deadlines[marker] = deadline
            self.track(marker, self.roots[marker])

    def take_over(self, marker: str) -> None:
        """Have it end a tree that this process cannot."""
        self.end_at(marker, 0)
        self._left_to_it.add(marker)

    async def keep_alive(self) -> None:
        """Replace the watchdog whenever it is killed. Runs until it is cancelled."""
        process = None
        while True:
            while not self._process or self._process is process:
                await self._replaced.wait()
            status = await (process := self._process).wait()
            if process is not self._process or not self._pipe:  # we have stopped it
                continue
            if status >= 0:
                logger.warning("The watchdog exited with status %d, and guards nothing.", status)
            else:
                await self._adjust()
                await anyio.sleep(_RESTART_PAUSE_SECONDS)

    def _tell_leftovers(self, marker: str) -> None:
        self._tell(f"{marker} leaves {json.dumps(self._leftovers.get(marker, []))}\n")

    def _tell(self, line: str) -> None:
        if self._pipe:
            with suppress(BrokenPipeError):  # it was killed: its successor is told everything
                self._pipe.write(line.encode())

    async def _adjust(self) -> None:
        """Have a watchdog running if there is a tree to watch, and none otherwise."""
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if old := self._process:
                    if self.roots and old.returncode is None:
                        return
                    await self._stop(old)
                await self._replace()

    async def _stop(self, process: Process) -> None:
        if pipe := self._pipe:
            self._pipe = None
            if self._left_to_it:  # at the end of its input it finishes them, and exits
                self._left_to_it.clear()
                pipe.close()
                with anyio.move_on_after(_FINISH_SECONDS):
                    await process.wait()
            with pipe, suppress(ProcessLookupError):
                process.kill()
        await process.aclose()

    async def _replace(self) -> None:
        try:
            self._process, self._pipe = await _spawn() if self.roots else (None, None)
        except OSError as error:  # sessions still end their own trees
            logger.warning("The watchdog could not start: %s", error)
            self._process = None
        for marker, pid in self.roots.items():
            self.track(marker, pid)
        for marker in self._leftovers:
            self._tell_leftovers(marker)
        if self._process:
            self._replaced.wake()
            logger.debug("Started the watchdog (pid %d).", self._process.pid)


async def _spawn() -> tuple[Process, BinaryIO]:
    """The watchdog, and a plain pipe to it: telling it of a child must never wait."""
    here = Path(__file__).parent
    psutil = importlib.util.find_spec("psutil")
    assert psutil and psutil.origin
    program = [sys.executable, "-I", "-S", here / "watchdog_main.py"]
    theirs, ours = os.pipe()
    try:
        process = await anyio.open_process(
            [*map(str, [*program, os.getpid(), here, Path(psutil.origin).parents[1]])],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=here.anchor,
            start_new_session=True,
        )
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    return process, close_on_fork(open(ours, "wb", buffering=0))  # noqa: ASYNC230
