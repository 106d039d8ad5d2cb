"""From a provider to the exact command and environment of its process."""

import os
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from acp_bridge._acp.agent import Agent
from acp_bridge._errors import BridgeError, quote
from acp_bridge._providers.environment import environment
from acp_bridge._providers.install import cache_directory, install, installed
from acp_bridge._providers.node import is_node_script, oldest_node, require_node
from acp_bridge._providers.provider import McpServer, Provider, quirks_of
from acp_bridge._providers.quirks import Setup
from acp_bridge._secrets import Secrets, secret_arguments, secrets_in
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._types import Launch
from acp_bridge._values import dig


@dataclass(frozen=True)
class Plan:
    """A launch that `around_process` has yet to see."""

    provider: Provider
    launch: Launch
    setup: Setup

    @asynccontextmanager
    async def final(self) -> AsyncIterator[Launch]:
        """The launch to use, for as long as its process lives."""
        if not (around_process := self.provider.around_process):
            yield self._checked(self.launch)
            return
        manager = around_process(replace(self.launch, env=dict(self.launch.env)))
        if not isinstance(manager, AbstractAsyncContextManager):
            message = (
                "around_process must be an async context manager, unless under acp_bridge.sync."
            )
            raise BridgeError("invalid_argument", message)
        async with manager as launch:
            launch = _runnable(launch)
            if self._needs_reshaping(launch):
                setup = replace(self.setup, node=None)  # the command may be a wrapper's by now
                launch = await run_sync(_shape, self.provider, launch, setup)
            yield self._checked(launch)

    def _needs_reshaping(self, launch: Launch) -> bool:
        """Whether `around_process` has supplied something that the quirks build on."""
        quirks, before = quirks_of(self.provider), self.launch.env
        supplied = {name for name, value in launch.env.items() if value != before.get(name)}
        new_keys = {name for name in quirks.key_variables if not before.get(name)}
        return not supplied.isdisjoint({*new_keys, quirks.base_url_variable, quirks.home_variable})

    def _has_key(self, launch: Launch) -> bool:
        return any(launch.env.get(name) for name in quirks_of(self.provider).key_variables)

    def _checked(self, launch: Launch) -> Launch:
        quirks = quirks_of(self.provider)
        needs_key = quirks.auth_methods.get(self.provider.auth_method or "") == "key"
        if needs_key and not self._has_key(launch):
            keys = " or ".join(quirks.key_variables)
            message = f"{self.provider.name} is set to use a key and has none. Set {keys}."
            raise BridgeError("auth_required", message)
        return launch


def _runnable(launch: object) -> Launch:
    """What `around_process` yielded, held to the rules of a provider's own fields."""
    if not isinstance(launch, Launch):
        raise BridgeError("invalid_argument", "around_process must yield a Launch.")
    try:
        valid = Provider(name="around_process", command=launch.command, env=launch.env)
    except BridgeError as error:
        message = (
            f"around_process yielded a bad Launch. {error.message.replace('Provider', 'Launch')}"
        )
        raise BridgeError("invalid_argument", message) from None
    env = {name: value for name, value in valid.env.items() if value is not None}
    return replace(launch, command=valid.command or (), env=env)


async def plan_launch(
    provider: Provider,
    cwd: str,
    unlisted_model: str | None,
    *,
    may_install: bool,
    watchdog: Watchdog,
    report: Callable[[str], None],
) -> Plan:
    """Finds the executable, installing it if need be."""
    package = quirks_of(provider).package
    env, cache_dir = environment(provider), cache_directory()
    executable = await run_sync(find_executable, provider, env, cache_dir)
    if not executable and package and provider.command is None:
        if not may_install:
            raise BridgeError(
                "provider_not_installed",
                f"{package.executable} is not on PATH, and installing is turned off. "
                f"Install it: npm install -g {package.name}@{package.version}",
            )
        executable = await install(package, cache_dir, watchdog, report)

    def plan() -> Plan:
        if not os.path.isdir(cwd):
            message = f"The session's directory {cwd} is gone. Restore it, or open with cwd=."
            raise BridgeError("invalid_argument", message)
        program, *arguments = provider.command or quirks_of(provider).command
        if not executable and not provider.around_process:  # which may run it elsewhere
            raise not_found(provider, program)
        node = None
        if executable and is_node_script(executable):
            oldest = oldest_node(executable) if package else 0
            node = require_node(provider.name, oldest, env.get("PATH"))
        setup = Setup(
            unlisted_model=unlisted_model,
            base_url=provider.base_url,
            auth_method=provider.auth_method,
            has_mcp_servers=bool(provider.mcp_servers),
            cache_dir=Path(env.get("ACP_BRIDGE_CACHE_DIR") or cache_dir),
            node=node,
        )
        if node and package:
            env.setdefault("NODE_COMPILE_CACHE", str(setup.cache_dir / "node-compile-cache"))
        launch = Launch([executable or program, *arguments], env, cwd)
        return Plan(provider, _shape(provider, launch, setup), setup)

    return await run_sync(plan)


def find_executable(provider: Provider, env: dict[str, str], cache_dir: Path) -> str | None:
    """An installed binary first, then our cache. `which` also resolves Windows' .cmd shims."""
    quirks = quirks_of(provider)
    program = os.path.expanduser((provider.command or quirks.command)[0])
    if found := shutil.which(program, path=env.get("PATH")):
        return os.path.abspath(found)
    if quirks.package and provider.command is None:
        return installed(quirks.package, cache_dir)
    return None


def _shape(provider: Provider, launch: Launch, setup: Setup) -> Launch:
    quirks = quirks_of(provider)
    try:
        if provider.home and (home := launch.env.get(quirks.home_variable or "")):
            Path(home).mkdir(mode=0o700, parents=True, exist_ok=True)
        return quirks.shape(launch, setup)
    except OSError as error:
        message = (
            f"Cannot prepare {provider.name}: {error}. Check its home and the cache directory."
        )
        raise BridgeError("provider_error", message) from error


def not_found(provider: Provider, program: str, cause: str = "not found") -> BridgeError:
    return BridgeError(
        "provider_not_installed",
        f"Cannot run {quote(program)} for {provider.name}: {cause}. "
        "Install it, or give its full path in the provider's command.",
    )


def secrets_of(provider: Provider, *launches: Launch) -> Secrets:
    found = [*secrets_in({"url": provider.base_url})]
    for launch in launches:
        found += [*secrets_in(launch.env), *secret_arguments(launch.command)]
    for server in provider.mcp_servers:
        found += [*secrets_in({**server.env, **server.headers, "url": server.url})]
        found += secret_arguments(["", *server.args])
    return Secrets(found)


def mcp_entry(server: McpServer, agent: Agent) -> dict[str, Any]:
    """A server as ACP describes it."""
    pairs = [
        {"name": k, "value": v} for k, v in (server.headers if server.url else server.env).items()
    ]
    if server.command:
        return {"name": server.name, "command": server.command, "args": server.args, "env": pairs}
    if not dig(agent.capabilities, "mcpCapabilities", server.transport):
        raise BridgeError(
            "unsupported",
            f"{agent.provider} cannot reach the MCP server {quote(server.name)} over "
            f"{server.transport}. Give the server as a command.",
        )
    return {"type": server.transport, "name": server.name, "url": server.url, "headers": pairs}
