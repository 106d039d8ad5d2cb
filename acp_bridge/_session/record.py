"""One session's row, kept the same in memory, in the store and with `on_change`.

Memory is valid only under the lease, and taking the lease reads the row. Without the lease the row
is only the last one seen, so each write then reads it again.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import reduce
from typing import NamedTuple

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot, new_id
from acp_bridge._model.types import Message
from acp_bridge._model.usage import Usage, added, total
from acp_bridge._providers.registry import Registry
from acp_bridge._session.arguments import OnChange
from acp_bridge._store.files import FileChanges
from acp_bridge._store.leases import HeldLease, Leases
from acp_bridge._store.rows import Access, HistoryRow, Lease, Row, Stored, Transcript, Update
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.jobs import maybe_await

logger = logging.getLogger("acp_bridge")

Edit = Callable[[Stored], Stored]
"""Is given what the store now holds, and may be asked again if another host wrote meanwhile."""

_announcements: ContextVar[tuple[object, ...]] = ContextVar("acp_bridge_on_change", default=())


def as_it_is(stored: Stored) -> Stored:
    return stored


class Ended(BridgeError):
    """The `session_closed` for a session that a client has closed or replaced on another host."""


class Closed(Ended):
    """It was closed, so its log is whole."""


class _FinishedTurn(NamedTuple):
    """A turn that has yet to be saved."""

    update_id: str
    edit: Edit
    messages: Sequence[Message]
    usage: Usage | None
    row: HistoryRow
    position: int
    """The length of the transcript before it."""
    files: FileChanges | None = None
    """Saved with it, unless a flush brings others."""


class Record:
    """Owns the session's row, its provider and its lease. Nothing else writes them.

    Args:
        is_served: Whether this host serves HTTP, and so heeds what clients did on other replicas.
        on_change: Gives the caller's callback of that name, as it is at the moment.
    """

    def __init__(
        self,
        store: SqlStore,
        leases: Leases,
        providers: Registry,
        row: Row,
        provider: Provider,
        is_served: Callable[[], bool],
        on_change: Callable[[], OnChange | None],
    ) -> None:
        self.id = row.stored.record.id
        self.provider = provider
        self.owes_announcement = False
        self._row = row
        self._store = store
        self._leases = leases
        self._providers = providers
        self._is_served = is_served
        self._on_change = on_change
        self._on_lease: list[Callable[[], None]] = []
        self._on_access: Callable[[], None] = lambda: None
        self._lock = anyio.Lock(fast_acquire=True)
        self._lease: HeldLease | None = None
        self._lease_users = 0
        self._is_stale = False  # After a write has failed, the row is read again.
        self._unsaved: _FinishedTurn | None = None
        self._late_usage: list[Usage] = []
        """What was used between turns, until it is saved. Never changed in place."""
        self._announcement: object = None

    @property
    def stored(self) -> Stored:
        return self._row.stored

    @property
    def snapshot(self) -> Snapshot:
        return self._row.stored.record

    @property
    def access(self) -> Access:
        return self._row.access

    @property
    def messages(self) -> int:
        """The length of the transcript."""
        return self._row.messages

    @property
    def usage(self) -> Usage:
        usage, unsaved = reduce(added, self._late_usage, self._row.usage), self._unsaved
        return added(usage, unsaved.usage) if unsaved and unsaved.usage else usage

    @property
    def has_unsaved_turn(self) -> bool:
        return self._unsaved is not None

    @property
    def held(self) -> Lease | None:
        """The lease to write with. None if there is none, or if it is lost."""
        held = self._lease
        return held.lease if held and not held.is_lost else None

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` at which the lease is lost, unless it is renewed."""
        held = self._lease
        return held.deadline if held else math.inf

    @property
    def has_lost_lease(self) -> bool:
        return bool(self._lease and self._lease.is_lost)

    @property
    def in_on_change(self) -> bool:
        """Whether the running code was called by `on_change`, which a write would wait for."""
        return self._announcement in _announcements.get()

    def on_lease(self, callback: Callable[[], None]) -> None:
        """Have it called when the lease is taken, renewed, lost or released."""
        self._on_lease.append(callback)

    def on_access(self, callback: Callable[[], None]) -> None:
        """Have it called when `access` has changed."""
        self._on_access = callback

    def owner_of(self, snapshot: Snapshot) -> Provider:
        """Our provider, unless another host has since switched the session to a different one."""
        return self._providers.owner_of(snapshot.provider, snapshot.owner, self.provider)

    async def transcript(self, start: int = 0, chars: int | None = None) -> Transcript:
        await self.flush()
        return await self._store.transcript(self.id, start=start, chars=chars)

    async def history(
        self, after: str | None, limit: int | None
    ) -> list[tuple[HistoryRow, list[Message]]]:
        await self.flush()
        return await self._store.history(self.id, after=after, limit=limit)

    async def history_rows(
        self, *, after: str | None = None, first_message: int = 0
    ) -> list[HistoryRow]:
        await self.flush()
        return await self._store.history_rows(self.id, after=after, first_message=first_message)

    async def history_row(self, turn_id: str) -> HistoryRow:
        await self.flush()
        return await self._store.history_row(self.id, turn_id)

    async def whole_history(self) -> tuple[Transcript, list[HistoryRow]]:
        await self.flush()
        return await self._store.whole_history(self.id)

    async def row_of(self, other_id: str) -> Row | None:
        """Another session's, if it is in this store."""
        try:
            return await self._store.get(other_id)
        except BridgeError as error:
            if error.kind not in ("session_not_found", "record_damaged"):
                raise
            return None

    async def refresh(self, owner_of: Callable[[Snapshot], Provider] | None = None) -> None:
        """Take in what other hosts have written."""
        if not self.in_on_change:
            async with self._lock:
                row = await self._read()
                self.provider = (owner_of or self.owner_of)(row.stored.record)
                self._show(row)

    def check_not_ended(self, incarnation: str, closed: bool) -> None:
        """Given what the store now says, raise if a client has ended what this object is for."""
        if not self._is_served():
            return
        advice = "Open it again with open_session."
        if incarnation != self._row.incarnation:
            raise Ended("session_closed", f"Session {self.id} was replaced meanwhile. {advice}")
        if closed and not self.access.closed:
            raise Closed("session_closed", f"Session {self.id} was closed meanwhile. {advice}")

    async def update(
        self,
        edit: Edit = as_it_is,
        *,
        edit_access: Callable[[Access], Access] = lambda access: access,
        provider: Provider | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        """Write, tell `on_change`, and only then show the change. If that raises, undo it.

        Once the write has begun, cancelling does not stop it.
        """

        def change(row: Row) -> Update:
            return Update(new_id(), edit(row.stored), edit_access(row.access))

        def undo(row: Row) -> Update:
            stored = before.stored if row.stored == after.stored else row.stored
            access = before.access if row.access == after.access else row.access
            return Update(new_id(), stored, access)

        async with self._lock:
            before, after = await self._commit(await self._latest(), change)
            with anyio.CancelScope(shield=True):
                try:
                    owner = provider or self.owner_of(after.stored.record)
                    if after.stored.record != self.snapshot or self.owes_announcement:
                        await self.announce(after.stored.record, on_change)
                except Exception:
                    await self._commit(after, undo)
                    raise
                self.provider = owner
                self._show(after)

    async def ensure(self, edit: Edit) -> None:
        """As `update` under the lease, at no cost if there is nothing to write or to tell."""
        if self.owes_announcement or self._is_stale or edit(self.stored) != self.stored:
            await self.update(edit)

    async def undo_turns(self, first: HistoryRow | None, snapshot: Snapshot) -> None:
        """Call it under the lease. `on_change` is told first, since this cannot be undone."""

        def change(row: Row) -> Update:
            if row.stored.record != self.snapshot:
                message = f"Session {self.id} has changed meanwhile. Try again."
                raise BridgeError("session_busy", message, retryable=True)
            stored = Stored(snapshot, row.stored.offered)
            return Update(new_id(), stored, row.access, undo_from=first)

        async with self._lock:
            try:
                await self.announce(snapshot)
                _, after = await self._commit(await self._latest(), change)
            except Exception:
                self.owes_announcement = True
                raise
            self._show(after)

    async def add_usage(self, usage: Usage) -> None:
        """For a side question, which is no turn and does not have the lease."""
        async with self._lock:
            self._row = self._row._replace(usage=await self._store.add_usage(self.id, usage))

    def add_late_usage(self, usage: Usage) -> None:
        """It belongs to no turn. It shows at once, and `save_late_usage` saves it."""
        self._late_usage = [*self._late_usage, usage]

    async def save_late_usage(self) -> None:
        if not self._late_usage:
            return
        async with self._lock:
            saving = self._late_usage
            if saving:
                usage = await self._store.add_usage(self.id, total(saving))
                self._row = self._row._replace(usage=usage)
                self._late_usage = self._late_usage[len(saving) :]

    def add_turn(
        self, edit: Edit, messages: Sequence[Message], usage: Usage | None, row: HistoryRow
    ) -> None:
        """Note what has happened, which cannot be undone. The next `flush` saves it."""
        if not self.has_lost_lease:  # A host that has lost its lease writes nothing more.
            self._unsaved = _FinishedTurn(new_id(), edit, messages, usage, row, self.messages)

    def amend_turn(self, row: HistoryRow) -> None:
        """Replace the last turn's row in the history, with the next `flush`."""
        if self._unsaved:
            self._unsaved = self._unsaved._replace(row=row)
        else:
            self.add_turn(as_it_is, (), None, row)

    def add_to_turn(self, files: FileChanges) -> None:
        """The turn that is waiting is not saved without these."""
        self._unsaved = self._unsaved and self._unsaved._replace(files=files)

    async def save_turn(self) -> Exception | None:
        """Flush, and tell `on_change`. Returns what that raised.

        If the store fails twice this raises, and `flush` tries again before the next use.
        """
        self.check_lease()
        try:
            await self.flush()
        except BridgeError as error:
            if not self.held:
                raise
            logger.warning("Saving a turn failed, and is tried again: %s", error)
            await self.flush()
        if self.owes_announcement:
            async with self._lock:
                try:
                    with anyio.CancelScope(shield=True):
                        await self.announce(self.snapshot)
                except Exception as error:
                    return error
        return None

    async def flush(self, files: FileChanges | None = None) -> None:
        """Save the turn that is waiting, and the provider's files, in one transaction."""

        def change(row: Row) -> Update:
            turn = self._unsaved
            # With a longer transcript, another host has gone on from where this turn began.
            if not turn or turn.position != row.messages:
                return Update(new_id(), row.stored, row.access, files=files)
            update = Update(turn.update_id, turn.edit(row.stored), row.access, turn.messages)
            return update._replace(usage=turn.usage, files=files or turn.files, turn=turn.row)

        if not (self._unsaved or files):
            return
        async with self._lock:
            if self._unsaved or files:
                _, after = await self._commit(await self._latest(), change)
                self._unsaved = None
                self.owes_announcement |= after.stored.record != self.snapshot
                self._show(after)

    async def announce(self, snapshot: Snapshot, on_change: OnChange | None = None) -> None:
        callback = on_change or self._on_change()
        if callback:
            self._announcement = object()
            token = _announcements.set((*_announcements.get(), self._announcement))
            try:
                await call_on_change(callback, snapshot, self.provider)
            finally:
                _announcements.reset(token)
                self._announcement = None
        self.owes_announcement = False

    async def refuse_if_live_elsewhere(self) -> None:
        if not self.held:
            await self._store.check_unleased(self.id)

    def check_lease(self) -> None:
        """Raise if the lease that is in use has been lost."""
        if self._lease:
            self._lease.check()

    async def confirm_lease(self) -> None:
        """As `check_lease`, but asks the store too. A policy that may be out of date is read."""
        if self._lease:
            await self._leases.confirm(self._lease)
        if self._is_stale:
            await self.refresh()

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[None]:
        """Shut other hosts out. A lease that is lost is not taken again until all users leave."""
        self._lease_users += 1
        try:
            if not self._lease:
                await self._acquire()
            self.check_lease()
            yield
        finally:
            self._lease_users -= 1
            if not self._lease_users:
                await self._release()

    async def _acquire(self) -> None:
        async with self._lock:
            if not self._lease:
                held, row = await self._leases.acquire(self.id, self._tell_of_lease)
                try:
                    self._check_read(row)
                    self.provider = self.owner_of(row.stored.record)
                except BridgeError:
                    await self._leases.release(held)
                    raise
                self._lease = held
                self._show(row)
                self._tell_of_lease()

    async def _release(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._lock:
                held = self._lease
                if held and not self._lease_users:
                    self._lease = None
                    if held.is_lost:
                        self._unsaved = None
                    self._tell_of_lease()
                    await self._leases.release(held)

    def _tell_of_lease(self) -> None:
        for callback in self._on_lease:
            callback()

    def _show(self, row: Row) -> None:
        earlier, self._row = self._row, row
        self._is_stale = False
        if row.access != earlier.access:
            self._on_access()

    async def _latest(self) -> Row:
        self.check_lease()
        return self._row if self._lease and not self._is_stale else await self._read()

    async def _read(self) -> Row:
        row = await self._store.get(self.id)
        self._check_read(row)
        return row

    def _check_read(self, row: Row) -> None:
        self.check_not_ended(row.incarnation, row.access.closed)
        if self._unsaved and self._unsaved.update_id == row.version:
            self._unsaved = None  # The database went away after it had taken the turn.
            self.owes_announcement |= row.stored.record != self.snapshot

    async def _commit(self, row: Row, change: Callable[[Row], Update]) -> tuple[Row, Row]:
        """The row before and after. `row` is what it is thought to be."""
        while True:
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.check_lease()
            update = change(row)
            if update == Update(update.id, row.stored, row.access):
                await self.refuse_if_live_elsewhere()
                return row, row
            lease = self._lease.lease if self._lease else None
            try:
                after = await self._store.save(row, update, lease)
            except BridgeError as error:
                self._is_stale = True
                if lease and error.kind == "session_busy":
                    self._leases.lose(lease)
                    self._unsaved = None
                raise
            if after:
                return row, after
            row = await self._read()


def worth_adding(usage: Usage) -> Usage | None:
    """None for a turn that used nothing, which then needs no write."""
    used = usage.input_tokens or usage.output_tokens or usage.total_tokens or usage.cost
    return usage if used or usage.incomplete else None


async def call_on_change(callback: OnChange, snapshot: Snapshot, provider: Provider) -> None:
    seconds = provider.timeouts.call
    with anyio.move_on_after(seconds) as deadline:
        await maybe_await(callback(snapshot))
    if deadline.cancelled_caught:
        message = f"on_change took more than {seconds:g} s. Raise Timeouts.call to allow it."
        raise BridgeError("timeout", message, retryable=True, remedy="raise_timeout")
