"""Calls to the host that has a session's lease. Hosts talk only through the store.

A call's row goes from `asked` through `claimed` to `answered`. Its caller may withdraw it only
while it is `asked`, so it is carried out once or not at all.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import new_id
from acp_bridge._model.types import Timeouts
from acp_bridge._session.state import OpenSession
from acp_bridge._store.errors import busy
from acp_bridge._store.rows import CallStatus, Holder, Lease, Progress
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.jobs import Job, in_background
from acp_bridge._util.json import encode
from acp_bridge.entries import Failure

logger = logging.getLogger("acp_bridge")

_CHECK_SECONDS = 0.5
_LAST_REPLY_SECONDS = 3  # A suspend gives up the lease before it replies.


class PassedOn(NamedTuple):
    """A call as it goes through the store."""

    method: str
    arguments: dict[str, Any]
    """For a method that only a server takes, these are the HTTP client's own parameters."""
    is_http: bool
    is_read_only: bool


class NotCarriedOut(Exception):
    """The holder has let the session go, so the call starts again."""


class NoServer(Exception):
    """The holder is not an HTTP server, and so does not take this call."""


class HolderGone(Exception):
    """The holder stopped after it had claimed the call, which may have taken effect."""


class SessionGone(Exception):
    """The session was deleted or replaced, and with it all trace of whether the call was run."""


class OtherHosts:
    """Sends this host's calls, and owns those that it is carrying out for others."""

    def __init__(
        self,
        tasks: TaskGroup,
        store: SqlStore,
        carry_out: Callable[[OpenSession, PassedOn], Awaitable[Any]],
    ) -> None:
        self._tasks = tasks
        self._store = store
        self._carry_out = carry_out
        self._running: dict[str, Job[None]] = {}
        self._slow: dict[str, str] = {}
        """The sessions of this host's calls that are slow to be answered, by the calls' ids."""

    async def send(
        self,
        session_id: str,
        call: PassedOn,
        timeouts: Timeouts,
        if_slow: Callable[[], None],
    ) -> Any:
        """The holder's result as JSON. Raises its error, or one of this module's exceptions.

        `if_slow` is called once if the holder has taken the call, and has no answer a moment later.
        It is called at once if an earlier call to the session is slow already.
        """
        call_id, holder = new_id(), None
        try:
            holder = await self._store.add_call(session_id, call_id, encode(call))
            if not holder:
                raise NotCarriedOut
            await self._until_claimed(session_id, call_id, holder, timeouts)
            is_behind_slow = session_id in self._slow.values()
            if is_behind_slow or not await self._has_changed(session_id, call_id, "claimed"):
                self._slow[call_id] = session_id
                if_slow()
            reply = json.loads(await self._reply(session_id, call_id, holder, timeouts))
        except BridgeError as error:
            if not holder or error.kind != "store_failed":
                raise
            message = (
                f"{error} But the call had been passed to the host that has the session, and may "
                "or may not have taken effect there."
            )
            raise BridgeError(error.kind, message, retryable=error.retryable) from None
        finally:
            self._slow.pop(call_id, None)
            with anyio.move_on_after(_LAST_REPLY_SECONDS, shield=True):
                await _unheeded(session_id, self._store.delete_call(call_id))
        if "error" in reply:
            raise Failure.model_validate(reply["error"]).error()
        if "result" not in reply:
            raise NoServer if reply.get("no_server") else NotCarriedOut
        return reply["result"]

    async def serve(self, session: OpenSession, lease: Lease) -> None:
        """Carry out other hosts' calls, until cancelled."""
        while True:
            try:
                await self._store.watch(lease.session_id, _has_waiting_calls)
                for call_id, request in await self._store.claim_calls(lease):
                    answer = partial(self._answer, session, call_id, PassedOn(*json.loads(request)))
                    self._running[call_id] = in_background(self._tasks, answer)
            except BridgeError as error:
                logger.debug("The calls to %s could not be read: %s", lease.session_id, error)
                await anyio.sleep(_CHECK_SECONDS)

    async def finish(self) -> None:
        for job in list(self._running.values()):
            await job.done.wait()

    async def _until_claimed(
        self, session_id: str, call_id: str, holder: Holder, timeouts: Timeouts
    ) -> None:
        # By the end of a lease, a holder that has died has lost the session.
        patience = max(timeouts.call, (self._store.lease_seconds or 0) + 2)
        deadline = anyio.current_time() + patience
        while not await self._has_changed(session_id, call_id, "asked"):
            has_let_go = await self._store.holder(session_id) != holder
            if has_let_go or anyio.current_time() > deadline:
                if not await self._store.withdraw_call(session_id, call_id):
                    return
                raise NotCarriedOut if has_let_go else busy(session_id, holder.name)

    async def _reply(
        self, session_id: str, call_id: str, holder: Holder, timeouts: Timeouts
    ) -> bytes:
        began = held_at = anyio.current_time()
        while True:
            status, reply = await self._store.call(call_id)
            if status == "answered":
                return reply or b"{}"
            if status is None:
                raise SessionGone
            if anyio.current_time() > held_at + _LAST_REPLY_SECONDS:
                raise HolderGone
            if anyio.current_time() > began + timeouts.turn:
                raise busy(session_id, holder.name)
            if not await self._has_changed(session_id, call_id, status):
                # Not the fence: a call that restarts the provider takes a new lease.
                now = await self._store.holder(session_id)
                if now and now.host_id == holder.host_id:
                    held_at = anyio.current_time()

    async def _has_changed(self, session_id: str, call_id: str, status: CallStatus) -> bool:
        """Waits a moment for that."""
        with anyio.move_on_after(_CHECK_SECONDS):
            await self._store.watch(session_id, lambda now: now.calls.get(call_id) != status)
            return True
        return False

    async def _answer(self, session: OpenSession, call_id: str, call: PassedOn) -> None:
        reply: dict[str, Any]
        try:
            reply = {"result": await self._carry_out(session, call)}
        except (NoServer, NotCarriedOut) as refusal:
            reply = {"no_server": isinstance(refusal, NoServer)}
        except BridgeError as error:
            is_letting_go = error.kind == "session_closed" and not error.prompt_sent
            reply = {} if is_letting_go else {"error": Failure.of(error)}
        except Exception as error:
            logger.exception("%s failed, for another host.", call.method)
            text = f"{call.method} raised {type(error).__name__} in the host that has the session."
            reply = {"error": Failure(kind="provider_error", message=text)}
        try:
            await _unheeded(session.record.id, self._save_reply(session, call_id, encode(reply)))
        finally:
            del self._running[call_id]

    async def _save_reply(self, session: OpenSession, call_id: str, reply: bytes) -> None:
        """Tries for as long as the caller waits: until a moment after the session is let go."""
        held_at = anyio.current_time()
        while True:
            try:
                return await self._store.answer_call(session.record.id, call_id, reply)
            except BridgeError:
                if session.record.held:
                    held_at = anyio.current_time()
                elif anyio.current_time() > held_at + _LAST_REPLY_SECONDS:
                    raise
            await anyio.sleep(_CHECK_SECONDS)


def _has_waiting_calls(progress: Progress) -> bool:
    return "asked" in progress.calls.values()


async def _unheeded(session_id: str, write: Awaitable[None]) -> None:
    """For a write whose failure there is nobody to tell of."""
    try:
        await write
    except BridgeError as error:
        logger.warning("A call to session %s was left unfinished: %s", session_id, error)
