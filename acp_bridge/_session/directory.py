"""Making, opening, forking and deleting sessions, with one object for each id."""

import os
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import anyio
from anyio.to_thread import run_sync

from acp_bridge._errors import BridgeError, quote
from acp_bridge._providers.provider import Provider, agent_of, digest_of, owner_mismatch
from acp_bridge._session.choices import Wish, check_id
from acp_bridge._session.handle import Callbacks, Handle
from acp_bridge._session.host import Host
from acp_bridge._session.keeper import Keeper
from acp_bridge._session.runner import Runner
from acp_bridge._session.session import Session
from acp_bridge._store.record import Snapshot
from acp_bridge._store.tables import Stored
from acp_bridge._types import Message
from acp_bridge._values import FrozenDict

PathLike = str | os.PathLike[str]


class Directory:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._open: dict[str, Session] = {}

    async def add(
        self,
        stored: Stored,
        provider: Provider,
        callbacks: Callbacks,
        messages: Sequence[Message] | None = None,
        *,
        replace: bool = False,
        known: Snapshot | None = None,
        start: bool = False,
    ) -> Session:
        """Save a new record. If asked to, also start it. All of that, or nothing.

        `known` is a record that the caller has already, and need not be told of.
        """
        record, store = stored.record, self._host.store
        if replace and (old := self._open.get(record.id)):
            await store.run(lambda tables: tables.check_free(record, replace=True))
            await old.close()
        await store.run(lambda tables: tables.insert(stored, messages, replace=replace))
        session = self._session(stored, provider)
        runner = session._runner
        try:
            Callbacks(callbacks.permissions, None, callbacks.on_elicitation).attach_to(runner)
            if start:
                await session._handle.between_turns("fork", runner.warm_up)
            callbacks.attach_to(runner)
            if runner.keeper.record != known:
                await runner.keeper.announce(runner.keeper.record)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await (session.close() if replace else self.delete(record.id))
            raise
        return session

    async def open(
        self,
        id_or_name: str,
        given: Provider | None,
        cwd: str | None,
        rebind: bool,
        callbacks: Callbacks,
    ) -> Session:
        store = self._host.store
        while True:
            stored = await store.run(lambda tables: tables.read(tables.find(id_or_name)))
            session = self._open.get(stored.record.id)
            if not session or not session._handle.closing:
                break
            await session._handle.closing.done.wait()
        provider = self.owner(stored.record, given, rebind, session)
        is_new, session = session is None, session or self._session(stored, provider)
        runner, keeper = session._runner, session._keeper

        def move(stored: Stored) -> Stored:
            record = moved(stored.record, provider, cwd, rebind)
            return (
                stored._replace(record=record)
                if record.owner == stored.record.owner
                else Stored(record)
            )

        async def stop_and_move() -> None:
            await runner.stop()
            await keeper.update(move, provider=provider)
            runner.last_offered = None

        try:
            callbacks.attach_to(runner)
            if move(stored) != stored:
                await session._handle.between_turns("open_session", stop_and_move)
            elif not is_new and not keeper.writing.held_by_caller:
                await keeper.refresh(provider)
        except BaseException:
            if is_new:
                await session.close()
            raise
        return session

    def owner(
        self, record: Snapshot, given: Provider | None, rebind: bool, session: Session | None = None
    ) -> Provider:
        """The provider to open a record with, once it is known to be the right one."""
        providers = self._host.providers
        if not given and not rebind:
            held = session._keeper.provider if session else None
            return providers.owner_of(record.provider, record.owner, held)
        provider = given or providers.get(record.provider)
        if not rebind and digest_of(provider) != record.owner:
            raise owner_mismatch(record.provider)
        return provider

    async def fork(
        self,
        source: Runner,
        name: str | None,
        wish: Wish,
        provider: Provider | None,
        callbacks: Callbacks,
    ) -> Session:
        """The caller holds the source's `activity`, so its conversation stands still."""
        await source.keeper.refresh()
        record, offered, _ = source.keeper.stored
        provider = provider or source.keeper.provider
        messages = await self._host.store.run(lambda tables: tables.messages(record.id))
        if agent_of(provider) != agent_of(source.keeper.provider):
            record, offered = record._with(model=None, config_options=FrozenDict()), None
        copy = wish.applied_to(forked(record, provider, name), provider, offered)
        if copy.conversation == "new" and record.conversation != "new" and not messages:
            raise BridgeError(
                "unsupported",
                f"{provider.name} cannot take over this conversation, which has no transcript. "
                "Fork without a provider, or create a session.",
            )
        # The provider must make its copy now, before the source's next turn.
        start = copy.conversation == "borrowed"
        return await self.add(Stored(copy, offered), provider, callbacks, messages, start=start)

    async def delete(self, id_or_name: str) -> None:
        session_id = await self._host.store.run(lambda tables: tables.find(id_or_name))
        if session := self._open.get(session_id):
            await session.close()
        await self._host.store.run(lambda tables: tables.delete(session_id))

    async def close_all(self) -> None:
        for closing in [session._handle.begin_close() for session in self._open.values()]:
            await closing.finish()

    def _session(self, stored: Stored, provider: Provider) -> Session:
        if session := self._open.get(stored.record.id):  # opened while it was being saved
            return session
        runner = Runner(self._host, Keeper(self._host, stored, provider))
        handle = Handle(runner, partial(self._open.pop, stored.record.id))
        session = self._open[stored.record.id] = Session(handle, self.fork)
        return session


def new_id() -> str:
    return uuid.uuid4().hex


def check_name(name: str | None) -> str | None:
    return None if name is None else check_id(name, "A session's name")


async def check_cwd(cwd: PathLike) -> str:
    path = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
    if not isinstance(path, str) or not path:
        raise BridgeError("invalid_argument", "cwd must be the path of a directory.")
    if "\0" in path or path != path.encode(errors="replace").decode():
        raise BridgeError("invalid_argument", f"cwd {quote(path)} is not valid text. Rename it.")
    real = await run_sync(
        lambda: os.path.isdir(full := os.path.expanduser(path)) and os.path.realpath(full)
    )
    if not real:
        message = f"cwd {quote(path)} is not a directory. Create it, or give another."
        raise BridgeError("invalid_argument", message)
    return real


def moved(record: Snapshot, provider: Provider, cwd: str | None, rebind: bool) -> Snapshot:
    """The record under `provider`, which the caller has checked or asked to rebind to."""
    if (digest := digest_of(provider)) != record.owner:
        record = record._with(owner=digest, system_prompt_sent=False)
    return record._with(
        provider=provider.name if rebind else record.provider, cwd=cwd or record.cwd
    )


def forked(record: Snapshot, provider: Provider, name: str | None) -> Snapshot:
    same_owner = digest_of(provider) == record.owner
    if same_owner and record.conversation != "new":
        record = record._with(conversation="borrowed")
    else:
        record = record._without_conversation()
    return record._with(
        id=new_id(),
        name=check_name(name),
        provider=provider.name,
        owner=digest_of(provider),
        created_at=datetime.now(UTC),
        forked_from=record.id,
    )
