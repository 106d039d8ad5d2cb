"""The host's side of the watchdog: one small process, alive while any child is."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import anyio.to_thread

MARKER_PREFIX = "ACP_BRIDGE_TREE_"


class Watchdog:
    def __init__(self) -> None:
        self.roots: dict[str, int] = {}
        # Apart from the default limiter, which the application may have filled.
        self.threads = anyio.CapacityLimiter(16)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = anyio.Lock()

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[str]:
        """Watch one tree. Yields the name of the variable that must mark its root."""
        marker = MARKER_PREFIX + os.urandom(8).hex().upper()
        try:
            self.track(marker, 0)
            await self._adjust()
            yield marker
        finally:
            del self.roots[marker]
            self._tell(f"{marker} -\n")
            with anyio.CancelScope(shield=True):
                await self._adjust()

    def track(self, marker: str, pid: int) -> None:
        self.roots[marker] = pid
        self._tell(f"{marker} {pid}\n")

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):  # it was killed: the next `_adjust` starts another
                self._process.stdin.write(line.encode())

    async def _adjust(self) -> None:
        async with self._lock:
            if self._process and (not self.roots or self._process.poll() is not None):
                process, self._process = self._process, None
                await anyio.to_thread.run_sync(_dismiss, process, limiter=self.threads)
            if self.roots and not self._process:
                self._process = await anyio.to_thread.run_sync(_spawn, limiter=self.threads)
                for marker, pid in self.roots.items():
                    self.track(marker, pid)


def _spawn() -> subprocess.Popen[bytes]:
    here = Path(__file__).parent
    psutil = importlib.util.find_spec("psutil")
    assert psutil and psutil.origin
    import_path = [here, Path(psutil.origin).parents[1]]
    return subprocess.Popen(
        [sys.executable, "-I", "-S", here / "watchdog_main.py", str(os.getpid()), *import_path],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=here.anchor,
        start_new_session=True,
    )


def _dismiss(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()
