"""The server behind `acp-bridge serve --http`: its socket, its token and its signals."""

import os
import resource
import secrets
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

import anyio
import click

from acp_bridge._api.bridge import Bridge
from acp_bridge._cli import output
from acp_bridge._util.http import serving
from acp_bridge.asgi import App, create_app

_LAST_REPLY_SECONDS = 1
_PING_SECONDS = 20
_SPARE_SOCKETS = 256  # beyond the app's limit, on which it can say why it refuses
_OPEN_FILES = 65_536


async def serve_http(
    bridge: Bridge,
    address: tuple[str, int],
    drain_seconds: float,
    **options: Any,
) -> None:
    """Until SIGTERM or SIGINT, and the drain that follows. `options` are `create_app`'s."""
    host, port = address
    shown = f"[{host}]" if ":" in host else host
    given = os.environ.pop("ACP_BRIDGE_TOKEN", "").strip()  # so that no agent inherits it
    token = given or secrets.token_urlsafe(32)
    options["allowed_hosts"] = [shown, *options["allowed_hosts"]]
    app = create_app(bridge, token=token, **options)
    _raise_file_limit()
    server = serving(
        app,
        host,
        port,
        max_connections=app.max_connections + _SPARE_SOCKETS,
        websocket_max_message_size=app.max_body,
        websocket_ping_interval=_PING_SECONDS,
    )
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with AsyncExitStack() as stack:
            try:
                port = await stack.enter_async_context(server)
            except OSError as error:
                problem = f"Cannot listen on {shown}:{port}: {error.strerror or error}."
                raise click.BadParameter(problem, param_hint="--http") from None
            async with bridge:
                if not given:
                    output.note(f"Token: {token}")
                output.note(f"Listening on http://{shown}:{port}")
                await anext(signals)
                await _drain(app, drain_seconds, signals)
            with anyio.move_on_after(_LAST_REPLY_SECONDS):
                await app.until_idle()


async def _drain(app: App, seconds: float, signals: AsyncIterator[int]) -> None:
    async def cut_short() -> None:
        await anext(signals)
        tasks.cancel_scope.cancel()

    output.note(f"Stopping. Turns have {seconds:g} s to end; a second signal ends them now.")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cut_short)
        await app.drain(seconds)
        tasks.cancel_scope.cancel()


def _raise_file_limit() -> None:
    """The usual soft limit of 1,024 is less than the connections that are allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
