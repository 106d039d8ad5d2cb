"""From a line of input to its answer, with no I/O of its own."""

import logging
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._bridge import Bridge
from acp_bridge._errors import BridgeError, quote, suggest
from acp_bridge._server import wire
from acp_bridge._server.discover import ALL_METHODS
from acp_bridge._server.methods import Call
from acp_bridge._server.outbox import Outbox, Write
from acp_bridge._server.questions import Questions
from acp_bridge._server.sessions import Sessions
from acp_bridge._values import dig

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its own making
    from jsonrpcserver.async_dispatcher import dispatch_request
    from jsonrpcserver.dispatcher import create_request, to_response
    from jsonrpcserver.main import default_validator
    from jsonrpcserver.response import to_serializable_one
    from jsonrpcserver.result import Error, Success
    from jsonrpcserver.sentinels import NOCONTEXT

logger = logging.getLogger("acp_bridge")

_UNREAD_BYTES = 256 * 1024 * 1024


@asynccontextmanager
async def open_server(bridge: Bridge, write: Write) -> AsyncIterator["Server"]:
    """Leaving the block is the end of input: all is answered, then the sessions are closed."""
    outbox = Outbox()
    questions = Questions(outbox)
    async with anyio.create_task_group() as writer:
        writer.start_soon(outbox.run, write)
        async with anyio.create_task_group() as listeners:
            sessions = Sessions(bridge, outbox, listeners)
            async with anyio.create_task_group() as requests:
                yield Server(Call(bridge, sessions, questions, outbox), requests)
                questions.on_end_of_input()
            sessions.stop()
        outbox.close()


class Server:
    def __init__(self, call: Call, requests: TaskGroup) -> None:
        self._call = call
        self._outbox = call.outbox
        self._requests = requests

    def receive(self, line: bytes | None) -> None:
        """Take one line; None stands for one that was too long. Never waits and never raises.

        asyncio starts tasks in order, and each takes its place in line before it first waits.
        """
        if line is not None and not line.removeprefix(b"\xef\xbb\xbf").strip():
            return
        try:
            message = wire.decode(line)
        except wire.BadLine as bad:
            self._outbox.send(bad.reply)
            return
        is_batch = isinstance(message, list) and bool(message)
        members = message if is_batch else [message]
        replies: dict[int, Any] = {}

        async def answer(index: int) -> None:
            replies[index] = await self._answer(members[index])
            if len(replies) < len(members):
                return
            if due := [reply for _, reply in sorted(replies.items()) if reply]:
                self._outbox.send(due if is_batch else due[0])

        for index, member in enumerate(members):
            if _is_response(member):  # at once, since the input may end right behind it
                self._call.questions.on_reply(member)
                replies[index] = None
            else:
                self._requests.start_soon(answer, index)

    async def room(self) -> None:
        """Wait before reading on, if the client has left too many replies unread."""
        await self._outbox.room(_UNREAD_BYTES)

    def interrupt(self) -> None:
        """Fail what is under way with `session_closed`, instead of waiting for it."""
        self._outbox.stop_holding_back()
        self._call.sessions.stop()

    async def _answer(self, message: Any) -> Any:
        """The reply, or None to a notification."""
        request_id = dig(message, "id")
        if not _is_request(message):
            return wire.error_reply(
                request_id if type(request_id) in (str, int, float) else None,
                wire.INVALID_REQUEST,
                "invalid_request",
                'A request is an object with "jsonrpc": "2.0" and a "method", and at most an "id" '
                'and an object of "params" besides.',
            )
        request = create_request(message)
        run = _handler(request.method, replace(self._call, request_id=request_id))
        _, result = await dispatch_request({request.method: run}, NOCONTEXT, request)
        return to_serializable_one(to_response(request, result)) if "id" in message else None


def _handler(name: str, call: Call) -> Callable[..., Any]:
    """A method as jsonrpcserver wants it. It raises nothing, or its text would be sent."""

    async def run(*positional: Any, **named: Any) -> Any:
        if name not in ALL_METHODS:
            known = suggest(name, ALL_METHODS, "The methods are")
            message = f"There is no method {quote(name)}. {known}"
            return Error(wire.METHOD_NOT_FOUND, message, wire.ErrorData(kind="method_not_found"))
        method = ALL_METHODS[name]
        try:
            if positional:
                raise BridgeError("invalid_argument", "Give params as an object, by name.")
            return Success(await method.run(call, method.params(**named)))
        except BridgeError as error:
            return Error(*wire.error_of(error))
        except Exception:
            logger.exception("%s failed unexpectedly.", name)
            message = f"{name} failed unexpectedly. The server's stderr has the details."
            return Error(wire.INTERNAL_ERROR, message, wire.ErrorData(kind="internal_error"))

    return run


def _is_response(message: Any) -> bool:
    is_object = isinstance(message, dict)
    return is_object and "method" not in message and ("result" in message or "error" in message)


def _is_request(message: Any) -> bool:
    try:
        default_validator(message)
    except Exception:  # jsonschema's error, which is jsonrpcserver's dependency and not ours
        return False
    return isinstance(message, dict)  # the validator takes batches too
