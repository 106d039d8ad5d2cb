"""Making, opening, forking and deleting sessions, with one object for each id."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge._providers.identity import agent_of
from acp_bridge._providers.provider import Provider
from acp_bridge._session.callbacks import Callbacks
from acp_bridge._session.choices import Wish
from acp_bridge._session.handle import Handle, Readers
from acp_bridge._session.host import Host
from acp_bridge._session.keeper import Keeper
from acp_bridge._session.records import forked, moved, still_forkable
from acp_bridge._session.runner import Runner
from acp_bridge._session.session import Session
from acp_bridge._store.record import Snapshot
from acp_bridge._store.tables import Stored, Transcript
from acp_bridge._values import FrozenDict


class Directory:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._open: dict[str, Session] = {}
        self._readers: Readers = {}

    async def add(
        self,
        stored: Stored,
        provider: Provider,
        callbacks: Callbacks,
        transcript: Transcript,
        prepare: Callable[[Handle], Awaitable[None]] | None = None,
    ) -> Session:
        """Save a new record, `prepare` it, and tell `on_change`. All of that, or nothing."""
        await self._store.run(lambda tables: tables.insert(stored, transcript, replace=False))
        session = self._session(stored, provider)
        runner = session._handle.runner
        try:
            if prepare:
                with replace(callbacks, on_change=None).attached_to(runner):
                    await prepare(session._handle)
            with callbacks.attached_to(runner):
                await runner.keeper.announce(runner.keeper.record)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self.delete(session.id)
            raise
        return session

    async def restore(
        self,
        record: Snapshot,
        provider: Provider,
        callbacks: Callbacks,
        transcript: Transcript,
        *,
        overwrite: bool,
        is_news: bool,
    ) -> Session:
        """All that can fail goes first, since what is overwritten cannot be brought back."""
        stored = Stored(record)
        await self._store.run(lambda tables: tables.check_free(record, replace=overwrite))
        if is_news:
            await Keeper(self._host, stored, provider, callbacks.on_change).announce(record)
        if overwrite:
            await self._close(record.id, "restore_session")
        await self._store.run(lambda tables: tables.insert(stored, transcript, replace=overwrite))
        session = self._session(stored, provider)
        with callbacks.attached_to(session._handle.runner):
            await session._keeper.refresh(lambda record: provider)  # if it was opened meanwhile
        return session

    async def open(
        self,
        id_or_name: str,
        given: Provider | None,
        cwd: str | None,
        rebind: bool,
        callbacks: Callbacks,
    ) -> Session:
        while True:
            stored = await self._store.run(lambda tables: tables.read(tables.find(id_or_name)))
            session = self._open.get(stored.record.id)
            if not session or not session._handle.closing:
                break
            await session._handle.closing.done.wait()

        def owner(record: Snapshot) -> Provider:
            # Asked again after each wait, in which a switch may have changed the answer.
            held = session._keeper.provider if session else None
            return self._host.providers.to_open(record.provider, record.owner, given, held, rebind)

        is_new, session = not session, session or self._session(stored, owner(stored.record))
        handle, keeper = session._handle, session._keeper

        async def move() -> None:
            record = (await self._store.run(lambda tables: tables.read(keeper.id))).record
            provider = owner(record)
            await handle.runner.stop()
            await keeper.update(
                partial(_moved, provider if rebind else None, cwd), provider=provider
            )
            handle.runner.last_offered = None

        try:
            with callbacks.attached_to(handle.runner):
                if _moved(owner(stored.record) if rebind else None, cwd, stored) != stored:
                    await handle.result(handle.between_turns("open_session", move))
                elif not is_new and not keeper.writing.held_by_caller:
                    await keeper.refresh(owner)
        except BaseException:
            if is_new:
                await session.close()
            raise
        return session

    async def fork(
        self,
        source: Runner,
        chosen: Snapshot,
        name: str | None,
        wish: Wish,
        provider: Provider | None,
        callbacks: Callbacks,
    ) -> Session:
        """The caller holds the source's `activity`, so its conversation stands still."""
        keeper = source.keeper
        record, offered, provider = (
            keeper.record,
            keeper.stored.offered,
            provider or keeper.provider,
        )
        transcript = await self._store.run(lambda tables: tables.transcript(record.id))
        had_conversation = record.conversation != "new"
        record = await self._store.run(partial(still_forkable, record))
        if agent_of(provider) == agent_of(keeper.provider):
            record = record._with(model=chosen.model, config_options=chosen.config_options)
        else:
            record, offered = record._with(model=None, config_options=FrozenDict()), None
        copy = wish.applied_to(forked(record, provider, name), provider, offered)
        if had_conversation and copy.conversation == "new" and not transcript.messages:
            raise BridgeError(
                "unsupported",
                f"{provider.name} cannot take over this conversation, which has no transcript. "
                "Fork without a provider, or create a session.",
            )

        async def copy_now(fork: Handle) -> None:
            if copy.conversation == "borrowed":  # before the source's next turn
                await fork.result(fork.between_turns("fork", fork.runner.warm_up))

        return await self.add(Stored(copy, offered), provider, callbacks, transcript, copy_now)

    async def delete(self, id_or_name: str) -> None:
        session_id = await self._store.run(lambda tables: tables.find(id_or_name))
        await self._close(session_id, "delete_session")
        await self._store.run(lambda tables: tables.delete(session_id))

    async def close_all(self) -> None:
        for closing in [session._handle.begin_close() for session in self._open.values()]:
            await closing.finish()

    async def _close(self, session_id: str, name: str) -> None:
        """Ahead of a write to the record, and so not if that is bound to be refused."""
        if session := self._open.get(session_id):
            session._handle.refuse_own_work(name)
            await session._keeper.refuse_if_live_elsewhere()
            await session.close()

    def _session(self, stored: Stored, provider: Provider) -> Session:
        session_id = stored.record.id
        if session_id not in self._open:  # it may have been opened while it was being saved
            runner = Runner(self._host, Keeper(self._host, stored, provider))
            handle = Handle(runner, self._readers, partial(self._open.pop, session_id))
            self._open[session_id] = Session(handle, self.fork)
        return self._open[session_id]


def _moved(rebind_to: Provider | None, cwd: str | None, stored: Stored) -> Stored:
    record = moved(stored.record, rebind_to, cwd)
    return stored._replace(record=record) if record.owner == stored.record.owner else Stored(record)
