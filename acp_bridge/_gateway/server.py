"""HTTP/1.1 towards the provider: h11 on plain sockets.

Not `_http.serving`: an ASGI server doubles the CPU that each streamed event takes.
"""

import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import h11
from anyio.abc import TaskGroup

from acp_bridge._model.errors import BridgeError
from acp_bridge._util.descriptors import limit_reached

Headers = list[tuple[bytes, bytes]]

HOST = "127.0.0.1"
_HEAD_BYTES = 2**18
_IDLE_SECONDS = 600  # longer than any client keeps a connection in its pool

logger = logging.getLogger("acp_bridge")


class HungUp(Exception):
    """The client has gone, or does not speak HTTP."""


class Connection:
    def __init__(self, client: socket.socket) -> None:
        self._socket = client
        self._h11 = h11.Connection(h11.SERVER, max_incomplete_event_size=_HEAD_BYTES)

    async def serve(self, handle: "Handler") -> None:
        """One request after another. A response that is left unfinished cuts the connection."""
        while True:
            with anyio.fail_after(_IDLE_SECONDS):
                request = await self._next_event()
            if not isinstance(request, h11.Request):
                return
            await handle(request, self)
            if (self._h11.our_state, self._h11.their_state) != (h11.DONE, h11.DONE):
                return
            self._h11.start_next_cycle()

    async def read_body(self, limit: int) -> bytes:
        """Up to one byte over the limit.

        The rest is read and dropped, since a client that is still writing would miss the answer.
        """
        if self._h11.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data[: limit + 1 - len(body)]
        return bytes(body)

    async def wait_for_hang_up(self) -> None:
        """For use once the body is read."""
        with suppress(HungUp):
            data = await self._read()
            if data:  # the next request, sent early
                self._h11.receive_data(data)
                await anyio.sleep_forever()

    async def respond(self, status: int, headers: Headers, reason: bytes = b"") -> None:
        await self._send(h11.Response(status_code=status, headers=headers, reason=reason))

    async def write(self, chunk: bytes) -> None:
        if chunk:
            await self._send(h11.Data(chunk))

    async def finish(self) -> None:
        await self._send(h11.EndOfMessage())

    async def _next_event(self) -> object:
        try:
            while (event := self._h11.next_event()) is h11.NEED_DATA:
                self._h11.receive_data(await self._read())
        except h11.RemoteProtocolError as error:
            raise HungUp from error
        return event

    async def _read(self) -> bytes:
        while True:
            await anyio.wait_readable(self._socket)
            try:
                return self._socket.recv(2**18)
            except BlockingIOError:
                continue
            except OSError as error:
                raise HungUp from error

    async def _send(self, event: h11.Event) -> None:
        left = memoryview(self._h11.send(event) or b"")
        while left:
            try:
                left = left[self._socket.send(left) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)
            except OSError as error:
                raise HungUp from error


Handler = Callable[[h11.Request, Connection], Awaitable[None]]


@asynccontextmanager
async def listening(handle: Handler) -> AsyncIterator[int]:
    """Serve a free loopback port for the life of the block. Leaving it cuts every connection."""
    failure: Exception | None = None
    try:
        listener = socket.create_server((HOST, 0))
    except OSError as error:
        message = f"Cannot start the gateway on loopback: {error}."
        raise limit_reached(error) or BridgeError("provider_error", message) from None
    with listener:
        listener.setblocking(False)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_accept, listener, handle, tasks)
            try:
                yield listener.getsockname()[1]
            except Exception as error:  # raised below, so that no exception group wraps it
                failure = error
            tasks.cancel_scope.cancel()
    if failure:
        raise failure


async def _accept(listener: socket.socket, handle: Handler, tasks: TaskGroup) -> None:
    while True:
        await anyio.wait_readable(listener)
        try:
            tasks.start_soon(_serve, listener.accept()[0], handle)
        except (BlockingIOError, ConnectionError):  # the client has left already
            continue
        except OSError as error:  # out of file descriptors, which no event will tell us of
            logger.warning("The gateway cannot accept a connection: %s", error)
            await anyio.sleep(0.5)


async def _serve(client: socket.socket, handle: Handler) -> None:
    with client:
        try:
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await Connection(client).serve(handle)
        except* (HungUp, TimeoutError):
            pass
        except* Exception:  # one request's failure must not end the process
            logger.exception("A request through the gateway failed.")
