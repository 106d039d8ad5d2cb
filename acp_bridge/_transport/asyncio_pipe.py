"""A quicker way to read a pipe on asyncio.

Its own way allocates 256 KiB for each read, copies the bytes twice, and takes three rounds of the
event loop to pass them on.
"""

import asyncio
import fcntl
import logging
import os
import sys

import anyio
from anyio.abc import ByteReceiveStream

from acp_bridge._util.descriptors import close_on_fork

logger = logging.getLogger("acp_bridge")

# Half a pipe, so that what `serve` makes of one read fits in another, and its client is not idle.
_READ_BYTES = 32 * 1024
_ENLARGED_BYTES = 256 * 1024


class ReadingPipe(ByteReceiveStream):
    """For one task. POSIX only."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._file = close_on_fork(open(fd, "rb", buffering=0))  # noqa: SIM115  # until `aclose`
        self._loop = asyncio.get_running_loop()
        self._is_watched = False
        self._is_enlarged = False

    async def receive(self, max_bytes: int = _READ_BYTES) -> bytes:
        self._max_bytes = max_bytes
        self._next: asyncio.Future[bytes] = self._loop.create_future()
        if not self._is_watched:  # it stays watched between reads, unlike with `wait_readable`
            self._loop.add_reader(self._file, self._on_readable)
            self._is_watched = True
        if data := await self._next:
            return data
        raise anyio.EndOfStream

    async def aclose(self) -> None:
        self._stop_watching()
        self._file.close()

    def _on_readable(self) -> None:
        if self._next.done():  # nobody is reading, which holds the writer back
            self._stop_watching()
        elif (data := self._file.read(self._max_bytes)) is not None:
            self._next.set_result(data)
            if len(data) == _READ_BYTES and not self._is_enlarged:
                self._enlarge()

    def _enlarge(self) -> None:
        """Let a quick writer get further ahead, or the reader is idle whenever it wakes late.

        Only for a pipe that has filled, since the sizes of a user's pipes have a common quota.
        """
        self._is_enlarged = True
        if sys.platform == "linux":
            try:
                fcntl.fcntl(self._file, fcntl.F_SETPIPE_SZ, _ENLARGED_BYTES)
            except OSError as error:
                logger.debug("A pipe keeps its size: %s", error)

    def _stop_watching(self) -> None:
        if self._is_watched:
            self._loop.remove_reader(self._file)
            self._is_watched = False
