"""Calls to the host that has a session's lease. Hosts talk only through the store.

A call is a stream of three chunks: the request, the holder's claim, and the reply. Each is added at
a stated place, so a request is either claimed once or withdrawn, and never carried out twice.
"""

import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import new_id
from acp_bridge._session.read_only import read_only
from acp_bridge._session.record import Record
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge._store.protocol import Append, Batch, Drop, Lease, Store, write_one
from acp_bridge._util.jobs import Job, in_background
from acp_bridge._util.json import encode
from acp_bridge.entries import Failure

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")
Handler = Callable[[str, Any], Awaitable[Any]]
"""Is given the session's id and the call's parameters."""

UNSERVED = "unserved"
"""The `data` of the error from a holder that has no handler for a method."""
_BELL = "call"  # grows with each request, so that the holder has one stream to watch
_ASKED, _CLAIMED, _REPLIED = 1, 2, 3
_HOLDER_GONE = {"gone": True}  # the reply to a call that was claimed and never answered
_SAFE_TO_REPEAT = ("submit", "suspend")  # a submit names its turn
_CHECK_SECONDS = 0.5
_LAST_REPLY_SECONDS = 3  # a suspend gives up the lease before it replies
_ABANDONED_NS = 3600 * 10**9


class Mailbox:
    """Owns the calls that this host is carrying out for others."""

    def __init__(self, tasks: TaskGroup, store: Store) -> None:
        self._tasks = tasks
        self._store = store
        self._handlers: dict[str, Handler] = {}
        self._running: dict[str, Job[None]] = {}

    def handle(self, method: str, handler: Handler) -> None:
        self._handlers[method] = handler

    async def call(
        self,
        record: Record,
        method: str,
        params: Any,
        here: Callable[[], Awaitable[T]],
        *,
        has_text: bool = False,
        on_claimed: Callable[[], None] = lambda: None,
    ) -> T:
        """Run `here`; if the session is live elsewhere, have its holder run `method` instead.

        What goes to the holder and comes back is JSON. A call that `has_text` of the conversation
        does not go through the store with `keep_transcript=False`.
        """
        while True:
            try:
                return await here()
            except LiveElsewhere as error:
                if error.prompt_sent or (has_text and not record.snapshot.keep_transcript):
                    raise
                busy = error
            request = encode([method, params, read_only.get()])
            reply = await self._send(record, request, busy, on_claimed)
            if "result" in reply:
                return reply["result"]  # type: ignore[no-any-return]
            if "error" in reply:
                raise Failure.model_validate(reply["error"]).error()
            if reply == _HOLDER_GONE and method not in _SAFE_TO_REPEAT:
                raise _holder_gone(record.id)

    async def serve(self, lease: Lease) -> None:
        """Carry out other hosts' calls, until cancelled."""
        session_id, take = lease.session_id, self._turn_back
        while True:
            try:
                calls = await self._store.lengths(session_id, _BELL)
                rung = calls.pop(_BELL, 0)
                for name, stage in sorted(calls.items()):
                    if name not in self._running:  # a call may itself have taken a new lease
                        await take(lease, name, stage)
                take = self._claim
                await self._store.watch(session_id, _BELL, rung)
            except BridgeError as error:
                logger.debug("The calls to session %s could not be read: %s", session_id, error)
                await anyio.sleep(_CHECK_SECONDS)

    async def finish(self) -> None:
        for job in list(self._running.values()):
            await job.done.wait()

    async def _send(
        self, record: Record, request: bytes, busy: BridgeError, on_claimed: Callable[[], None]
    ) -> Any:
        """The reply. It is empty if the request was not carried out, and the lease has moved on."""
        session_id, name = record.id, f"{_BELL}/{time.time_ns()}-{new_id()}"
        patience = max(record.provider.timeouts.call, (self._store.lease_seconds or 0) + 2)
        began = held_at = anyio.current_time()
        try:
            await self._write(session_id, Append(name, request), Append(_BELL, b"", keep=0))
            stage = _ASKED
            while True:
                with anyio.move_on_after(_CHECK_SECONDS) as timer:
                    await self._store.watch(session_id, name, stage)
                now = anyio.current_time()
                if not timer.cancelled_caught or await self._is_held(session_id):
                    held_at = now
                if not (chunks := await self._store.read(session_id, name, after=stage - 1)):
                    return {}
                if (stage := chunks[-1].end) == _REPLIED:
                    return json.loads(chunks[-1].data)
                if stage == _CLAIMED:
                    on_claimed()
                if stage == _ASKED and (held_at < now or now > began + patience):
                    if await self._withdraw(session_id, name):
                        if held_at < now:
                            return {}
                        raise busy
                elif now > held_at + _LAST_REPLY_SECONDS:
                    return _HOLDER_GONE
                elif now > began + record.provider.timeouts.turn:
                    raise busy
        finally:
            with anyio.move_on_after(_LAST_REPLY_SECONDS, shield=True):
                await self._tidy(session_id, Drop(name))

    async def _turn_back(self, lease: Lease, name: str, stage: int) -> None:
        """A call to the last holder. If its caller is still there, it sends it again."""
        if stage == _ASKED:
            await self._withdraw(lease.session_id, name)
        elif stage == _CLAIMED:
            await self._write(lease.session_id, Append(name, encode(_HOLDER_GONE), at=_CLAIMED))
        elif int(name.partition("/")[2].partition("-")[0]) < time.time_ns() - _ABANDONED_NS:
            await self._write(lease.session_id, Drop(name))

    async def _claim(self, lease: Lease, name: str, stage: int) -> None:
        session_id = lease.session_id
        if stage != _ASKED or not (chunks := await self._store.read(session_id, name)):
            return
        if await self._write(session_id, Append(name, b"", at=_ASKED), lease=lease):
            work = partial(self._carry_out, session_id, name, chunks[0].data)
            self._running[name] = in_background(self._tasks, work)

    async def _carry_out(self, session_id: str, name: str, request: bytes) -> None:
        method, params, is_read_only = json.loads(request)
        read_only.set(is_read_only)
        try:
            if method not in self._handlers:
                message = f"Session {session_id} is live in a host that does not serve this call."
                raise BridgeError("session_busy", f"{message} Suspend it first.", data=UNSERVED)
            reply = {"result": await self._handlers[method](session_id, params)}
        except BridgeError as error:
            # This host is letting the session go, so the caller had better start again.
            is_unrun = error.kind == "session_closed" and not error.prompt_sent
            reply = {} if is_unrun else {"error": Failure.of(error)}
        except Exception as error:
            logger.exception("%s failed, for another host.", method)
            text = f"{method} raised {type(error).__name__} in the host that has the session."
            reply = {"error": Failure(kind="provider_error", message=text)}
        try:
            await self._tidy(session_id, Append(name, encode(reply), at=_CLAIMED))
        finally:
            del self._running[name]

    async def _withdraw(self, session_id: str, name: str) -> bool:
        return await self._write(session_id, Append(name, b"", 0, at=_ASKED), Drop(name))

    async def _is_held(self, session_id: str) -> bool:
        try:
            await self._store.check_unleased(session_id)
        except BridgeError as error:
            if error.kind != "session_busy":
                raise
            return True
        return False

    async def _tidy(self, session_id: str, change: Append | Drop) -> None:
        """A write whose failure there is nobody to tell of."""
        try:
            await self._write(session_id, change)
        except BridgeError as error:
            if error.kind != "session_not_found":
                logger.warning("A call to session %s was left unfinished: %s", session_id, error)

    async def _write(
        self, session_id: str, *changes: Append | Drop, lease: Lease | None = None
    ) -> bool:
        """False if a stream was not at its stated place."""
        return await write_one(self._store, Batch(session_id, changes, lease)) is not None


def _holder_gone(session_id: str) -> BridgeError:
    return BridgeError(
        "session_busy",
        f"The host that had session {session_id} stopped while it carried out this call, which may "
        "or may not have taken effect. Try again.",
        retryable=True,
    )
