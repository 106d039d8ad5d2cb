"""Bytes on their way to a child, in order, and without making the sender wait."""

from collections.abc import Callable

import anyio
from anyio.abc import ByteSendStream, TaskGroup

from acp_bridge._transport.pipe import Pipe


class Writer:
    """It has a task only while there is something that the pipe had no room for.

    `on_end` is called once the stream is closed, or the other end has stopped reading.
    """

    def __init__(
        self, stream: ByteSendStream, tasks: TaskGroup, on_end: Callable[[], None]
    ) -> None:
        self.closing = False
        self.backlog = bytearray()
        self._stream = stream
        self._tasks = tasks
        self._on_end = on_end
        self._has_task = False

    def write(self, data: bytes) -> None:
        sent = 0
        if isinstance(self._stream, Pipe) and not self._has_task:
            try:
                sent = self._stream.send_nowait(data)
            except OSError:  # which the task then meets, and deals with
                sent = 0
        if sent < len(data):
            self.backlog += memoryview(data)[sent:]
            self._start_task()

    def close(self) -> None:
        """Once the backlog has been written."""
        self.closing = True
        self._start_task()

    def _start_task(self) -> None:
        if not self._has_task:
            self._has_task = True
            self._tasks.start_soon(self._run)

    async def _run(self) -> None:
        try:
            while self.backlog:
                data, self.backlog = bytes(self.backlog), bytearray()
                await self._stream.send(data)
            if not self.closing:
                self._has_task = False
                return
            await self._stream.aclose()
        except (anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
            self.closing = True
        self._on_end()
