"""An open session: its parts, the policy that holds for it, and closing it."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import keys_of, queue_key
from acp_bridge._model.types import Permissions
from acp_bridge._providers.registry import Registry
from acp_bridge._runner.host import Host
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.checkpoints import Checkpoints
from acp_bridge._session.conversation_copy import ConversationCopy
from acp_bridge._session.feed import Feed
from acp_bridge._session.log.log import Log, Writer
from acp_bridge._session.log.questions import Questions
from acp_bridge._session.log.submitted import Backlog, Turns
from acp_bridge._session.policy import Ask, capped, resolved
from acp_bridge._session.record import Record
from acp_bridge._session.running import RunningTurn
from acp_bridge._session.runtime import Runtime
from acp_bridge._session.scheduler import Kind, Request, Scheduler
from acp_bridge._store.leases import Leases
from acp_bridge._store.rows import Lease, Row
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.jobs import Job
from acp_bridge._util.secrets import Secrets

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")

_TURN_GRACE_SECONDS = 0.5
_LAST_SAVE_SECONDS = 1


@dataclass(frozen=True)
class Shared:
    """What all of a bridge's sessions use."""

    host: Host
    scheduler: Scheduler
    store: SqlStore
    leases: Leases
    providers: Registry
    writer: Writer
    backlog: Backlog
    is_served: Callable[[], bool]
    """Whether the bridge is behind an HTTP server."""
    serve_calls: Callable[["OpenSession", Lease], Awaitable[None]]
    """Carries out other hosts' calls to a session, until it is cancelled."""
    on_closed: Callable[["OpenSession"], None]


class OpenSession:
    """Owns the callbacks that the host's own code gave, and whether the session is closing."""

    def __init__(self, shared: Shared, row: Row, provider: Provider) -> None:
        host, store = shared.host, shared.store
        self.keys = keys_of(row.stored.record)
        self.queue_key = queue_key(row.stored.record)
        self.scheduler = shared.scheduler
        self.limits = host.limits
        self.tasks = host.tasks
        self.public: Any = None
        """The `Session` that Python's callers were given for it."""
        self.closing: Job[None] | None = None
        self.closed = False
        self.asking = anyio.Lock(fast_acquire=True)
        """Lets one side question at a time have a process."""
        self._shared = shared
        self._callbacks = Callbacks()
        self._given_at = row.access.policy_number
        self._jobs: set[Job[Any]] = set()
        self._serving: Job[None] | None = None
        self._why_closed: Callable[[], BridgeError] = partial(closed_error, row.stored.record.id)

        self.record = Record(
            store,
            shared.leases,
            shared.providers,
            row,
            provider,
            shared.is_served,
            lambda: self._callbacks.on_change,
        )
        self.feed = Feed(host.limits)
        self.running = RunningTurn()
        self.files = ConversationCopy(store, self.record, host.limits.conversation_bytes)
        self.log = Log(store, shared.writer, self.record, host.limits.log_bytes)
        self.turns = Turns(
            host.tasks,
            store,
            self.record,
            self.log,
            shared.backlog,
            host.limits.tool_output_chars,
            self.start_job,
        )
        self.questions = Questions(self.log, self.record)
        if not store.in_memory:
            self.record.on_lease(self._serve_while_leased)
        self.runtime = Runtime(
            host, self.scheduler, self.record, self.files, self.feed, self._callbacks_now
        )
        self.checkpoints = Checkpoints(
            host, store, self.record, self.turns.end_lost, self.runtime.warn
        )
        self._last_policy = self.policy
        self.record.on_access(self._follow_policy)

    @property
    def policy(self) -> Permissions | None:
        """The last that was given: by the host's own code, or by a client of its HTTP server.

        The first is only in memory and the second only in the row. Neither is copied to the other.
        """
        own, access = self._callbacks.permissions, self.record.access
        if not self._shared.is_served() or (own and self._given_at == access.policy_number):
            return own
        return access.permissions

    def attach(self, callbacks: Callbacks) -> None:
        """Those that are None stay as they were."""
        self._callbacks = callbacks.over(self._callbacks)
        if callbacks.permissions:
            self._given_at = self.record.access.policy_number
        self._follow_policy()

    def check_open(self) -> None:
        if self.closing:
            raise self._why_closed()

    def start_job(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        """Work that has no place in the order, and that closing the session ends."""
        if self.closed:
            raise self._why_closed()

        async def run() -> T:
            try:
                return await work()
            finally:
                self._jobs.discard(job)

        job = Job(run)
        self._jobs.add(job)
        return job.start(self.tasks)

    def begin_close(
        self, by: Request[Any] | None = None, why: Callable[[], BridgeError] | None = None
    ) -> Job[None]:
        """Cancel the running requests other than `by`. Waiting ones fail when they start."""
        if not self.closing:
            self._why_closed = why or self._why_closed
            running = self.scheduler.running(self.queue_key)
            running = [r for r in running if r.subject is self and r is not by]
            running = [r for r in running if r.kind is not Kind.STATUS]
            self.closing = Job(partial(self._close, running)).start(self.tasks)
            self._serve_while_leased()
            for request in running:
                request.cancel(self._why_closed())
        return self.closing

    async def _close(self, cancelled: list[Request[Any]]) -> None:
        # A turn gets a moment to stop by itself, so that the provider saves it.
        with anyio.move_on_after(_TURN_GRACE_SECONDS):
            for request in cancelled:
                await request.done.wait()
        self.runtime.end()
        for request in cancelled:
            await request.done.wait()
        await self.runtime.stop()
        await self.turns.close(self._why_closed())
        try:
            with anyio.fail_after(_LAST_SAVE_SECONDS):
                await self.record.flush()
                await self.record.save_late_usage()
        except (BridgeError, TimeoutError) as error:
            logger.error("The last turn of session %s was not saved: %r", self.record.id, error)
        self.closed = True
        jobs = list(self._jobs)
        for job in jobs:
            job.cancel(self._why_closed())
        for job in jobs:
            await job.done.wait()
        self.feed.close()
        self.log.changed.wake()
        self._shared.on_closed(self)

    def _follow_policy(self) -> None:
        if self.policy != self._last_policy:
            self._last_policy = self.policy
            self.runtime.forget_grants()
        self.runtime.end_if_too_free()

    def _callbacks_now(self) -> Callbacks:
        """With the row's word, "ask" and a forwarded turn's cap worked in."""
        turn = self.turns.running

        def ask(request: Any) -> Awaitable[Any]:
            if turn:
                return self.questions.ask(request, turn.emit)
            agent = self.runtime.live
            return self.questions.ask_outside_a_turn(request, agent.secrets if agent else Secrets())

        policy = resolved(self.policy, ask, submitted=bool(turn))
        # A policy that nobody gave stays unstated, since it is at most "write".
        if turn and (policy or turn.cap not in ("write", "all")):
            policy = capped(policy or "read", turn.cap, ask)
        clients_answer = self._shared.is_served() and self.record.access.asks_forms
        on_form = Ask() if clients_answer else self._callbacks.on_elicitation
        on_form = resolved(on_form, ask, submitted=bool(turn))
        return replace(self._callbacks, permissions=policy, on_elicitation=on_form)

    def _serve_while_leased(self) -> None:
        lease = None if self.closing else self.record.held
        if self._serving and not lease:
            self._serving.cancel()
            self._serving = None
        elif lease and not self._serving:
            # In a new context: another host's call is no callback of the one that took the lease.
            self._serving = Context().run(self.start_job, partial(self._serve, lease))

    async def _serve(self, lease: Lease) -> None:
        """What the holder of a lease owes to other hosts."""
        try:
            await self.turns.end_lost()
        except BridgeError as error:
            logger.warning("Session %s's lost turns were not marked: %s", self.record.id, error)
        await self._shared.serve_calls(self, lease)


def closed_error(key: str) -> BridgeError:
    return BridgeError(
        "session_closed", f"Session {key} is closed. Open it again with open_session."
    )
