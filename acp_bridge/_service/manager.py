"""Which sessions are open, and creating, opening, restoring, closing and deleting them."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.to_thread import run_sync

from acp_bridge._api.session import ByKey, Session, Target
from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Rebind, Snapshot
from acp_bridge._model.types import Message, Offered, ProviderSession
from acp_bridge._providers.registry import Registry, check_same_name
from acp_bridge._runner.change import RequestedChange
from acp_bridge._runner.host import Host
from acp_bridge._runner.listing import list_conversations
from acp_bridge._runner.pool import Pool
from acp_bridge._service import handlers
from acp_bridge._service.mailbox import Mailbox
from acp_bridge._service.served import Served
from acp_bridge._session import fork
from acp_bridge._session.arguments import Callbacks, PathLike, check_additional_dirs, check_cwd
from acp_bridge._session.log.follow import Follower
from acp_bridge._session.log.log import Writer
from acp_bridge._session.policy import check_modes
from acp_bridge._session.record import Record
from acp_bridge._session.scheduler import Kind, Request, Scheduler, current_request
from acp_bridge._session.state import OpenSession, Shared, closed_error
from acp_bridge._store import files, open_store
from acp_bridge._store.leases import Leases
from acp_bridge._store.protocol import Row, Store, Stored, Transcript
from acp_bridge._util.jobs import Job, in_background

T = TypeVar("T")

_CLOSED_KEYS = 20_000  # an id and a name for each of 10,000 sessions
_INTERRUPT_SECONDS = 1


class Manager:
    """Owns the open sessions: one object for each, found by its id or its name.

    Each public method submits its request before it first waits, so calls keep their order.
    """

    def __init__(self, host: Host, store: Store, leases: Leases, providers: Registry) -> None:
        self.providers = providers
        self.scheduler = Scheduler(host.tasks, self._holds_slot, self._on_idle)
        self.mailbox = Mailbox(host.tasks, store)
        for method, handler in handlers.HANDLERS.items():
            self.mailbox.handle(method, partial(self._for_other_host, handler))
        self.served = Served(self, store)
        self.host = host
        self._store = store
        self._leases = leases
        writer = Writer(store)
        self._writing = in_background(host.tasks, writer.run)
        self._shared = Shared(host, self.scheduler, store, leases, writer, self.mailbox, providers)
        self._open: dict[str, OpenSession] = {}
        self._public: dict[OpenSession, Session] = {}
        self._closed_by_key: OrderedDict[str, None] = OrderedDict()

    def submit(
        self,
        target: Target,
        kind: Kind,
        work: Callable[[OpenSession], Awaitable[T]],
        *,
        new_keys: Sequence[str] = (),
        resets_choices: bool = False,
        detached: bool = False,
    ) -> Request[T]:
        """Queue `work` for a session. One given by key is found, or opened, when its turn comes."""

        async def run() -> T:
            session = target if isinstance(target, OpenSession) else await self._use(target)
            session.check_open()
            if kind not in (Kind.READ, Kind.STATUS):
                session.runtime.set_busy()
            return await work(session)

        if isinstance(target, OpenSession):
            target.check_open()
        keys = self.keys_of(target)
        return self.scheduler.submit(
            kind, run, keys, new_keys=new_keys, resets_choices=resets_choices, detached=detached
        )

    def keys_of(self, target: Target) -> Sequence[str]:
        return target.keys if isinstance(target, OpenSession) else self._keys(target.key)

    async def find(self, target: Target) -> OpenSession:
        """For calls that have no place in the order. They wait only for the session to open."""
        if isinstance(target, ByKey) and target.key not in self._open:
            return await self.submit(target, Kind.STATUS, _itself).result()
        session = target if isinstance(target, OpenSession) else await self._use(target)
        session.check_open()
        return session

    def opened(self, key: str) -> OpenSession | None:
        return self._open.get(key)

    def set_closed(self, keys: Sequence[str], closed: bool) -> None:
        """Whether a call by one of these keys is refused, instead of opening the session."""
        for key in keys:
            self._closed_by_key.pop(key, None)
        self._closed_by_key.update(dict.fromkeys(keys if closed else ()))
        while len(self._closed_by_key) > _CLOSED_KEYS:
            self._closed_by_key.popitem(last=False)

    def follow(self, target: Target, after: int) -> Follower:
        return Follower(partial(self.find, target), after)

    async def create(
        self,
        draft: Snapshot,
        cwd: PathLike,
        additional_dirs: Sequence[PathLike],
        provider: Provider,
        callbacks: Callbacks,
    ) -> Session:
        async def create() -> Session:
            home, others = await check_cwd(cwd), await check_additional_dirs(additional_dirs)
            stored = Stored(steps.changed(draft, cwd=home, additional_dirs=others))
            transcript = Transcript([], whole=steps.is_unanswered(draft))
            return await self._add(stored, transcript, provider, callbacks)

        new_keys = self._keys(draft.name)
        return await self.scheduler.submit(
            Kind.READ, create, [draft.id], new_keys=new_keys
        ).result()

    async def fork(
        self,
        target: Target,
        name: str | None,
        change: RequestedChange,
        provider: Provider | None,
        callbacks: Callbacks,
    ) -> Session:
        new_id = steps.new_id()

        async def work(source: OpenSession) -> Session:
            copy = await fork.copy_record(source, new_id, name, change, provider)
            return await self._add(*copy, callbacks, partial(fork.copy_conversation, source))

        new_keys = self._keys(name) or [new_id]
        return await self.submit(target, Kind.BARRIER, work, new_keys=new_keys).result()

    async def open(
        self,
        key: str,
        given: Provider | None,
        cwd: PathLike | None,
        rebind: Rebind,
        callbacks: Callbacks,
        *,
        same_name: bool = False,
    ) -> Session:
        """With `same_name`, a provider of another name is no owner, however alike the two are."""
        keys, held = self._keys(key), self._open.get(key)
        may_move = rebind or cwd is not None or given is not None
        # Naming what the session already has moves nothing. New callbacks still wait for the
        # earlier turns, unless they come from inside one.
        same = held and not rebind and cwd in (None, held.record.snapshot.cwd)
        if same and (callbacks == Callbacks() or self.scheduler.is_inside(keys)):
            may_move, cwd = False, None

        async def open_() -> Session:
            new_cwd = None if cwd is None else await check_cwd(cwd)
            if same_name and given and not rebind:
                check_same_name((await self._store.get(key)).stored.record.provider, given)
            return self._public[await self._open_stored(key, given, new_cwd, rebind, callbacks)]

        kind = Kind.BARRIER if may_move else Kind.READ
        return await self.scheduler.submit(kind, open_, keys).result()

    async def restore(
        self,
        saved: Snapshot,
        draft: Snapshot,
        cwd: PathLike | None,
        messages: Sequence[Message] | None,
        provider: Provider,
        callbacks: Callbacks,
        *,
        overwrite: bool,
        archive: bytes | None = None,
    ) -> Session:
        """`draft` is what the caller's arguments make of the snapshot `saved`."""

        async def restore() -> Session:
            transcript, copy, usage = await self._store.transcript(saved.id), None, None
            if archive is not None:
                from acp_bridge._session.archive import unpack  # zipfile is slow to import

                unpacked = await run_sync(unpack, archive, self.host.limits.conversation_bytes)
                transcript, copy = unpacked.transcript, unpacked.copy_for(provider)
                usage = unpacked.usage
            elif messages is not None:
                transcript = Transcript(list(messages), whole=True)
            elif steps.is_unanswered(saved) and not transcript.messages:
                transcript = Transcript([], whole=True)
            snapshot = steps.changed(
                draft,
                cwd=draft.cwd if cwd is None else await check_cwd(cwd),
                history_start=min(draft.history_start, len(transcript.messages)),
            )
            # All that can fail goes first, since what is overwritten cannot be brought back.
            await self._store.check_free(snapshot, replace=overwrite)
            if snapshot != saved:
                row, on_change = Row(Stored(snapshot), 0, 0), lambda: callbacks.on_change
                record = Record(self._store, self._leases, self.providers, row, provider, on_change)
                await record.announce(snapshot)
            if overwrite:
                await self._close_before_write(snapshot.id)
                if archive is None and (index := await files.read_index(self._store, saved.id)):
                    copy = await files.read_copy(self._store, saved.id, index)
            row = await self._store.create(Stored(snapshot), transcript, replace=overwrite)
            if copy:
                await files.add_copy(self._store, snapshot.id, copy)
            (session := self._register(row, provider)).attach(callbacks)
            if usage:
                session.totals.add(usage)
                await session.totals.save()
            return self._public[session]

        return await self.scheduler.submit(
            Kind.BARRIER if overwrite else Kind.READ,
            restore,
            self._keys(saved.id),
            new_keys=self._keys(draft.name),
            resets_choices=overwrite,
        ).result()

    async def records(self, after: str | None, limit: int | None) -> list[Snapshot]:
        """Waits for earlier changes, and then reads without holding up any session."""
        scheduler = self.scheduler
        # A callback's own change is one of those, and two callbacks could wait for each other.
        sessions = [] if scheduler.is_called_back() else scheduler.sessions()
        markers = [scheduler.submit(Kind.STATUS, _nothing, keys) for keys in sessions]

        async def read() -> list[Snapshot]:
            for marker in markers:
                await marker.done.wait()
            return await self._store.records(after=after, limit=limit)

        return await scheduler.submit(Kind.READ, read, [steps.new_id()]).result()

    async def provider_sessions(
        self, provider: Provider, cwd: PathLike | None
    ) -> list[ProviderSession]:
        async def ask() -> list[ProviderSession]:
            directory = None if cwd is None else await check_cwd(cwd)
            return await list_conversations(self.host, provider, directory)

        return await self.scheduler.submit(Kind.READ, ask, [steps.new_id()]).result()

    async def read(self, target: ByKey, kind: Kind, read: Callable[[Session], T]) -> T:
        """For a face whose reads must keep their place in the order, as Python's need not."""

        async def work(session: OpenSession) -> T:
            return read(self._public[session])

        return await self.submit(target, kind, work).result()

    async def stored_record(self, key: str) -> Snapshot:
        """Without opening the session, which would need its provider."""

        async def read() -> Snapshot:
            if session := self._open.get(key):
                return session.record.snapshot
            return (await self._store.get(key)).stored.record

        return await self.scheduler.submit(Kind.READ, read, self._keys(key)).result()

    async def peek(self, key: str) -> Snapshot | None:
        """The record as it is now, if there is one. Takes no place in the order."""
        if (session := self._open.get(key)) and session.runtime.live:
            return session.record.snapshot
        try:
            return (await self._store.get(key)).stored.record
        except BridgeError as error:
            if error.kind != "session_not_found":
                raise
            return None

    def owner_and_offer(self, session_id: str) -> tuple[Provider, Offered | None]:
        """An open session's provider, and the last offer that was seen. Starts nothing."""
        session = self._open[session_id]
        return session.record.provider, session.runtime.offer

    async def stored_transcript(self, session_id: str) -> Transcript:
        read = partial(self._store.transcript, session_id)
        return await self.scheduler.submit(Kind.READ, read, self._keys(session_id)).result()

    async def delete(self, key: str) -> None:
        async def delete() -> None:
            if not (found := await self._store.find(key)):
                await self._store.get(key)  # raises session_not_found
                return
            await self._close_before_write(found[0])
            await self._store.delete(found[0])
            self.set_closed([each for each in found if each], False)

        await self.scheduler.submit(Kind.BARRIER, delete, self._keys(key)).result()

    async def close(self, target: Target, *, interrupt: bool) -> None:
        """Runs to its end even if the caller is cancelled. A callback's call does not wait."""
        keys = self.keys_of(target)
        waits = not self.scheduler.is_called_back(keys)

        def begin(session: OpenSession, by: Request[Any]) -> Job[None]:
            if isinstance(target, ByKey):
                self.set_closed(session.keys, True)
            return session.begin_close(by)

        async def close(session: OpenSession) -> None:
            closing = begin(session, current_request())
            if waits:
                await closing.done.wait()

        async def cut_short() -> None:
            """An earlier change, such as a start that has stalled, gets only a moment."""
            with anyio.move_on_after(_INTERRUPT_SECONDS):
                await request.done.wait()
            if not request.started and (session := self._open.get(keys[0])):
                begin(session, request)

        try:
            request = self.submit(target, Kind.STATUS if interrupt else Kind.BARRIER, close)
            if interrupt and not request.started:
                in_background(self.host.tasks, cut_short)
            await request.finish()
        except BridgeError as error:
            if error.kind != "session_closed":
                raise
            session = target if isinstance(target, OpenSession) else self._open.get(target.key)
            if waits and session and session.closing:
                await session.closing.finish()

    @asynccontextmanager
    async def throwaway(
        self, stored: Stored, transcript: Transcript, provider: Provider
    ) -> AsyncIterator[OpenSession]:
        """A session with a queue and a store of its own, which are gone after the block.

        It never waits for a slot, since the session that holds the last may be waiting for it.
        """
        store = open_store(None, persist=False)
        manager = Manager(replace(self.host, pool=Pool(None)), store, Leases(store), self.providers)
        try:
            yield manager._register(await store.create(stored, transcript), provider)
        finally:
            with anyio.CancelScope(shield=True):
                await manager.shut_down()
                await store.close()

    async def shut_down(self) -> None:
        for session in list(self._public):
            session.begin_close()
        for request in self.scheduler.close():
            await request.done.wait()
        for closing in [session.begin_close() for session in self._public]:
            await closing.finish()
        await self.mailbox.finish()
        await self._writing.stop()

    async def _for_other_host(self, handler: handlers.Handler, session_id: str, params: Any) -> Any:
        if not (session := self._open.get(session_id)):
            raise closed_error(session_id)
        return await handler(self, session, params)

    def _keys(self, key: str | None) -> Sequence[str]:
        """The keys of the session that `key` means, as far as they are known yet."""
        if key is None:
            return ()
        if session := self._open.get(key):
            return session.keys
        if not self.scheduler.has_requests(key):
            # Ahead of the caller's request, so that its id and its name come to share one queue.
            self.scheduler.submit(Kind.READ, partial(self._link, key), [key])
        return [key]

    async def _link(self, key: str) -> None:
        """A failure of the store is left for the request behind this one to meet and report."""
        if found := await self._store.find(key):
            self.scheduler.link([each for each in found if each])

    async def _use(self, target: ByKey) -> OpenSession:
        if not (session := self._open.get(target.key)):
            if target.key in self._closed_by_key:
                raise closed_error(target.key)
            session = await self._open_stored(target.key, None, None, False, Callbacks())
        target.on_use(self._public[session])
        return session

    async def _open_stored(
        self,
        key: str,
        given: Provider | None,
        cwd: str | None,
        rebind: Rebind,
        callbacks: Callbacks,
    ) -> OpenSession:
        row = await self._store.get(key)
        while (held := self._open.get(row.stored.record.id)) and held.closing:
            await held.closing.done.wait()
            row = await self._store.get(key)

        def owner_of(snapshot: Snapshot) -> Provider:
            in_use = held.record.provider if held else None
            name, digest = snapshot.provider, snapshot.owner
            return self.providers.to_open(name, digest, given, in_use, bool(rebind))

        def move(stored: Stored) -> Stored:
            if rebind == "same_identity":
                steps.check_identity(stored.record, provider)
            snapshot = steps.moved(stored.record, provider if rebind else None, cwd)
            return Stored(
                snapshot, stored.offered if snapshot.owner == stored.record.owner else None
            )

        provider = owner_of(row.stored.record)
        session = held or self._register(row, provider)
        record, runtime = session.record, session.runtime
        try:
            if move(row.stored) != row.stored:
                await runtime.stop()
                await record.update(move, provider=provider, on_change=callbacks.on_change)
                runtime.forget_offer()
            elif held:
                await record.refresh(owner_of)
            await session.totals.load()
        except BaseException:
            if not held:
                self._discard(session)
            raise
        session.attach(callbacks)  # last, so that a refused call has granted nothing
        return session

    async def _add(
        self,
        stored: Stored,
        transcript: Transcript,
        provider: Provider,
        callbacks: Callbacks,
        prepare: Callable[[OpenSession], Awaitable[None]] | None = None,
    ) -> Session:
        """Save a new record, `prepare` it, and tell `on_change`. All of that, or nothing."""
        check_modes(stored.record.config_options, provider, stored.offered, callbacks.permissions)
        session = self._register(await self._store.create(stored, transcript), provider)
        public, record = self._public[session], session.record
        try:
            if prepare:
                session.attach(replace(callbacks, on_change=None))
                await prepare(session)
            session.attach(callbacks)
            await record.announce(record.snapshot)
        except BaseException:
            self._discard(session)
            with anyio.CancelScope(shield=True):
                await session.runtime.stop()
                await self._store.delete(record.id)
            raise
        return public

    async def _close_before_write(self, session_id: str) -> None:
        """Not if the write is bound to be refused."""
        if session := self._open.get(session_id):
            await session.record.refuse_if_live_elsewhere()
            await session.begin_close(current_request()).done.wait()

    def _register(self, row: Row, provider: Provider) -> OpenSession:
        session = OpenSession(self._shared, row, provider, self._unregister)
        self._public[session] = Session(self, session)
        for key in session.keys:
            self._open[key] = session
        self.set_closed(session.keys, False)
        self.scheduler.link(session.keys)
        return session

    def _unregister(self, session: OpenSession) -> None:
        self._public.pop(session, None)
        for key in session.keys:
            if self._open.get(key) is session:
                del self._open[key]

    def _discard(self, session: OpenSession) -> None:
        session.begin_close(current_request())
        self._unregister(session)

    def _holds_slot(self, keys: set[str]) -> bool:
        return any(self._open[key].runtime.holds_slot for key in keys if key in self._open)

    def _on_idle(self, keys: set[str]) -> None:
        for key in keys:
            if session := self._open.get(key):
                session.runtime.set_idle()


async def _nothing() -> None:
    pass


async def _itself(session: OpenSession) -> OpenSession:
    return session
