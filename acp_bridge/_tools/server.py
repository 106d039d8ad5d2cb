"""The private MCP server through which one agent process reaches a session's tools."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync
from pydantic_core import to_json

from acp_bridge._model.content import Block, Image, to_blocks
from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.provider import McpServer, Provider
from acp_bridge._model.types import Permissions
from acp_bridge._model.values import valid_text
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.environment import environment, has_proxy, loopback_exemption
from acp_bridge._providers.setup import TOOL_SERVER
from acp_bridge._runner.process import AgentProcess
from acp_bridge._tools.function import BadArguments, Tool
from acp_bridge._util.descriptors import limit_reached
from acp_bridge._util.http import serving
from acp_bridge._util.jobs import Job
from acp_bridge._util.secrets import Secrets, secrets_in
from acp_bridge.events import ToolCall

logger = logging.getLogger("acp_bridge")

_REFUSED = "Permission to use this tool is refused."


class ToolServer:
    """Owns the port and the token. It serves from before its process starts until that has gone.

    Args:
        current: The session's tools and policy as they now are.
    """

    def __init__(self, current: Callable[[], tuple[Sequence[Tool], Permissions]]) -> None:
        self.tools = current()[0]
        """As they were listed to the agent."""
        self._current = current
        self._authorization = f"Bearer {secrets.token_urlsafe(32)}"
        self._port = 0
        self._process: AgentProcess | None = None

    async def start(self, provider: Provider, tasks: TaskGroup, held: AsyncExitStack) -> Provider:
        """Serve until `held` is closed. Returns the provider with this as one more MCP server."""
        if any(server.name == TOOL_SERVER for server in provider.mcp_servers):
            message = f"tools= needs the MCP server name {quote(TOOL_SERVER)}. Rename yours."
            raise BridgeError("invalid_argument", message)
        await run_sync(_import_server)
        started = anyio.Event()
        job = Job(partial(self._serve, profile_of(provider).host_tool_meta, started)).start(tasks)
        held.push_async_callback(job.stop)
        await started.wait()
        if not self._port:
            await job.finish()
        url, headers = f"http://127.0.0.1:{self._port}/mcp", {"Authorization": self._authorization}
        servers = (*provider.mcp_servers, McpServer(name=TOOL_SERVER, url=url, headers=headers))
        given = environment(provider)
        # Only where it is needed, as the variable alone breaks one old CLI's MCP client.
        env = {**provider.env, **(loopback_exemption(given) if has_proxy(given) else {})}
        env = {**profile_of(provider).host_tool_env, **env}
        return provider.model_copy(update={"mcp_servers": servers, "env": env})

    def serve_for(self, process: AgentProcess) -> None:
        self._process = process
        router = process.router
        router.know_host_tools(partial(router.observer.calls_server, server=TOOL_SERVER))

    async def _serve(self, meta: Mapping[str, Any], started: anyio.Event) -> None:
        from acp_bridge._tools.mcp_app import mcp_app

        try:
            async with (
                mcp_app(
                    TOOL_SERVER, self.tools, dict(meta), self._authorization, self._answer
                ) as app,
                serving(app) as self._port,
            ):
                started.set()
                await anyio.sleep_forever()
        except ExceptionGroup as group:
            if not isinstance(error := group.exceptions[0], OSError):
                raise
            message = f"Cannot serve the session's tools on loopback: {error}."
            raise limit_reached(error) or BridgeError("provider_error", message) from None
        finally:
            started.set()

    async def _answer(self, name: str, arguments: Mapping[str, Any]) -> tuple[list[Block], bool]:
        (tools, policy), process = self._current(), self._process
        if not (tool := next((tool for tool in tools if tool.name == name), None)):
            return _error(
                f"There is no tool {quote(name)}. {suggest(name, (t.name for t in tools))}"
            )
        if policy == "deny" or not (process and process.alive):  # an agent may call without asking
            return _error(_REFUSED)

        async def run() -> tuple[list[Block], bool]:
            if callable(policy) and not await self._is_granted(process, name, arguments):
                return _error(_REFUSED)
            return await _output(tool, arguments)

        job = process.router.call_back(run)
        await job.wait()
        try:
            return job.outcome(lambda: _error("The call was cancelled."))
        except BadArguments as error:
            return _error(f"The arguments are wrong. {error}")
        except Exception as error:
            said = f"{type(error).__name__}: {error}"
            hosts = Secrets([*secrets_in(os.environ), *secrets_in({"message": said})])
            said = hosts.mask(process.client.secrets.mask(said))
            logger.warning("The tool %s raised %s", name, said)
            return _error(said)

    async def _is_granted(
        self, process: AgentProcess, name: str, arguments: Mapping[str, Any]
    ) -> bool:
        """The caller is asked, unless the agent has asked about this call already."""
        grants, names = process.router.owner.grants, [tool.name for tool in self.tools]
        if grants.use_for_tool(name, arguments, names):
            return True
        call = ToolCall.model_validate(
            {"toolCallId": secrets.token_hex(8), "title": name, "name": name, "rawInput": arguments}
        )
        granted = await process.router.ask_for_host_tool(call)
        grants.use_for_tool(name, arguments, names)  # The answer must not serve a second call.
        return granted


async def _output(tool: Tool, arguments: Mapping[str, Any]) -> tuple[list[Block], bool]:
    value = await tool.call(arguments)
    if isinstance(value, Image):
        return to_blocks(value), False
    return _text(value if isinstance(value, str) else to_json(value).decode()), False


def _error(text: str) -> tuple[list[Block], bool]:
    return _text(text), True


def _text(text: str) -> list[Block]:
    return [{"type": "text", "text": valid_text(text)}]


def _import_server() -> None:
    """It takes most of a second, for which the loop must not stop."""
    import_module("acp_bridge._tools.mcp_app")
    import_module("anycorn.tcp_server")
