"""A session's log as server-sent events."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from acp_bridge._model.errors import BridgeError
from acp_bridge._rpc.shared import Service
from acp_bridge._session.follow import Follower
from acp_bridge._session.log.log import Lines
from acp_bridge.asgi._calls import until_hang_up
from acp_bridge.asgi._refusal import Refusal

_KEEP_ALIVE_SECONDS = 15
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


async def follow(service: Service, request: Request, stop: anyio.Event) -> Response:
    """What is wrong at the start is raised here, while it can still be a status."""
    # A client that reconnects keeps its URL, so the header is the newer of the two.
    after = request.headers.get("last-event-id") or request.query_params.get("after", "0")
    if not re.fullmatch(r"[0-9]{1,18}", after):
        raise BridgeError("invalid_argument", "Last-Event-ID or after must be a seq, or 0.")
    follower = await service.follow(request.path_params["session"], int(after))
    first = await follower.saved()
    if request.method == "HEAD":
        return Response(headers={"content-type": "text/event-stream"})
    return _EventStream(follower, first, stop)


class _EventStream(Response):
    def __init__(self, follower: Follower, first: Lines, stop: anyio.Event) -> None:
        self._follower = follower
        self._first = first
        self._stop = stop

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = anyio.Lock(fast_acquire=True)

        async def write(data: bytes) -> None:
            async with sending:
                await send({"type": "http.response.body", "body": data, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await anyio.sleep(_KEEP_ALIVE_SECONDS)
                await write(b":\n\n")

        async def end_with(work: Callable[[], Awaitable[object]]) -> None:
            with suppress(OSError):  # how some servers say that the client has gone
                await work()
            tasks.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(end_with, lambda: until_hang_up(Request(scope, receive)))
            tasks.start_soon(end_with, self._stop.wait)
            tasks.start_soon(end_with, keep_alive)
            await end_with(lambda: self._copy(write))
        with suppress(OSError):
            await send({"type": "http.response.body"})

    async def _copy(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        await write(b"retry: 1000\n\n" + _as_events(self._first))
        self._first = []
        try:
            async for lines in self._follower:
                await write(_as_events(lines))
        except BridgeError as error:
            await write(b"event: failed\ndata: %b\n\n" % bytes(Refusal.of(error).response.body))


def _as_events(lines: Lines) -> bytes:
    return b"".join([b"id: %d\ndata: %b\n\n" % line for line in lines])
