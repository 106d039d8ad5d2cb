"""From a line of input to its answer, with no I/O of its own."""

import logging
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._api.bridge import Bridge
from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.values import dig
from acp_bridge._rpc import wire
from acp_bridge._rpc.connection import Connection, SoleConnection
from acp_bridge._rpc.discover import ALL_METHODS, DISCOVER, discover
from acp_bridge._rpc.outbox import Outbox, Write
from acp_bridge._service.call import Effect
from acp_bridge._service.methods import METHODS
from acp_bridge._transport.framing import Line
from acp_bridge._util.json import encode

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its own making
    from jsonrpcserver.async_dispatcher import dispatch_request
    from jsonrpcserver.dispatcher import create_request, to_response
    from jsonrpcserver.main import default_validator
    from jsonrpcserver.response import to_serializable_one
    from jsonrpcserver.result import Error, Success
    from jsonrpcserver.sentinels import NOCONTEXT

logger = logging.getLogger("acp_bridge")

_UNREAD_BYTES = 256 * 1024 * 1024
_SMALL_REPLY_BYTES = 16 * 1024
_MAKE_ROOM = [name for name, method in METHODS.items() if method.effect is Effect.UNBLOCKS]


@asynccontextmanager
async def open_server(bridge: Bridge, write: Write) -> AsyncIterator["Server"]:
    """Leaving the block is the end of input: all is answered, then the sessions are closed."""
    outbox = Outbox()
    async with anyio.create_task_group() as writer:
        writer.start_soon(outbox.run, write)
        async with anyio.create_task_group() as listeners:
            connection = SoleConnection(bridge, outbox, listeners)
            async with anyio.create_task_group() as requests:
                yield Server(connection, requests)
                await connection.on_end_of_input()
            await connection.wait_for_submitted_turns()
            connection.stop()
        outbox.close()


class Server:
    """Owns one client's unanswered requests."""

    def __init__(self, connection: Connection, requests: TaskGroup) -> None:
        self._connection = connection
        self._outbox = connection.outbox
        self._requests = requests
        self._waiting = connection.waiting
        self._batched_bytes = 0

    def receive(self, line: Line) -> None:
        """Take one line; None stands for one that was too long. Never waits and never raises.

        asyncio starts tasks in order, and each reaches the scheduler before it first waits.
        """
        if wire.is_blank(line):
            return
        try:
            message = wire.decode(line)
        except wire.BadLine as bad:
            self._outbox.send(bad.reply)
            return
        is_batch = isinstance(message, list) and bool(message)
        members = message if is_batch else [message]
        most = self._waiting.limit
        if most and len(members) > most:
            text = f"A batch has more than {most:,} requests. Split it."
            self._outbox.send(wire.error_reply(None, wire.INVALID_REQUEST, "limit_exceeded", text))
            return
        size = len(line or b"") // len(members)
        replies: dict[int, bytes] = {}

        def reply(index: int, encoded: bytes) -> None:
            replies[index] = encoded
            self._batched_bytes += len(encoded)
            if len(replies) == len(members):
                due = [each for _, each in sorted(replies.items()) if each]
                self._batched_bytes -= sum(map(len, due))
                if due:
                    self._outbox.put((b"[%b]\n" if is_batch else b"%b\n") % b",".join(due))

        async def answer(index: int) -> None:
            try:
                outcome = await self._answer(members[index])
            finally:
                self._waiting.remove(size)
            reply(index, self._encode(outcome, members[index]) if outcome else b"")

        for index, member in enumerate(members):
            full = self._waiting.refusal(makes_room=dig(member, "method") in _MAKE_ROOM)
            if wire.is_response(member):  # at once, since the input may end right behind it
                self._connection.questions.requests.on_reply(member)
                reply(index, b"")
            elif full:
                reply(index, _over_limit(member, full))
            else:
                self._waiting.add(size)
                self._requests.start_soon(answer, index)

    async def room(self) -> None:
        """Wait before reading on, if the client has left too many replies unread."""
        await self._outbox.room(_UNREAD_BYTES)

    def interrupt(self) -> None:
        """Wait for the client no longer, and end what serves it alone."""
        self._outbox.stop_holding_back()
        self._connection.stop()

    def _encode(self, reply: Any, request: Any) -> bytes:
        """A prompt's result cannot be asked for again, and turns are held back long before."""
        encoded, unread = encode(reply), self._outbox.size + self._batched_bytes
        is_large = len(encoded) > _SMALL_REPLY_BYTES and dig(request, "method") != "prompt"
        if is_large and unread > _UNREAD_BYTES:
            text = f"{_UNREAD_BYTES:,} bytes of replies are unread. Read them, and ask again."
            return _over_limit(request, text)
        return encoded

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
        run = _handler(request.method, self._connection, request_id)
        _, result = await dispatch_request({request.method: run}, NOCONTEXT, request)
        return to_serializable_one(to_response(request, result)) if "id" in message else None


def _handler(name: str, connection: Connection, request_id: Any) -> Callable[..., Any]:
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
            given = method.params(**named)
            if name == DISCOVER:  # It is about the server, and is no call to the bridge.
                return Success(await discover())
            return Success(await connection.call(name, method.run, given, request_id))
        except BridgeError as error:
            return Error(*wire.error_of(error))
        except Exception:
            logger.exception("%s failed unexpectedly.", name)
            message = f"{name} failed unexpectedly. The server's stderr has the details."
            return Error(wire.INTERNAL_ERROR, message, wire.ErrorData(kind="internal_error"))

    return run


def _over_limit(request: Any, message: str) -> bytes:
    """Nothing, to a notification."""
    request_id = dig(request, "id")
    if request_id is None:
        logger.warning("Dropped a notification. %s", message)
        return b""
    error = BridgeError("limit_exceeded", message, retryable=True)
    fields = dict(zip(("code", "message", "data"), wire.error_of(error), strict=True))
    return encode({"jsonrpc": "2.0", "id": request_id, "error": fields})


def _is_request(message: Any) -> bool:
    try:
        default_validator(message)
    except Exception:  # jsonschema's error, which is jsonrpcserver's dependency and not ours
        return False
    return isinstance(message, dict)  # the validator takes batches too
