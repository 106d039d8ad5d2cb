"""A pipe that can be written without waiting, which anyio's own cannot."""

import os

import anyio
from anyio.abc import ByteSendStream

from acp_bridge._util.descriptors import close_on_fork


class Pipe(ByteSendStream):
    """The writing end. POSIX only."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._file = close_on_fork(open(fd, "wb", buffering=0))  # noqa: SIM115  # until `aclose`

    def send_nowait(self, data: bytes | memoryview) -> int:
        """How many bytes there was room for."""
        return self._file.write(data) or 0

    async def send(self, item: bytes) -> None:
        rest = memoryview(item)
        while rest := rest[self.send_nowait(rest) :]:
            await anyio.wait_writable(self._file)

    async def aclose(self) -> None:
        self._file.close()
