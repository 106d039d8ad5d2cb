"""A server on standard input and output, be they pipes, sockets, files or a terminal."""

import logging
import math
import os
import signal
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Protocol, TypeVar

import anyio
from anyio.to_thread import run_sync

from acp_bridge._rpc.outbox import Write
from acp_bridge._rpc.wire import LINE_BYTES
from acp_bridge._transport.framing import Framer, Line

T = TypeVar("T")

logger = logging.getLogger("acp_bridge")

_STDIN, _STDOUT = 0, 1
_READ_BYTES = 64 * 1024
_LAST_WRITE_SECONDS = 1


class Server(Protocol):
    def receive(self, line: Line) -> None:
        """Take one line. Never waits and never raises."""

    async def room(self) -> None:
        """Wait before reading on, if the client has left too much unread."""

    def interrupt(self) -> None:
        """Wait for the client no longer."""


async def serve(open_server: Callable[[Write], AbstractAsyncContextManager[Server]]) -> None:
    """Serve, on asyncio, until the end of input, SIGTERM or SIGINT."""
    stop = anyio.Event()
    output = _Output(stop)
    reading = anyio.CancelScope()

    async def stop_on(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        stop.set()

    async def interrupt(server: Server) -> None:
        await stop.wait()
        reading.cancel()
        output.lose_patience()
        server.interrupt()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(stop_on, signals)
            async with open_server(output.write) as server:
                watchers.start_soon(interrupt, server)
                with reading:
                    await _read_into(server)
            watchers.cancel_scope.cancel()


async def _read_into(server: Server) -> None:
    framer = Framer(LINE_BYTES)
    try:
        while data := await _transfer(os.read, _STDIN, _READ_BYTES, anyio.wait_readable):
            for line in framer.feed(data):
                server.receive(line)
            await anyio.lowlevel.checkpoint()
            await server.room()
    except OSError as error:  # a terminal that was hung up, or a socket that was reset
        logger.warning("Cannot read standard input: %s.", error.strerror)
    for line in framer.finish():
        server.receive(line)


class _Output:
    """Sets `broken` once the client can no longer be written to, and drops all from then on."""

    def __init__(self, broken: anyio.Event) -> None:
        self._broken = broken
        self._gone = False
        self._patience = math.inf
        self._writing = anyio.CancelScope()

    def lose_patience(self) -> None:
        """A client that does not read must not keep the server from stopping."""
        self._patience = _LAST_WRITE_SECONDS
        self._writing.deadline = anyio.current_time() + self._patience

    async def write(self, data: bytes) -> None:
        if self._gone:
            return
        rest = memoryview(data)
        try:
            with anyio.move_on_after(self._patience) as self._writing:
                while rest:
                    rest = rest[await _transfer(os.write, _STDOUT, rest, anyio.wait_writable) :]
        except OSError as error:
            logger.warning("Stopping: cannot write to standard output: %s.", error.strerror)
        if rest:
            self._gone = True
            self._broken.set()


async def _transfer(
    move: Callable[[int, Any], T], fd: int, what: Any, wait: Callable[[int], Awaitable[None]]
) -> T:
    """Read or write without blocking the loop, and without a thread that could wait for ever."""
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return await run_sync(move, fd, what)
    while True:
        # Only for the one call: the flag is shared with the shell, and may be with stderr.
        was_blocking = os.get_blocking(fd)
        os.set_blocking(fd, False)
        try:
            with suppress(BlockingIOError):
                return move(fd, what)
        finally:
            os.set_blocking(fd, was_blocking)
        await wait(fd)
