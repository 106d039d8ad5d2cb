"""Which sessions are open in this host.

A session that Python or the stdio server has opened is kept until it is closed. One that only HTTP
clients use is kept only by its process, its calls and its readers. So a replica reads the row
again for each call to a session that it does not hold. It keeps such a session only for what the
store must not or could not take.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot, new_id
from acp_bridge._providers.registry import Registry
from acp_bridge._runner.host import Host
from acp_bridge._runner.pool import Pool
from acp_bridge._service.other_hosts import OtherHosts, PassedOn
from acp_bridge._session.log.log import Writer
from acp_bridge._session.log.submitted import Backlog
from acp_bridge._session.record import Ended
from acp_bridge._session.scheduler import Kind, Scheduler
from acp_bridge._session.state import OpenSession, Shared, closed_error
from acp_bridge._store import open_store
from acp_bridge._store.files import Copy
from acp_bridge._store.leases import Leases
from acp_bridge._store.rows import Access, Row, Stored, Transcript
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.jobs import in_background

_CLOSED_KEYS = 20_000  # An id and a name for each of 10,000 sessions.


@dataclass
class HttpServer:
    """What a bridge knows of the HTTP server in front of it, if it has one."""

    run_request: Callable[[str, dict[str, Any]], Awaitable[Any]] | None = None
    """Carries out a method with its JSON parameters, for another replica."""
    allows_writes: bool = False
    is_draining: bool = False

    @property
    def exists(self) -> bool:
        return self.run_request is not None


class Sessions:
    """Owns the open sessions: one object for each, found by its id or its name.

    Args:
        carry_out: Carries out another host's call to a session that this one holds.
    """

    def __init__(
        self,
        host: Host,
        store: SqlStore,
        leases: Leases,
        providers: Registry,
        server: HttpServer,
        carry_out: Callable[["Sessions", OpenSession, PassedOn], Awaitable[Any]],
    ) -> None:
        self.host = host
        self.store = store
        self.providers = providers
        self.server = server
        self.scheduler = Scheduler(host.tasks, self._holds_slot, self._on_idle)
        self.other_hosts = OtherHosts(host.tasks, store, partial(carry_out, self))
        self.restoring: dict[str, str] = {}
        """For each id that is about to be restored, the key of the queue that it will have."""
        self.own_arrivals = anyio.Lock(fast_acquire=True)
        """Held while a Python call's session is looked up, so that no later call passes it."""
        self.passed_on_arrivals = anyio.Lock(fast_acquire=True)
        """The same, while a call from another host is checked."""
        self._carry_out = carry_out
        writer = Writer(store)
        self._writing = in_background(host.tasks, writer.run)
        self._shared = Shared(
            host=host,
            scheduler=self.scheduler,
            store=store,
            leases=leases,
            providers=providers,
            writer=writer,
            backlog=Backlog(),
            is_served=lambda: server.exists,
            serve_calls=self.other_hosts.serve,
            on_closed=self._unregister,
        )
        self._by_key: WeakValueDictionary[str, OpenSession] = WeakValueDictionary()
        self._kept: set[OpenSession] = set()
        self._closed_keys: OrderedDict[str, None] = OrderedDict()

    def opened(self, key: str) -> OpenSession | None:
        return self._by_key.get(key)

    def queue_key(self, key: str) -> str:
        """The queue of the session with this id or name, as far as memory knows."""
        session = self._by_key.get(key)
        return self.restoring.get(key) or (session.queue_key if session else key)

    async def look_up_queue_key(self, key: str) -> str:
        """The same, from the store. If that fails, the call itself will meet it and say why."""
        if key in self.restoring or key in self._by_key:
            return self.queue_key(key)
        # As a request of its own, so that closing the bridge ends it before the store closes.
        finding = self.scheduler.submit(Kind.READ, partial(self.store.find, key), new_id())
        try:
            session_id, name = await finding.result() or (key, None)
        except BridgeError:
            return key
        return name or session_id

    async def peek(self, key: str) -> Snapshot | None:
        """The record as it is now, if there is one. Takes no place in the order."""
        session = self._by_key.get(key)
        if session and session.record.held:
            return session.record.snapshot
        try:
            return (await self.store.get(key)).stored.record
        except BridgeError as error:
            if error.kind != "session_not_found":
                raise
            return None

    async def current(self, key: str, *, keep_provider: bool = False) -> OpenSession | None:
        """The open object for this key. One that another replica has ended is closed first."""
        while session := self._by_key.get(key):
            record = session.record
            if self.server.exists and not (session.closing or record.held):
                try:
                    await record.refresh(partial(_provider_of, session) if keep_provider else None)
                except BridgeError as error:
                    if not (isinstance(error, Ended) or error.kind == "session_not_found"):
                        raise
                    session.begin_close()
            if not session.closing:
                return session
            await session.closing.done.wait()
        return None

    async def load(self, key: str) -> OpenSession:
        """The session for a call that names it, opened if need be."""
        while True:
            session = await self.current(key)
            if session:
                return session
            row = await self.store.get(key)
            record = row.stored.record
            if not await self.current(record.id):
                provider = self.providers.to_open(record.provider, record.owner, None, None, False)
                return self.register(row, provider)
            if key not in self._by_key:  # The object has a name that the row has lost.
                return self._by_key[record.id]

    def register(self, row: Row, provider: Provider) -> OpenSession:
        session = OpenSession(self._shared, row, provider)
        for key in session.keys:
            self._by_key[key] = session
        self.set_closed(session.keys, False)

        def keep_what_only_memory_has() -> None:
            has_private_log = not session.record.snapshot.keep_transcript
            has_grants = session.runtime.grants.has_standing
            if has_private_log or has_grants or session.record.has_unsaved_turn:
                self.keep(session)

        session.record.on_lease(keep_what_only_memory_has)
        return session

    def keep(self, session: OpenSession) -> None:
        """Until it is closed."""
        if not session.closing:
            self._kept.add(session)

    def discard(self, session: OpenSession) -> None:
        """One that was registered by a call that then failed."""
        session.begin_close()
        self._unregister(session)

    def set_closed(self, keys: Sequence[str], closed: bool) -> None:
        """Whether the stdio client has closed a session, which its calls then do not open again."""
        for key in keys:
            self._closed_keys.pop(key, None)
            if closed:
                self._closed_keys[key] = None
        while len(self._closed_keys) > _CLOSED_KEYS:
            self._closed_keys.popitem(last=False)

    def check_not_closed(self, key: str) -> None:
        if key in self._closed_keys:
            raise closed_error(key)

    def drain(self) -> None:
        """From now on a session is let go when it is idle, so that another replica can take it."""
        self.server.is_draining = True
        for session in set(self._by_key.values()):
            running = self.scheduler.running(session.queue_key)
            if all(request.kind is Kind.STATUS for request in running):
                session.runtime.end()

    @asynccontextmanager
    async def throwaway(
        self, stored: Stored, transcript: Transcript, copy: Copy | None, provider: Provider
    ) -> AsyncIterator[OpenSession]:
        """A session with a queue and a store of its own, which are gone after the block.

        It never waits for a slot, since the session that holds the last may be waiting for it.
        """
        store = open_store(None, persist=False)
        host = replace(self.host, pool=Pool(None))
        apart = Sessions(host, store, Leases(store), self.providers, HttpServer(), self._carry_out)
        try:
            row = await store.create(stored, transcript, Access(), copy=copy)
            yield apart.register(row, provider)
        finally:
            with anyio.CancelScope(shield=True):
                await apart.shut_down()
                await store.close()

    async def shut_down(self) -> None:
        why = server_stopped if self.server.exists else _bridge_closed
        for session in set(self._by_key.values()):
            session.begin_close(why=why)
        for request in self.scheduler.close(why):
            await request.done.wait()
        for closing in [session.begin_close(why=why) for session in set(self._by_key.values())]:
            await closing.finish()
        await self.other_hosts.finish()
        await self._writing.stop()

    def _unregister(self, session: OpenSession) -> None:
        self._kept.discard(session)
        for key in session.keys:
            if self._by_key.get(key) is session:
                del self._by_key[key]

    def _holds_slot(self, key: str) -> bool:
        session = self._by_key.get(key)
        return bool(session and session.runtime.holds_slot)

    def _on_idle(self, key: str) -> None:
        session = self._by_key.get(key)
        if session:
            session.runtime.set_idle()
            if self.server.is_draining:
                session.runtime.end()


def _provider_of(session: OpenSession, snapshot: Snapshot) -> Provider:
    return session.record.provider


def server_stopped() -> BridgeError:
    return BridgeError(
        "session_closed",
        "The server stopped before this call was done. The session is saved, and goes on once a "
        "server is running.",
    )


def server_stopping() -> BridgeError:
    message = "The server is stopping. Try again, on another replica or once it is back."
    return BridgeError("session_busy", message, retryable=True)


def _bridge_closed() -> BridgeError:
    return BridgeError(
        "session_closed",
        "The bridge is closed, and so are its sessions. Open the session again in another bridge.",
    )
