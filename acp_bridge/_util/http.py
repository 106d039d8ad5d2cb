"""The `http` extra: the check that it is installed, and a server for an ASGI app.

The server is anycorn and the client httpx2. Both run on asyncio and trio.
"""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any

import anyio
from anyio.abc import ByteStream, Listener, SocketAttribute, SocketStream
from anyio.streams.stapled import StapledByteStream

from acp_bridge._model.errors import BridgeError

App = Callable[[Any, Any, Any], Awaitable[None]]

_MODULES = ("anycorn", "mcp", "starlette")
_ACCEPT_AGAIN_SECONDS = 1
_log = logging.getLogger("acp_bridge.http")


def require_http(feature: str, modules: Sequence[str] = _MODULES) -> None:
    """Raise `unsupported` unless the extra is installed. Call it before importing any of it."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise BridgeError(
            "unsupported",
            f"{feature} needs the http extra ({missing[0]} is missing). "
            "In a clone of acp-bridge, run: pip install '.[http]'",
        )


@asynccontextmanager
async def serving(
    app: App,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    max_connections: float = math.inf,
    **settings: Any,
) -> AsyncIterator[int]:
    """Serve HTTP and WebSockets for the life of the block, and yield the port.

    Leaving the block cuts every connection. No lifespan events are sent, and no signal is handled.
    `settings` are attributes of `anycorn.Config`. Raises OSError if the address cannot be bound.
    A connection beyond `max_connections` is closed at once.
    """
    run = _connection_runner(app, settings)

    streams: set[SocketStream] = set()

    async def handle(stream: SocketStream) -> None:
        async with stream, anyio.create_task_group() as tasks:
            if len(streams) >= max_connections:
                return
            streams.add(stream)
            tasks.start_soon(_cut_when_cancelled, stream)
            try:
                await run(_Connection(stream))
            except Exception:  # one connection's failure must not end the others
                _log.exception("An HTTP connection failed")
            finally:
                streams.remove(stream)
            tasks.cancel_scope.cancel()

    async def accept(listener: Listener[SocketStream]) -> None:
        while True:
            try:
                await listener.serve(handle, tasks)
            except OSError as error:  # such as too many open files, which may pass
                _log.warning("Cannot accept a connection: %s.", error.strerror)
                await anyio.sleep(_ACCEPT_AGAIN_SECONDS)

    failure: Exception | None = None
    listener = await anyio.create_tcp_listener(local_host=host, local_port=port)
    async with listener, anyio.create_task_group() as tasks:
        for each in listener.listeners:
            tasks.start_soon(accept, each)
        try:
            yield listener.extra(SocketAttribute.local_port)
        except Exception as error:  # raised below, so that no exception group wraps it
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure


class _Connection(StapledByteStream):
    """A socket's stream whose `send_eof` fails on uvloop as it does on other event loops."""

    def __init__(self, stream: SocketStream) -> None:
        super().__init__(stream, stream)
        self._stream = stream

    async def send_eof(self) -> None:
        try:
            await self._stream.send_eof()
        except RuntimeError as error:  # This is how uvloop says that the socket is closed.
            raise anyio.ClosedResourceError from error


def _connection_runner(
    app: App, settings: dict[str, Any]
) -> Callable[[ByteStream], Awaitable[None]]:
    # Not `anycorn.serve`, which gives no way to cut a connection.
    from anycorn.app_wrappers import ASGIWrapper
    from anycorn.config import Config
    from anycorn.tcp_server import tcp_server_handler
    from anycorn.worker_context import WorkerContext

    # A client may send on an idle connection just as it is closed, so outwait the usual pools.
    defaults = {"errorlog": _log, "include_server_header": False, "keep_alive_timeout": 120}
    config = Config.from_mapping(defaults | settings)
    return tcp_server_handler(ASGIWrapper(app), config, WorkerContext(None), {})


async def _cut_when_cancelled(stream: SocketStream) -> None:
    """Anycorn shields its writes, so a client that has stopped reading would hold us for ever."""
    try:
        await anyio.sleep_forever()
    finally:
        await anyio.aclose_forcefully(stream)
