"""A `Bridge` over HTTP, as an ASGI app. It needs the `http` extra, and asyncio."""

from acp_bridge._util.http import require_http

require_http("Serving over HTTP", ["anycorn", "starlette"])

from acp_bridge.asgi._app import App, create_app  # noqa: E402

__all__ = ["App", "create_app"]
