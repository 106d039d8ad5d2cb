"""From a line of the client's to its answer, with no I/O of its own."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._api.bridge import Bridge
from acp_bridge._as_agent.agent import METHODS, Agent, Terms
from acp_bridge._as_agent.catalogue import Catalogue
from acp_bridge._as_agent.client import Client
from acp_bridge._model.errors import BridgeError, ErrorKind, Remedy, quote, suggest
from acp_bridge._model.values import dig
from acp_bridge._rpc import wire
from acp_bridge._rpc.outbox import Outbox, Write
from acp_bridge._transport.framing import Line

logger = logging.getLogger("acp_bridge")

_MOST_WAITING = 1024
_UNREAD_BYTES = 256 * 1024 * 1024
_LAST_REPLY_SECONDS = 3
_CANCELLED = -32800
_MAKE_ROOM = ("session/cancel", "session/close")
# In ACP, -32000 means that a login is needed, so the bridge's usual code cannot be used.
_CODES: dict[ErrorKind, int] = {
    "auth_required": -32000,
    "session_not_found": -32002,
    "invalid_argument": wire.INVALID_PARAMS,
    "unknown_model": wire.INVALID_PARAMS,
    "unknown_option": wire.INVALID_PARAMS,
    "forbidden": wire.INVALID_PARAMS,
}
# The library's advice is worded for Python. These are the same steps for someone in an editor.
_HINTS: dict[Remedy | None, str] = {
    "rebind": "In an editor, add --rebind to the command `acp-bridge agent`.",
    "force_rewind": "In an editor, add --force to /rewind.",
    "clear_choice": "In an editor, choose another value. Choosing the model again clears the "
    "options that it lacks.",
}


@asynccontextmanager
async def open_server(
    bridge: Bridge, catalogue: Catalogue, terms: Terms, write: Write
) -> AsyncIterator["Server"]:
    """Leaving the block is the end of input: turns are cancelled, and every provider ends."""
    client = Client(Outbox())
    async with anyio.create_task_group() as writer:
        writer.start_soon(client.outbox.run, write)
        async with anyio.create_task_group() as background:
            await catalogue.open(background)
            agent = Agent(bridge, catalogue, terms, client, background)
            background.start_soon(agent.show_new_lists)
            async with anyio.create_task_group() as requests:
                server = Server(agent, client, requests)
                yield server
                server.interrupt()
                # A script may close the input right behind its last request.
                requests.cancel_scope.deadline = anyio.current_time() + _LAST_REPLY_SECONDS
                await anyio.lowlevel.checkpoint()  # The last requests begin.
                await agent.cancel_all()
            await agent.close_all()
            background.cancel_scope.cancel()
        client.outbox.close()


class Server:
    """Owns the client's unanswered requests."""

    def __init__(self, agent: Agent, client: Client, requests: TaskGroup) -> None:
        self._agent = agent
        self._client = client
        self._outbox = client.outbox
        self._requests = requests
        self._waiting = 0

    def receive(self, line: Line) -> None:
        """Take one line. Never waits and never raises. asyncio starts the tasks in order."""
        if wire.is_blank(line):
            return
        try:
            message = wire.decode(line)
        except wire.BadLine as bad:
            self._outbox.send(bad.reply)
            return
        method, request_id = dig(message, "method"), dig(message, "id")
        has_valid_id = request_id is None or type(request_id) in (str, int)
        if wire.is_response(message):
            self._client.requests.on_reply(message)
        elif not (isinstance(method, str) and dig(message, "jsonrpc") == "2.0" and has_valid_id):
            text = 'A request is one object, with "jsonrpc": "2.0", a "method" and an "id".'
            error = _error(wire.INVALID_REQUEST, "invalid_request", text)
            self._outbox.send(
                {"jsonrpc": "2.0", "id": request_id if has_valid_id else None, **error}
            )
        elif self._waiting >= _MOST_WAITING * (2 if method in _MAKE_ROOM else 1):
            text = f"{_MOST_WAITING:,} requests are waiting. Wait for some replies."
            self._reply(message, _error(wire.INTERNAL_ERROR, "limit_exceeded", text))
        else:
            self._waiting += 1
            self._requests.start_soon(self._answer, message)

    async def room(self) -> None:
        await self._outbox.room(_UNREAD_BYTES)

    def interrupt(self) -> None:
        self._outbox.stop_holding_back()
        self._client.requests.on_end_of_input()

    async def _answer(self, request: dict[str, Any]) -> None:
        try:
            self._reply(request, await self._outcome(request["method"], request.get("params")))
        except anyio.get_cancelled_exc_class():
            text = "The input was closed before this was done. Keep it open until the reply."
            self._reply(request, _error(_CANCELLED, "session_closed", text))
            raise
        finally:
            self._waiting -= 1

    async def _outcome(self, method: str, given: Any) -> dict[str, Any]:
        if method not in METHODS:
            text = f"There is no method {quote(method)}. {suggest(method, METHODS, 'There are')}"
            return _error(wire.METHOD_NOT_FOUND, "method_not_found", text)
        model, run = METHODS[method]
        try:
            if not isinstance(given, dict | None):
                raise BridgeError("invalid_argument", "Give params as an object.")
            return {"result": await run(self._agent, model(**given or {}))}
        except BridgeError as error:
            text = f"{error} {_HINTS.get(error.remedy, '')}".strip()
            if "trust_folder" in text:
                text += " To trust folders, add --trust-folder to the command `acp-bridge agent`."
            return _error(_CODES.get(error.kind, wire.INTERNAL_ERROR), error.kind, text)
        except Exception:
            logger.exception("%s failed unexpectedly.", method)
            text = f"{method} failed unexpectedly. The agent's stderr has the details."
            return _error(wire.INTERNAL_ERROR, "internal_error", text)

    def _reply(self, request: dict[str, Any], outcome: dict[str, Any]) -> None:
        if "id" in request:
            self._outbox.send({"jsonrpc": "2.0", "id": request["id"], **outcome})
        elif "error" in outcome:
            logger.info("A notification had no effect: %s", outcome["error"]["message"])


def _error(code: int, kind: str, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": message, "data": {"kind": kind}}}
