"""JSON-RPC over POST and WebSocket."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from acp_bridge._rpc.server import Server
from acp_bridge._rpc.shared import Service
from acp_bridge.asgi._refusal import Refusal

_BODY_SECONDS = 60
_LINGER_SECONDS = 5
_UNREAD_SECONDS = 15
_TOO_BIG, _RESTARTING = 1009, 1012


async def read_body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, "limit_exceeded", _too_large(limit))
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length[:20]) > limit:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(_BODY_SECONDS), suppress(ClientDisconnect):
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return bytes(body)
    raise Refusal(408, "timeout", f"The body did not arrive within {_BODY_SECONDS} s.")


async def lingering(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """After an early reply, discard the rest of the body for a while.

    Closing a socket with unread data resets it, and the client would never see the refusal.
    """
    is_read = is_held = False

    async def watch() -> Message:
        nonlocal is_read
        message = await receive()
        is_read = not message.get("more_body")
        return message

    async def hold_open(message: Message) -> None:
        nonlocal is_held
        if message["type"] == "http.response.body" and not is_read:
            message, is_held = {**message, "more_body": True}, True
        await send(message)

    await app(scope, watch, hold_open)
    if is_held:
        with anyio.move_on_after(_LINGER_SECONDS):
            while not is_read:
                await watch()
        await send({"type": "http.response.body"})


async def until_hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def over_post(service: Service, request: Request, limit: int, stop: anyio.Event) -> Response:
    if not (body := await read_body(request, limit)).strip():
        raise Refusal(400, "invalid_argument", "The body is empty. Send a JSON-RPC request.")
    reply = bytearray()

    async def write(data: bytes) -> None:
        reply.extend(data)

    async def interrupt(server: Server, cause: Callable[[], Awaitable[object]]) -> None:
        await cause()
        server.interrupt()

    async with anyio.create_task_group() as watchers:
        async with service.open_server(write, with_events=False) as server:
            watchers.start_soon(interrupt, server, lambda: until_hang_up(request))
            watchers.start_soon(interrupt, server, stop.wait)
            server.receive(body)
        watchers.cancel_scope.cancel()
    return Response(bytes(reply), media_type="application/json") if reply else Response(None, 204)


async def over_websocket(
    service: Service, socket: WebSocket, limit: int, stop: anyio.Event
) -> None:
    await socket.accept()
    writer, reading, goodbye = _Writer(socket), anyio.CancelScope(), (_RESTARTING, "")

    async def stop_reading(cause: Callable[[], Awaitable[object]]) -> None:
        await cause()
        reading.cancel()

    async with anyio.create_task_group() as watchers:
        watchers.start_soon(stop_reading, stop.wait)
        watchers.start_soon(stop_reading, writer.until_lost)
        async with service.open_server(writer.write, with_events=True) as server:
            with reading:
                while (message := await socket.receive())["type"] == "websocket.receive":
                    data = message.get("bytes") or (message.get("text") or "").encode()
                    if len(data) > limit:
                        goodbye = _TOO_BIG, _too_large(limit)
                        break
                    server.receive(data)
                    await anyio.lowlevel.checkpoint()
                    await server.room()
                else:
                    writer.is_gone = True
            server.interrupt()  # its turns run on
        watchers.cancel_scope.cancel()
    with suppress(WebSocketDisconnect, RuntimeError):  # Starlette's word for a closed socket
        await socket.close(*goodbye)


class _Writer:
    """Sends each line as a message. A client that stops reading must not hold a turn for ever."""

    def __init__(self, socket: WebSocket) -> None:
        self.is_gone = False
        self._socket = socket
        self._patience = anyio.CancelScope()

    async def until_lost(self) -> None:
        # In a task of its own, since a server may not let a write be cancelled.
        with self._patience:
            await anyio.sleep_forever()
        self.is_gone = True

    async def write(self, data: bytes) -> None:
        try:
            for line in data.decode("ascii").splitlines():
                if self.is_gone:
                    return
                self._patience.deadline = anyio.current_time() + _UNREAD_SECONDS
                await self._socket.send_text(line)
        except (WebSocketDisconnect, RuntimeError):
            self._patience.cancel()
            self.is_gone = True
        self._patience.deadline = float("inf")


def _too_large(limit: int) -> str:
    return f"A request is larger than {limit:,} bytes. Send less, or raise --max-body."
