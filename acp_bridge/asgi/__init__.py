"""A `Bridge` over HTTP, as an ASGI app. It needs the `http` extra, and asyncio.

`_app.py` has the routes and owns the count of connections. `_access.py` says who may connect,
`_calls.py` carries JSON-RPC over POST and WebSocket, and `_events.py` sends a session's log. What a
client may ask for is decided in `_rpc/guard.py`.
"""

from acp_bridge._util.http import require_http

require_http("Serving over HTTP", ["anycorn", "starlette"])

from acp_bridge.asgi._app import App, create_app  # noqa: E402

__all__ = ["App", "create_app"]
