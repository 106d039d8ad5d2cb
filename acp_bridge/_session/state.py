"""An open session: its parts, its callbacks, and closing it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from acp_bridge._agent.host import Host
from acp_bridge._errors import BridgeError
from acp_bridge._jobs import Job
from acp_bridge._providers.provider import Provider
from acp_bridge._providers.registry import Registry
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.feed import Feed
from acp_bridge._session.leases import Leases
from acp_bridge._session.record import Record
from acp_bridge._session.running import RunningTurn
from acp_bridge._session.runtime import Runtime
from acp_bridge._session.scheduler import Kind, Request, Scheduler
from acp_bridge._store.protocol import Row, Store
from acp_bridge._store.record import keys_of

logger = logging.getLogger("acp_bridge")

_TURN_GRACE_SECONDS = 0.5
_LAST_SAVE_SECONDS = 1


class OpenSession:
    """Owns the callbacks, as one frozen value, and whether the session is closing."""

    def __init__(
        self,
        host: Host,
        scheduler: Scheduler,
        store: Store,
        leases: Leases,
        providers: Registry,
        row: Row,
        provider: Provider,
        on_closed: Callable[["OpenSession"], None],
    ) -> None:
        self.keys = keys_of(row.stored.record)
        self.scheduler = scheduler
        self.limits = host.limits
        self.callbacks = Callbacks()
        self.feed = Feed(host.limits)
        self.record = Record(
            store, leases, providers, row, provider, lambda: self.callbacks.on_change
        )
        self.runtime = Runtime(host, scheduler, self.record, self.feed, lambda: self.callbacks)
        self.running = RunningTurn()
        self.closing: Job[None] | None = None
        self.tasks = host.tasks
        self._on_closed = on_closed

    def attach(self, callbacks: Callbacks) -> None:
        self.callbacks = callbacks.over(self.callbacks)

    def check_open(self) -> None:
        if self.closing:
            raise closed_error(self.record.id)

    def begin_close(self, by: Request[Any] | None = None) -> Job[None]:
        """Cancel the running requests other than `by`. Waiting ones fail when they start."""
        if not self.closing:
            running = self.scheduler.running(self.keys)
            running = [r for r in running if r is not by and r.kind is not Kind.STATUS]
            self.closing = Job(partial(self._close, running)).start(self.tasks)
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
        try:
            with anyio.fail_after(_LAST_SAVE_SECONDS):
                await self.record.flush()
        except (BridgeError, TimeoutError) as error:
            logger.error("The last turn of session %s was not saved: %r", self.record.id, error)
        self.feed.close()
        self._on_closed(self)


def closed_error(key: str) -> BridgeError:
    return BridgeError(
        "session_closed", f"Session {key} is closed. Open it again with open_session."
    )
