"""The routes, and what every connection goes through before it reaches one.

This module also owns the count of connections. `_access.py` says who may connect, `_calls.py`
carries JSON-RPC over POST and WebSocket, and `_events.py` sends a session's log. What a client may
ask for is decided in `_rpc/guard.py`.
"""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

import anyio
from pydantic import Field, FilePath
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import Input
from acp_bridge._rpc import wire
from acp_bridge._rpc.connection import Waiting
from acp_bridge._rpc.guard import Roots
from acp_bridge._rpc.shared import Service
from acp_bridge._service.sessions import server_stopping
from acp_bridge._session.arguments import PathLike
from acp_bridge._util.waiting import Signal
from acp_bridge.asgi import _calls, _events
from acp_bridge.asgi._access import TICKET_SECONDS, Access, Authenticate
from acp_bridge.asgi._refusal import Refusal

_LAST_ENTRIES_SECONDS = 1  # for readers to be sent the end of the last turn
_NOT_RUNNING = "The server has stopped, or has not started yet. Try again later."
_PAGE_HEADERS = {"content-security-policy": "frame-ancestors 'none'", "cache-control": "no-cache"}
_Count = Annotated[int, Field(gt=0, strict=True)]


class _Settings(Input, title="create_app"):
    token: str | None
    authenticate: Authenticate | None
    allow_writes: Annotated[bool, Field(strict=True)]
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    page: FilePath | None
    max_body: _Count
    max_connections: _Count
    max_waiting: _Count


class _TicketFor(Input, title="The body"):
    session_id: str | None = None


def create_app(
    bridge: Bridge,
    *,
    roots: Sequence[PathLike],
    token: str | None = None,
    authenticate: Authenticate | None = None,
    allow_writes: bool = False,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    page: PathLike | None = None,
    max_body: int = 32 * 1024 * 1024,
    max_connections: int = 2048,
    max_waiting: int = 1024,
) -> "App":
    """Make an ASGI app that serves a bridge as `acp-bridge serve --http` does.

    You own the bridge: open it before the first request, and close it after `App.drain`. Do that in
    your own app's lifespan, since a mounted app is not sent lifespan events. One app is one trust
    domain, so whoever is let in can use every session under the roots.

    Idle sockets, and the size at which a WebSocket message is cut off, are left to your ASGI
    server.

    Args:
        bridge: An async `Bridge`, which need not be open yet.
        roots: Every directory of a session must lie under one of these, once links are resolved. A
            client's relative path starts from the first.
        token: The bearer token, which also signs tickets. With no `authenticate` it defaults to
            `$ACP_BRIDGE_TOKEN`. With no token at all, a ticket holds only on the app that made it,
            so give replicas one token.
        authenticate: A plain or async function that is given Starlette's `HTTPConnection`. Only
            True lets the connection in. The token or a ticket lets it in without this.
        allow_writes: Whether a client may give an agent more than the policy `"read"` does, put
            files back in a rewind, or purge a session.
        allowed_hosts: Names for the `Host` header, besides loopback and the server's address. A
            proxy's public name must be here.
        allowed_origins: The other sites whose pages may call the app, such as
            `"https://app.example.com"`. They are sent the CORS headers.
        page: An HTML file to serve at `/`, to anyone.
        max_body: The most bytes in one request or WebSocket message.
        max_connections: The most requests, WebSockets and event streams that are open at once.
        max_waiting: The most JSON-RPC requests that are unanswered at once, of all clients.

    Returns:
        The app, to mount in your own or to give to an ASGI server.

    Raises:
        BridgeError: `invalid_argument` for a bad argument, or if there is neither a token nor
            `authenticate`.

    Example:
        ```python
        from contextlib import asynccontextmanager

        from starlette.applications import Starlette
        from starlette.routing import Mount

        from acp_bridge import Bridge
        from acp_bridge.asgi import create_app

        logins = set()  # Your own check goes here.


        def authenticate(connection):
            return connection.cookies.get("login") in logins


        bridge = Bridge()
        agents = create_app(bridge, roots=["."], authenticate=authenticate)


        @asynccontextmanager
        async def lifespan(app):
            async with bridge:
                yield
                await agents.drain()


        app = Starlette(routes=[Mount("/agents", agents)], lifespan=lifespan)
        ```
    """
    if token is None and authenticate is None:
        token = os.environ.get("ACP_BRIDGE_TOKEN", "").strip() or None
    given = _Settings(
        token=token,
        authenticate=authenticate,
        allow_writes=allow_writes,
        allowed_hosts=allowed_hosts,
        allowed_origins=allowed_origins,
        page=None if page is None else Path(page).expanduser(),
        max_body=max_body,
        max_connections=max_connections,
        max_waiting=max_waiting,
    )
    access = Access(given.token, authenticate, allowed_hosts, allowed_origins)
    service = Service(bridge, Roots(roots), allow_writes, Waiting(max_waiting))
    return App(service, access, given)


class App:
    """The ASGI app that `create_app` makes."""

    def __init__(self, service: Service, access: Access, settings: _Settings) -> None:
        self.max_body = settings.max_body
        """The most bytes in one request, as given to `create_app`."""
        self.max_connections = settings.max_connections
        """The most connections that are open at once, as given to `create_app`."""
        self._idle = Signal()
        self._service = service
        self._access = access
        self._connections = 0
        self._router = Router(
            [
                Route("/health", self._health),
                Route("/rpc", self._post, methods=["POST"]),
                WebSocketRoute("/rpc", self._websocket),
                Route("/tickets", self._ticket, methods=["POST"]),
                Route("/sessions/{session:path}/events", self._events),
            ],
            redirect_slashes=False,
        )
        page = settings.page
        if page:
            html = partial(FileResponse, page, headers=_PAGE_HEADERS, media_type="text/html")
            self._router.add_route("/", lambda request: html())
        self._with_cors: ASGIApp = CORSMiddleware(
            self._route,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_credentials=True,
        )

    async def drain(self, seconds: float = 25) -> bool:
        """Refuse new turns, wait for those accepted, and then end the streams and WebSockets.

        From then on `/health` gives 503. Uvicorn waits for open streams before it ends the
        lifespan, so set its `timeout_graceful_shutdown`, or call this before you stop it.

        Args:
            seconds: How long the running and queued turns have to end.

        Returns:
            Whether the turns ended in time. Closing the bridge ends those that did not.
        """
        try:
            in_time = await self._service.drain(seconds)
            with anyio.move_on_after(_LAST_ENTRIES_SECONDS):
                await self.until_idle()
            return in_time
        finally:
            self._drained.set()

    async def until_idle(self) -> None:
        """Wait until every request is answered, and every stream and WebSocket has ended."""
        while self._connections:
            await self._idle.wait()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._router(scope, receive, send)
        elif scope.get("method", "GET") == "GET":
            await self._check_site(scope, receive, send)
        else:
            await _calls.lingering(self._check_site, scope, receive, send)

    @cached_property
    def _drained(self) -> anyio.Event:
        return anyio.Event()  # not before there is a loop

    async def _check_site(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check_site(HTTPConnection(scope))
        except Refusal as refusal:
            await _refuse(refusal, scope, receive, send)
        else:
            await self._with_cors(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connections += 1
        try:
            if self._connections > self.max_connections:
                message = f"{self.max_connections:,} connections are open. Try again later."
                raise Refusal(503, "limit_exceeded", message)
            await self._router(scope, receive, send)
        except Refusal as refusal:
            await _refuse(refusal, scope, receive, send)
        except BridgeError as error:
            await _refuse(Refusal.of(error), scope, receive, send)
        finally:
            self._connections -= 1
            self._idle.wake()

    def _check_open(self) -> None:
        try:
            sessions_of(self._service.bridge)
        except BridgeError as error:
            raise Refusal(503, error.kind, _NOT_RUNNING) from None

    async def _health(self, request: Request) -> Response:
        self._check_open()
        if self._service.draining:
            raise server_stopping()
        return JSONResponse({"status": "ok"})

    async def _post(self, request: Request) -> Response:
        await self._access.check_credentials(request)
        self._check_open()
        return await _calls.over_post(self._service, request, self.max_body, self._drained)

    async def _websocket(self, socket: WebSocket) -> None:
        await self._access.check_ticket(socket, None)
        self._check_open()
        await _calls.over_websocket(self._service, socket, self.max_body, self._drained)

    async def _events(self, request: Request) -> Response:
        await self._access.check_ticket(request, request.path_params["session"])
        self._check_open()
        return await _events.follow(self._service, request, self._drained)

    async def _ticket(self, request: Request) -> Response:
        await self._access.check_credentials(request)
        try:
            fields = wire.decode((await _calls.read_body(request, 16 * 1024)).strip() or b"{}")
        except wire.BadLine:
            fields = None
        if not isinstance(fields, dict):
            raise BridgeError("invalid_argument", 'Send {"session_id": …} as JSON, or no body.')
        ticket = self._access.new_ticket(_TicketFor(**fields).session_id)
        body = {"ticket": ticket, "expires_in": TICKET_SECONDS}
        return JSONResponse(body, headers={"cache-control": "no-store"})


async def _refuse(refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http":
        await refusal.response(scope, receive, send)
    elif "websocket.http.response" in scope.get("extensions", {}):
        await WebSocket(scope, receive, send).send_denial_response(refusal.response)
    else:
        await WebSocket(scope, receive, send).close()  # which the server sends as 403
