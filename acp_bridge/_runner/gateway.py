"""Whether a process gets a gateway, and starting one for it."""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.confinement import is_fake
from acp_bridge._providers.launch import Plan
from acp_bridge._providers.routing import Route
from acp_bridge.events import Event, Notice

if TYPE_CHECKING:
    from acp_bridge._gateway.monitor import Monitor

logger = logging.getLogger("acp_bridge")


def has_gateway(provider: Provider) -> bool | None:
    """None if only a start can tell."""
    if provider.gateway != "auto":
        return provider.gateway != "off"
    profile = profile_of(provider)
    if not profile.base_url_variable or is_fake(provider.command or profile.command):
        return False
    return None


@asynccontextmanager
async def through_gateway(
    plan: Plan, report: Callable[[Event], None], max_bytes: int
) -> AsyncIterator[tuple[Plan, "Monitor | None"]]:
    """The plan to start, and its gateway's monitor. `report` takes events between turns."""
    route = await run_sync(route_for, plan)
    if not route:
        yield plan, None
        return
    await run_sync(import_module, "acp_bridge._gateway.gateway")  # It takes 0.2 s.
    from acp_bridge._gateway.gateway import gateway
    from acp_bridge._gateway.monitor import Monitor

    monitor = Monitor(plan.provider, report, route.url)
    async with AsyncExitStack() as stack:
        try:
            led = await stack.enter_async_context(gateway(plan, route, monitor, max_bytes))
        except BridgeError as error:
            if plan.provider.gateway != "auto" or error.kind != "invalid_argument":
                raise
            # The agent may well put up with what we cannot, such as a missing certificate file.
            text = f"{plan.provider.name} runs without the gateway. {error.message}"
            report(Notice(severity="warning", text=text))
            led = None
        yield (led, monitor) if led else (plan, None)


def route_for(plan: Plan) -> Route | None:
    """Where the gateway is to forward to, or None if there is to be none. Call it in a thread."""
    provider = plan.provider
    if has_gateway(provider) is False:
        return None
    routing = profile_of(provider).routing
    if provider.gateway != "auto":
        return routing.route(plan.launch, plan.setup)
    try:
        route = routing.route(plan.launch, plan.setup)
    except BridgeError as error:
        logger.info("%s runs without the gateway. %s", provider.name, error)
        return None
    objection = route.objection or _objection(plan, route)
    if objection:
        logger.info("%s runs without the gateway: %s.", provider.name, objection)
        return None
    return route


def _objection(plan: Plan, route: Route) -> str:
    env, setup = plan.launch.env, plan.setup
    if plan.is_wrapped:
        return "the program in front of it may not share the host's loopback"
    adapts_to = profile_of(plan.provider).routing.adapts_to
    if adapts_to and re.search(adapts_to, route.url, re.IGNORECASE):
        return "it words its requests for that address, and would not for the gateway's"
    if env.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0":
        return "it is told to accept any certificate"
    variables = {name.lower() for name, value in route.env.items() if value}
    scheme = route.url.partition(":")[0].lower()
    if "all_proxy" in variables and f"{scheme}_proxy" not in variables:
        return "only ALL_PROXY names a proxy, and not every agent heeds that"
    has_key = any(env.get(name) for name in route.key_variables) and not route.has_login
    # A login is withheld from an address that the caller named, unless they asked for it.
    asked_for_login = profile_of(plan.provider).auth_methods.get(setup.auth_method or "") == "login"
    has_address = setup.traits.base_url_variable in setup.given and not asked_for_login
    return "" if has_key or has_address else "the bridge passes it no key"
