"""Starting a gateway, and leading a launch to it."""

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import anyio
from anyio.to_thread import run_sync

from acp_bridge._gateway.monitor import Monitor
from acp_bridge._gateway.proxy import Proxy
from acp_bridge._gateway.server import HOST, listening
from acp_bridge._gateway.upstream import Upstream
from acp_bridge._model.errors import BridgeError
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.environment import loopback_exemption
from acp_bridge._providers.launch import Plan
from acp_bridge._providers.routing import Route
from acp_bridge._providers.tool_shell import is_passed_on

_SHORTEST_COPY = 16  # a shorter key may be part of another value by chance


@asynccontextmanager
async def gateway(
    plan: Plan, route: Route, monitor: Monitor, max_bytes: int
) -> AsyncIterator[Plan]:
    """Serve for the life of the block. Yields the plan with our address, and tokens for keys."""
    provider, launch = plan.provider, plan.launch
    routing, is_auto = profile_of(provider).routing, provider.gateway == "auto"
    route, base_path = _without_path(route) if is_auto else (route, "")
    upstream = await run_sync(Upstream, route, launch.cwd, is_auto)
    keys = _keys_to_hide(plan, route)
    enforcing = provider.gateway == "enforce"
    tokens = {key: routing.token_prefix(key, enforcing) + _random() for key in keys.values()}
    has_own_credentials = route.has_login or not tokens
    # Tools, hooks and MCP servers inherit our address, and may call it with a key of their own.
    serves_guests = is_auto and not has_own_credentials and not upstream.holds_secret
    prefix = f"/{_random()}" if has_own_credentials or serves_guests else ""
    proxy = Proxy(
        upstream,
        routing,
        monitor,
        keys={token: key.strip() for key, token in tokens.items()},
        prefix=prefix,
        serves_guests=serves_guests,
        max_bytes=max_bytes,
    )
    env = _without_copies(launch.env, tokens) | {name: tokens[key] for name, key in keys.items()}
    if is_auto:
        env |= {name: value for name, value in launch.env.items() if is_passed_on(name, plan.setup)}
    plan = replace(plan, setup=replace(plan.setup, behind_gateway=True))
    try:
        async with listening(proxy.handle) as port:
            url = f"http://{HOST}:{port}{prefix}{base_path}"
            led = replace(launch, env=env | loopback_exemption(route.env))
            led = await run_sync(routing.redirect, led, plan.setup, url)
            yield await run_sync(plan.redirected, led, url)
    finally:
        with anyio.CancelScope(shield=True):
            await upstream.aclose()


def _without_path(route: Route) -> tuple[Route, str]:
    """An agent may look at its address's path, to add or drop a `/v1`. So ours ends the same."""
    try:
        parts = urlsplit(route.url)
    except ValueError:  # `Upstream` says what is wrong with it.
        return route, ""
    return replace(route, url=parts._replace(path="").geturl()), parts.path


def _keys_to_hide(plan: Plan, route: Route) -> dict[str, str]:
    env = plan.launch.env
    keys = {name: env[name] for name in route.key_variables if env.get(name)}
    for name, key in keys.items():
        if not (key.strip().isascii() and key.strip().isprintable()):
            message = f"{name} holds a character that no HTTP header can carry. Correct it."
            raise BridgeError("invalid_argument", message)
    if plan.provider.gateway != "auto":
        return keys
    # The caller means tools to have a key that `inherit_env` names, and a token would not do.
    return {} if any(is_passed_on(name, plan.setup) for name in keys) else keys


def _random() -> str:
    return f"gateway-{secrets.token_hex(24)}"


def _without_copies(env: Mapping[str, str], tokens: Mapping[str, str]) -> dict[str, str]:
    """A key may stand in further variables, such as one with custom headers."""
    cleaned = dict(env)
    for key, token in tokens.items():
        if len(key) >= _SHORTEST_COPY:
            cleaned = {name: value.replace(key.strip(), token) for name, value in cleaned.items()}
    return cleaned
