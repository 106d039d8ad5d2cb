"""An open session: its parts, its callbacks, and closing it."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import keys_of
from acp_bridge._providers.registry import Registry
from acp_bridge._runner.host import Host
from acp_bridge._service.mailbox import Mailbox
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.carrier import Carrier
from acp_bridge._session.feed import Feed
from acp_bridge._session.log.log import Log, Writer
from acp_bridge._session.log.questions import Questions
from acp_bridge._session.log.submitted import Turns
from acp_bridge._session.log.watcher import Watcher
from acp_bridge._session.policy import capped, resolved
from acp_bridge._session.record import Record
from acp_bridge._session.running import RunningTurn
from acp_bridge._session.runtime import Runtime
from acp_bridge._session.scheduler import Kind, Request, Scheduler
from acp_bridge._session.totals import Totals
from acp_bridge._store.leases import Leases
from acp_bridge._store.protocol import Lease, Row, Store
from acp_bridge._util.jobs import Job, lazy_lock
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
    store: Store
    leases: Leases
    writer: Writer
    mailbox: Mailbox
    providers: Registry


class OpenSession:
    """Owns the callbacks, as one frozen value, and whether the session is closing."""

    asking = lazy_lock()
    """Lets one side question at a time have a process."""

    def __init__(
        self,
        shared: Shared,
        row: Row,
        provider: Provider,
        on_closed: Callable[["OpenSession"], None],
    ) -> None:
        host, scheduler, store = shared.host, shared.scheduler, shared.store
        self.keys = keys_of(row.stored.record)
        self.scheduler = scheduler
        self.limits = host.limits
        self.callbacks = Callbacks()
        self.policy_is_from_store = False
        """Whether a replica put the stored policy in place, and no caller has given one since."""
        self._asks = False
        self.feed = Feed(host.limits)
        self.record = Record(
            store, shared.leases, shared.providers, row, provider, lambda: self.callbacks.on_change
        )
        if not store.in_memory:
            self.record.on_lease(self._serve_while_leased)
        self.carrier = Carrier(store, self.record, host.limits.conversation_bytes)
        self.runtime = Runtime(
            host, scheduler, self.record, self.carrier, self.feed, self._callbacks_now
        )
        self.log = Log(store, shared.writer, self.record, host.limits.log_bytes)
        self.turns = Turns(host.tasks, store, self.record, self.log)
        self.watcher = Watcher(self.log, self.turns, self.start_job)
        self.questions = Questions(self.log, self.record)
        self.at_holder = partial(shared.mailbox.call, self.record)
        self.running = RunningTurn()
        self.totals = Totals(store, self.record)
        self.closing: Job[None] | None = None
        self.tasks = host.tasks
        self.closed = False
        self._mailbox = shared.mailbox
        self._jobs: set[Job[Any]] = set()
        self._serving: Job[None] | None = None
        self._on_closed = on_closed

    def attach(self, callbacks: Callbacks, *, from_store: bool = False) -> None:
        if callbacks.permissions is not None:
            self.policy_is_from_store = from_store
            if callbacks.permissions != self.callbacks.permissions:
                self.runtime.forget_grants()
        self.callbacks = callbacks.over(self.callbacks)
        self._asks = self.callbacks.asks
        self.runtime.end_if_too_free()

    def check_open(self) -> None:
        if self.closing:
            raise closed_error(self.record.id)

    def start_job(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        """Work that has no place in the order, and that closing the session ends."""
        if self.closed:
            raise closed_error(self.record.id)

        async def run() -> T:
            try:
                return await work()
            finally:
                self._jobs.discard(job)

        self._jobs.add(job := Job(run))
        return job.start(self.tasks)

    def begin_close(self, by: Request[Any] | None = None) -> Job[None]:
        """Cancel the running requests other than `by`. Waiting ones fail when they start."""
        if not self.closing:
            running = self.scheduler.running(self.keys)
            running = [r for r in running if r is not by and r.kind is not Kind.STATUS]
            self.closing = Job(partial(self._close, running)).start(self.tasks)
            self._serve_while_leased()
            for request in running:
                request.cancel(closed_error(self.record.id))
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
        await self.turns.close(closed_error(self.record.id))
        try:
            with anyio.fail_after(_LAST_SAVE_SECONDS):
                await self.record.flush()
                await self.totals.save()
        except (BridgeError, TimeoutError) as error:
            logger.error("The last turn of session %s was not saved: %r", self.record.id, error)
        self.closed = True
        for job in (jobs := list(self._jobs)):
            job.cancel(closed_error(self.record.id))
        for job in jobs:
            await job.done.wait()
        self.feed.close()
        self.log.changed.wake()
        self._on_closed(self)

    def _callbacks_now(self) -> Callbacks:
        """With "ask" and a forwarded turn's cap worked in."""
        given, turn = self.callbacks, self.turns.running
        if not turn and not self._asks:
            return given

        def ask(request: Any) -> Awaitable[Any]:
            if turn:
                return self.questions.ask(request, turn.emit)
            agent = self.runtime.live
            return self.questions.ask_outside_a_turn(request, agent.secrets if agent else Secrets())

        policy = resolved(given.permissions, ask, submitted=bool(turn))
        # A policy that nobody gave stays unstated, since it is at most "write".
        if turn and (policy or turn.cap not in ("write", "all")):
            policy = capped(policy or "read", turn.cap, ask)
        return replace(
            given,
            permissions=policy,
            on_elicitation=resolved(given.on_elicitation, ask, submitted=bool(turn)),
        )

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
        await self._mailbox.serve(lease)


def closed_error(key: str) -> BridgeError:
    return BridgeError(
        "session_closed", f"Session {key} is closed. Open it again with open_session."
    )
