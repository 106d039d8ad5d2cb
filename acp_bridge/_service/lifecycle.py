"""Creating, opening, restoring, forking, listing, closing and deleting sessions.

Each method checks its arguments and takes its place in the order before it first waits. What an
HTTP client says of a session's policy is saved in the same transaction as the rest of its call.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import OnLost, Rebind, Snapshot, queue_key, read_record
from acp_bridge._model.types import Message, Permissions, ProviderSession
from acp_bridge._model.usage import Usage
from acp_bridge._model.values import Input, Items, check_id
from acp_bridge._providers.modes import unasking
from acp_bridge._providers.registry import check_same_name
from acp_bridge._runner.change import Keep, Options, RequestedChange
from acp_bridge._runner.listing import list_conversations
from acp_bridge._service.call import Call, IfSlow
from acp_bridge._service.purge import check_purge, purge_session
from acp_bridge._session import fork as forking
from acp_bridge._session.arguments import (
    Callbacks,
    PathLike,
    check_additional_dirs,
    check_cwd,
    check_limit,
    check_name,
    check_on_lost,
    check_rebind,
)
from acp_bridge._session.checkpoints import forget_checkpoints
from acp_bridge._session.history import with_marks_within
from acp_bridge._session.policy import check_modes
from acp_bridge._session.record import call_on_change
from acp_bridge._session.scheduler import Kind, Request, current_request
from acp_bridge._session.state import OpenSession
from acp_bridge._store.errors import LiveElsewhere, not_found
from acp_bridge._store.files import Copy
from acp_bridge._store.rows import Access, HistoryRow, PolicyName, Stored, Transcript
from acp_bridge._util.jobs import in_background

T = TypeVar("T")

_INTERRUPT_SECONDS = 1


class Hooks(NamedTuple):
    """The arguments with which a caller says who decides for a session."""

    callbacks: Callbacks = Callbacks()
    """Python's and the stdio client's, which stay in memory."""
    client_policy: PolicyName | None = None
    """An HTTP client's, which goes into the row."""
    client_answers_forms: bool = False

    @property
    def policy(self) -> Permissions | None:
        return self.client_policy or self.callbacks.permissions

    def applied_to(self, access: Access) -> Access:
        """What is not given stays as it was."""
        return Access(
            permissions=self.client_policy or access.permissions,
            policy_number=access.policy_number + (1 if self.client_policy else 0),
            asks_forms=self.client_answers_forms or access.asks_forms,
        )


class _Contents(NamedTuple):
    """A record that comes back, and what comes with it."""

    draft: Snapshot
    transcript: Transcript
    turns: Sequence[HistoryRow]
    copy: Copy | None = None
    usage: Usage | None = None


class _Messages(Input, title="restore_session"):
    transcript: Items[Message] | None


async def create_session(
    call: Call,
    provider: str | Provider,
    cwd: PathLike,
    name: str | None,
    model: str | None,
    config_options: Options | None,
    additional_dirs: Sequence[PathLike],
    adopt: str | None,
    keep_transcript: bool,
    checkpoints: bool,
    on_lost: OnLost,
    hooks: Hooks,
) -> OpenSession:
    owner = call.sessions.providers.get(provider)
    change = RequestedChange.initial(model, config_options)
    adopt = None if adopt is None else check_id(adopt, "adopt")
    draft = steps.created(owner, check_name(name), adopt, bool(keep_transcript))
    draft = steps.changed(draft, on_lost=check_on_lost(on_lost, keep_transcript))
    draft = change.applied_to(steps.changed(draft, checkpoints=bool(checkpoints)), owner)

    async def create() -> OpenSession:
        home, others = await check_cwd(cwd), await check_additional_dirs(additional_dirs)
        stored = Stored(steps.changed(draft, cwd=home, additional_dirs=others))
        transcript = Transcript([], whole=steps.is_unanswered(draft))
        return await _add(call, stored, transcript, [], owner, hooks)

    return await _queued(call, create, queue_key(draft))


async def fork(
    call: Call,
    at: str | None,
    name: str | None,
    model: str | Keep | None,
    config_options: Options | None,
    provider: str | Provider | None,
    hooks: Hooks,
) -> OpenSession:
    new_id, name = steps.new_id(), check_name(name)
    at = None if at is None else check_id(at, "at")
    change = RequestedChange.checked(model, config_options)
    given = None if provider is None else call.sessions.providers.get(provider)

    async def fork(source: OpenSession) -> OpenSession:
        copy = await forking.copy_record(source, new_id, name, change, given, at)
        return await _add(call, *copy, hooks, partial(forking.copy_conversation, source))

    return await call.run(fork, new_key=name or new_id)


async def open_session(
    call: Call,
    provider: str | Provider | None,
    cwd: PathLike | None,
    rebind: Rebind,
    hooks: Hooks,
    same_name: bool = False,
) -> OpenSession:
    """With `same_name`, a provider of another name is no owner, however alike the two are."""
    sessions, rebind = call.sessions, check_rebind(rebind)
    given = None if provider is None else sessions.providers.get(provider)
    may_move = bool(rebind) or cwd is not None or given is not None
    # Naming what the session already has moves nothing, and so need not wait for its turns. New
    # callbacks still do, unless they come from inside one.
    if not rebind and _is_known_to_be_in(call, cwd):
        is_inside = sessions.scheduler.is_inside(call.queue_key)
        if is_inside or hooks == Hooks():
            may_move, cwd = False, None

    async def open_() -> OpenSession:
        new_cwd = None if cwd is None else await check_cwd(cwd)
        record = (await sessions.store.get(call.key)).stored.record
        call.check_queue(queue_key(record))
        if same_name and given and not rebind:
            check_same_name(record.provider, given)
        here = partial(_open, call, record.id, given, new_cwd, rebind, hooks)
        return await call.at_server(record.id, here)

    return await _queued(call, open_, call.queue_key, Kind.BARRIER if may_move else None)


async def restore_session(
    call: Call,
    snapshot: Snapshot | Mapping[str, Any] | str | bytes,
    provider: str | Provider | None,
    cwd: PathLike | None,
    name: str | None,
    rebind: Rebind,
    replace: bool,
    fork: bool,
    transcript: Sequence[Message] | None,
    hooks: Hooks,
) -> OpenSession:
    saved = read_record(snapshot, "The snapshot")
    messages = _Messages(transcript=transcript).transcript
    if replace and fork:
        raise BridgeError("invalid_argument", "Give replace=True or fork=True, not both.")
    draft, owner = _draft(call, saved, provider, name, rebind, fork)

    is_of_other_turns = False

    async def contents() -> _Contents:
        nonlocal is_of_other_turns
        store = call.sessions.store
        if messages is None:
            now = await call.sessions.peek(saved.id)
            is_of_other_turns = bool(now and steps.was_rewound_since(now, saved))
            found, turns = await store.whole_history(saved.id)
            if now and (now.provider_session_id, now.cut) != (saved.provider_session_id, saved.cut):
                turns = with_marks_within(turns, None)  # They may be on another branch.
            is_new = steps.is_unanswered(saved) and not found.messages
            said = Transcript(found.messages, found.whole or is_new)
        else:
            said, turns = Transcript(list(messages), whole=True), []
        index = await store.file_index(saved.id) if replace else None
        return _Contents(draft, said, turns, await store.copy(saved.id, index) if index else None)

    session = await _bring_back(call, saved, draft, cwd, owner, hooks, contents, replace)
    if is_of_other_turns:
        session.runtime.warn(
            "The stored session was rewound after this snapshot was taken. The agent goes on from "
            "the snapshot, and so knows other turns than the history has."
        )
    return session


async def import_session(
    call: Call,
    data: bytes,
    provider: str | Provider | None,
    cwd: PathLike | None,
    name: str | None,
    rebind: Rebind,
    replace: bool,
    hooks: Hooks,
) -> OpenSession:
    from acp_bridge._session.archive import snapshot_in, unpack  # zipfile is slow to import.

    saved = snapshot_in(data)
    draft, owner = _draft(call, saved, provider, name, rebind, fork=False)
    # Whoever made the archive must not decide what the agent may do here.
    may_write = hooks.policy in ("write", "all")
    dropped = {} if may_write else unasking(draft.config_options, owner, None)
    draft = RequestedChange.initial(None, dict.fromkeys(dropped)).applied_to(draft, owner)

    async def contents() -> _Contents:
        archive = await run_sync(unpack, data, call.sessions.host.limits.conversation_bytes)
        copy = await run_sync(archive.copy_for, owner)
        own_id = copy.index.conversation if copy else None
        record = steps.imported(draft, own_id, len(archive.transcript.messages))
        # A mark in any other conversation would bring that one into the session.
        turns = await run_sync(with_marks_within, archive.turns, record if copy else None)
        return _Contents(record, archive.transcript, turns, copy, archive.usage)

    session = await _bring_back(call, saved, draft, cwd, owner, hooks, contents, replace)
    if steps.is_unanswered(session.record.snapshot) and not steps.is_unanswered(saved):
        session.runtime.warn(
            f"The archive has none of {owner.name}'s own files, so it starts anew and is given the "
            "transcript."
        )
    for config_id, value in dropped.items():
        session.runtime.warn(
            f"The archive's {quote(value)} for {quote(config_id)} was dropped, since the agent "
            'would act without asking. Choose it again, or import with permissions="write".'
        )
    return session


def replaced_id(arguments: Mapping[str, Any]) -> str:
    """The session that a restore or an import would replace. Empty for any other call."""
    if not arguments.get("replace"):
        return ""
    if "snapshot" in arguments:
        return read_record(arguments["snapshot"], "The snapshot").id
    from acp_bridge._session.archive import snapshot_in  # zipfile is slow to import.

    return snapshot_in(arguments["data"]).id


async def snapshot(call: Call) -> Snapshot:
    """Without opening the session, which would need its provider."""

    async def read() -> Snapshot:
        record = await call.sessions.peek(call.key)
        if not record:
            raise not_found(call.key)
        return record

    return await _queued(call, read, call.queue_key)


async def list_sessions(call: Call, limit: int | None, after: str | None) -> list[Snapshot]:
    """Waits for earlier changes, and then reads without holding up any session."""
    after = None if after is None else check_id(after, "after")
    limit, scheduler = check_limit(limit), call.sessions.scheduler
    # A callback's own change is one of those, and two callbacks could wait for each other.
    keys = [] if scheduler.is_called_back() else scheduler.busy_keys()
    markers = [scheduler.submit(Kind.STATUS, anyio.lowlevel.checkpoint, key) for key in keys]

    async def read() -> list[Snapshot]:
        for marker in markers:
            await marker.done.wait()
        return await call.sessions.store.records(after=after, limit=limit)

    return await _queued(call, read, steps.new_id())


async def provider_sessions(
    call: Call, provider: str | Provider, cwd: PathLike | None
) -> list[ProviderSession]:
    asked = call.sessions.providers.get(provider)

    async def ask() -> list[ProviderSession]:
        directory = None if cwd is None else await check_cwd(cwd)
        return await list_conversations(call.sessions.host, asked, directory)

    return await _queued(call, ask, steps.new_id())


async def close(call: Call, interrupt: bool) -> None:
    """Runs to its end even if the caller is cancelled. A callback's call does not wait."""
    sessions = call.sessions
    waits = not sessions.scheduler.is_called_back(call.queue_key)

    def begin(session: OpenSession, by: Request[Any]) -> None:
        if isinstance(call.target, str) and not call.caller.is_http:
            sessions.set_closed(session.keys, True)
        session.begin_close(by)

    async def close(session: OpenSession) -> None:
        if call.caller.is_http:
            await session.record.update(edit_access=_closed)
        begin(session, current_request())
        if waits and session.closing:
            await session.closing.done.wait()

    async def cut_short() -> None:
        """An earlier change, such as a start that has stalled, gets only a moment."""
        with anyio.move_on_after(_INTERRUPT_SECONDS):
            await request.done.wait()
        session = sessions.opened(call.key)
        if session and not request.started and not request.done.is_set():
            begin(session, request)

    kind = Kind.STATUS if interrupt else None
    try:
        request = call.place(call.or_at_server(close), kind, blocks_submit=True)
        if interrupt and not request.started:
            in_background(sessions.host.tasks, cut_short)
        await request.finish()
    except BridgeError as error:
        if error.kind != "session_closed":
            raise
        session = sessions.opened(call.key) if isinstance(call.target, str) else call.target
        if waits and session and session.closing:
            await session.closing.finish()


async def delete_session(call: Call, purge: bool) -> None:
    if not isinstance(purge, bool):
        raise BridgeError("invalid_argument", "purge must be True or False.")
    sessions, store = call.sessions, call.sessions.store

    async def delete() -> None:
        found = await store.find(call.key)
        if not found:
            raise not_found(call.key)
        session_id, name = found
        call.check_queue(name or session_id)
        session = sessions.opened(session_id)
        used = (
            [session.record.provider, *session.runtime.providers_used.values()] if session else []
        )

        async def remove() -> None:
            # The record goes last, so that a purge which has failed can be repeated.
            if purge:
                await purge_session(sessions, session_id, used)
            await store.delete(session_id)

        if purge:
            await check_purge(sessions, session_id, used)
        await _once_freed(call, session_id, remove)
        await forget_checkpoints(sessions.host, session_id, purge=purge)
        sessions.set_closed([session_id, name or session_id], False)

    await _queued(call, delete, call.queue_key, blocks_submit=True)


async def _queued(
    call: Call, work: Callable[[], Awaitable[T]], key: str, kind: Kind | None = None, **options: Any
) -> T:
    """For work that needs a place in a session's order, but not the open session."""
    scheduler = call.sessions.scheduler
    return await scheduler.submit(kind or call.method.place, work, key, **options).result()


def _is_known_to_be_in(call: Call, cwd: PathLike | None) -> bool:
    """Whether the session is open, with this directory if one is given."""
    session = call.sessions.opened(call.key)
    if not session or (call.caller.is_http and not session.record.held):
        return False
    return cwd in (None, session.record.snapshot.cwd)


def _closed(access: Access) -> Access:
    """The right to write ends with the close. A narrower policy holds until another is given."""
    policy = None if access.permissions in ("write", "all") else access.permissions
    return Access(policy, access.policy_number, closed=True)


async def _add(
    call: Call,
    stored: Stored,
    transcript: Transcript,
    turns: Sequence[HistoryRow],
    provider: Provider,
    hooks: Hooks,
    prepare: Callable[[OpenSession], Awaitable[None]] | None = None,
) -> OpenSession:
    """Save a new session, `prepare` it, and tell `on_change`. All of that, or nothing."""
    sessions = call.sessions
    check_modes(stored.record.config_options, provider, stored.offered, hooks.policy)
    row = await sessions.store.create(stored, transcript, hooks.applied_to(Access()), turns=turns)
    session = sessions.register(row, provider)
    try:
        if prepare:
            session.attach(replace(hooks.callbacks, on_change=None))
            await prepare(session)
        session.attach(hooks.callbacks)
        await session.record.announce(session.record.snapshot)
    except BaseException:
        sessions.discard(session)
        with anyio.CancelScope(shield=True):
            await session.runtime.stop()
            await sessions.store.delete(session.record.id)
        raise
    return call.opened(session)


async def _open(
    call: Call,
    session_id: str,
    given: Provider | None,
    cwd: str | None,
    rebind: Rebind,
    hooks: Hooks,
) -> OpenSession:
    sessions = call.sessions
    while True:
        held = await sessions.current(session_id, keep_provider=True)
        row = await sessions.store.get(session_id)
        if held is sessions.opened(session_id) and not (held and held.closing):
            break

    def owner_of(snapshot: Snapshot) -> Provider:
        in_use = held.record.provider if held else None
        name, digest = snapshot.provider, snapshot.owner
        return sessions.providers.to_open(name, digest, given, in_use, bool(rebind))

    def move(stored: Stored) -> Stored:
        if rebind == "same_identity":
            steps.check_identity(stored.record, provider)
        moved = steps.moved(stored.record, provider if rebind else None, cwd)
        return Stored(moved, stored.offered if moved.owner == stored.record.owner else None)

    def opened(access: Access) -> Access:
        return hooks.applied_to(access) if call.caller.is_http else access

    provider = owner_of(row.stored.record)
    session = held or sessions.register(row, provider)
    record, on_change = session.record, hooks.callbacks.on_change
    try:
        if move(row.stored) != row.stored:
            await session.runtime.stop()
            await record.update(move, edit_access=opened, provider=provider, on_change=on_change)
            session.runtime.forget_offer()
        elif opened(row.access) != row.access:
            await _save_access(session, opened, provider)
        elif held:
            await record.refresh(owner_of)
        if not held:
            await session.checkpoints.try_to_settle()
    except BaseException:
        if not held:
            sessions.discard(session)
        raise
    session.attach(hooks.callbacks)  # Last, so that a refused call has granted nothing.
    return call.opened(session)


async def _save_access(
    session: OpenSession, edit: Callable[[Access], Access], provider: Provider
) -> None:
    """A holder that is no server keeps the policy from changing, but not from being repeated."""
    try:
        await session.record.update(edit_access=edit, provider=provider)
    except LiveElsewhere:
        await session.record.refresh()
        access = session.record.access
        if edit(access)._replace(policy_number=access.policy_number) != access:
            raise


def _draft(
    call: Call,
    saved: Snapshot,
    provider: str | Provider | None,
    name: str | None,
    rebind: Rebind,
    fork: bool,
) -> tuple[Snapshot, Provider]:
    """What the caller's arguments make of a record that comes back, and its provider."""
    providers, rebind = call.sessions.providers, check_rebind(rebind)
    given = None if provider is None else providers.get(provider)
    owner = providers.to_open(saved.provider, saved.owner, given, None, bool(rebind))
    if rebind == "same_identity":
        steps.check_identity(saved, owner)
    draft = steps.moved(saved, owner if rebind else None, None)
    if fork:
        draft = steps.forked(draft, owner, steps.new_id(), None)
    return steps.changed(draft, name=check_name(name) or draft.name), owner


async def _bring_back(
    call: Call,
    saved: Snapshot,
    draft: Snapshot,
    cwd: PathLike | None,
    provider: Provider,
    hooks: Hooks,
    read_contents: Callable[[], Awaitable[_Contents]],
    overwrite: bool,
) -> OpenSession:
    """`draft` is what the caller's arguments make of the snapshot `saved`."""
    sessions, store = call.sessions, call.sessions.store

    async def bring_back() -> OpenSession:
        given, transcript, turns, copy, usage = await read_contents()
        record = steps.changed(
            given,
            cwd=given.cwd if cwd is None else await check_cwd(cwd),
            history_start=min(given.history_start, len(transcript.messages)),
        )
        # All that can fail goes first, since what is overwritten cannot be brought back.
        await store.check_free(record, replace=overwrite)
        if record != saved and hooks.callbacks.on_change:
            await call_on_change(hooks.callbacks.on_change, record, provider)
        access = hooks.applied_to(Access())
        create = partial(
            store.create, Stored(record), transcript, access, turns=turns, usage=usage, copy=copy
        )
        if overwrite:
            row = await _once_freed(call, record.id, partial(create, replace=True))
        else:
            row = await create()
        session = sessions.register(row, provider)
        session.attach(hooks.callbacks)
        return call.opened(session)

    new_key = sessions.restoring[draft.id] = queue_key(draft)
    try:
        if not overwrite:
            return await _queued(call, bring_back, queue_key(saved), new_key=new_key)
        return await _queued(
            call,
            bring_back,
            call.queue_key,
            Kind.BARRIER,
            new_key=new_key,
            resets_choices=True,
            blocks_submit=True,
        )
    finally:
        sessions.restoring.pop(draft.id, None)


async def _once_freed(call: Call, session_id: str, write: Callable[[], Awaitable[T]]) -> T:
    """Close the session, and then make a write that removes its row."""

    check_free = partial(call.sessions.store.check_unleased, session_id)
    suspend = call.sent_as("suspend", repeatable=True)
    while True:
        if call.caller.is_http:
            await suspend.at_holder(session_id, check_free, {}, IfSlow.LET_PASS)
        try:
            session = call.sessions.opened(session_id)
            if session:
                await check_free()  # It is not closed for a write that is bound to be refused.
                await session.begin_close(current_request()).done.wait()
            return await write()
        except LiveElsewhere:
            if not call.caller.is_http:
                raise
