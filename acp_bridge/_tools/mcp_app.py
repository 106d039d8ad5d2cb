"""MCP over HTTP, for clients that have the token."""

import hmac
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic import TypeAdapter

from acp_bridge._model.content import Block
from acp_bridge._tools.function import Tool
from acp_bridge._util.http import App

Answer = Callable[[str, Mapping[str, Any]], Awaitable[tuple[list[Block], bool]]]
"""Given a tool's name and arguments, its output and whether that is an error."""

_CONTENT = TypeAdapter(list[types.ContentBlock])
_PROGRESS_SECONDS = 5


@asynccontextmanager
async def mcp_app(
    name: str, tools: Sequence[Tool], meta: dict[str, Any], authorization: str, answer: Answer
) -> AsyncIterator[App]:
    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        listed = [
            types.Tool(name=t.name, description=t.description, input_schema=t.schema, _meta=meta)
            for t in tools
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_report_progress, context)
            blocks, failed = await answer(params.name, params.arguments or {})
            tasks.cancel_scope.cancel()
        return types.CallToolResult(content=_CONTENT.validate_python(blocks), is_error=failed)

    server = Server(name, on_list_tools=list_tools, on_call_tool=call_tool)
    manager = StreamableHTTPSessionManager(server, stateless=True)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope["headers"]).get(b"authorization", b"")
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif hmac.compare_digest(given, authorization.encode()):
            await manager.handle_request(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body"})

    async with manager.run():
        yield app


async def _report_progress(context: ServerRequestContext[Any]) -> None:
    """Agents give up on a call that is silent for long: opencode 1.19.5 does after a minute."""
    for count in itertools.count(1):
        await anyio.sleep(_PROGRESS_SECONDS)
        await context.session.report_progress(count)
