"""One session's record, kept the same in memory, in the store and with `on_change`."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message
from acp_bridge._providers.registry import Registry
from acp_bridge._session.arguments import OnChange
from acp_bridge._store.leases import HeldLease, Leases
from acp_bridge._store.protocol import Lease, Row, Store, Stored, Transcript
from acp_bridge._util.jobs import maybe_await

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")

Edit = Callable[[Stored], Stored]
"""Is given what the store now holds, and may be asked again if another host wrote meanwhile."""


def as_it_is(stored: Stored) -> Stored:
    return stored


_announcements: ContextVar[tuple[object, ...]] = ContextVar("acp_bridge_on_change", default=())


class _Turn(NamedTuple):
    """One that has yet to be saved."""

    edit: Edit
    messages: Sequence[Message]
    before: Row


class Record:
    """Owns the session's row, its provider and its lease. Nothing else writes them."""

    stored: Stored
    snapshot: Snapshot
    messages: int
    """The length of the transcript."""

    def __init__(
        self,
        store: Store,
        leases: Leases,
        providers: Registry,
        row: Row,
        provider: Provider,
        on_change: Callable[[], OnChange | None],
    ) -> None:
        self.id = row.stored.record.id
        self.provider = provider
        self._store = store
        self._leases = leases
        self._providers = providers
        self._show(row)
        self._on_change = on_change
        self._on_lease: list[Callable[[], None]] = []
        self._lock = anyio.Lock(fast_acquire=True)
        self._lease: HeldLease | None = None
        self._lease_users = 0
        self._in_doubt = False  # a write failed, and may have been saved all the same
        self._unsaved_turn: _Turn | None = None
        self._announcement: object = None
        self.owes_announcement = False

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
    def in_on_change(self) -> bool:
        """Whether the running code was called by `on_change`, which a write would wait for."""
        return self._announcement in _announcements.get()

    @property
    def has_lost_lease(self) -> bool:
        return bool(self._lease and self._lease.is_lost)

    def on_lease(self, callback: Callable[[], None]) -> None:
        """Have it called when the lease is taken, renewed, lost or released."""
        self._on_lease.append(callback)

    def owner_of(self, snapshot: Snapshot) -> Provider:
        """Our provider, unless another host has since switched the session to a different one."""
        return self._providers.owner_of(snapshot.provider, snapshot.owner, self.provider)

    async def transcript(self, start: int = 0, chars: int | None = None) -> Transcript:
        await self.flush()
        return await self._store.transcript(self.id, start=start, chars=chars)

    async def messages_of(self, other_id: str) -> int:
        """The length of another session's transcript; 0 if it is not in this store."""
        try:
            return (await self._store.get(other_id)).messages
        except BridgeError as error:
            if error.kind not in ("session_not_found", "record_damaged"):
                raise
            return 0

    async def update(
        self, edit: Edit, *, provider: Provider | None = None, on_change: OnChange | None = None
    ) -> None:
        """Write, tell `on_change`, and only then show the change. If that raises, undo it.

        Once the write has begun, cancelling does not stop it.
        """
        async with self._lock:
            before, after = await self._commit(edit)
            with anyio.CancelScope(shield=True):
                try:
                    owner = provider or self.owner_of(after.stored.record)
                    if after.stored.record != self.snapshot or self.owes_announcement:
                        await self.announce(after.stored.record, on_change)
                except Exception:
                    await self._commit(
                        lambda now: before.stored if now == after.stored else now, after
                    )
                    raise
                self.provider = owner
                self._show(after)

    async def ensure(self, edit: Edit) -> None:
        """As `update` under the lease, at no cost if there is nothing to write or to tell."""
        if self.owes_announcement or self._in_doubt or edit(self.stored) != self.stored:
            await self.update(edit)

    async def save_turn(self, edit: Edit, messages: Sequence[Message]) -> Exception | None:
        """Save what has happened, which cannot be undone. Returns what `on_change` raised.

        If the store fails twice this raises, and `flush` tries again before the next use.
        """
        self._unsaved_turn = _Turn(edit, messages, self._row)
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

    async def flush(self) -> None:
        if not self._unsaved_turn:
            return
        async with self._lock:
            if not self._unsaved_turn:
                return
            (edit, messages, before), was = self._unsaved_turn, self.snapshot
            if (row := await self._latest()) is not self._row:
                self._show(row)
                self.owes_announcement |= self.snapshot != was
            # The write in doubt was saved after all, or another host has gone on from here.
            if self.messages != before.messages or (
                not messages and self.stored == edit(before.stored)
            ):
                self._unsaved_turn = None
                return
            if self._lease and edit(self.stored) == self.stored:
                await self._write(self._append(self._lease.lease, messages))
            else:
                self._show((await self._commit(edit, messages=messages))[1])
                self.owes_announcement |= self.snapshot != was
            self._unsaved_turn = None

    async def announce(self, snapshot: Snapshot, on_change: OnChange | None = None) -> None:
        if callback := on_change or self._on_change():
            seconds = self.provider.timeouts.call
            self._announcement = object()
            token = _announcements.set((*_announcements.get(), self._announcement))
            try:
                with anyio.move_on_after(seconds) as deadline:
                    await maybe_await(callback(snapshot))
            finally:
                _announcements.reset(token)
                self._announcement = None
            if deadline.cancelled_caught:
                message = (
                    f"on_change took more than {seconds:g} s. Raise Timeouts.call to allow it."
                )
                raise BridgeError("timeout", message, retryable=True, remedy="raise_timeout")
        self.owes_announcement = False

    async def refresh(self, owner_of: Callable[[Snapshot], Provider] | None = None) -> None:
        """Take in what other hosts have written."""
        if not self.in_on_change:
            async with self._lock:
                row = await self._store.get(self.id)
                self.provider = (owner_of or self.owner_of)(row.stored.record)
                self._show(row)

    async def refuse_if_live_elsewhere(self) -> None:
        if not self.held:
            await self._store.check_unleased(self.id)

    def check_lease(self) -> None:
        """Raise if the lease that is in use has been lost."""
        if self._lease:
            self._lease.check()

    async def confirm_lease(self) -> None:
        """As `check_lease`, but asks the store too."""
        if self._lease:
            await self._leases.confirm(self._lease)

    def lease(self) -> AbstractAsyncContextManager[None]:
        """Shut other hosts out. Taking the lease reads the record again.

        One that is lost is not taken again until all of its users have left.
        """
        return self  # every turn takes it, and a generator's block costs several times as much

    async def __aenter__(self) -> None:
        """For `lease` alone."""
        self._lease_users += 1
        try:
            if not self._lease:
                await self._acquire()
            self.check_lease()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._lease_users -= 1
        if not self._lease_users:
            await self._release()

    async def _acquire(self) -> None:
        async with self._lock:
            if not self._lease:
                self._lease, row = await self._leases.acquire(self.id, self._tell_of_lease)
                self._tell_of_lease()
                self.provider = self.owner_of(row.stored.record)
                self._show(row)

    async def _release(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if (held := self._lease) and not self._lease_users:
                    self._lease = None
                    self._tell_of_lease()
                    if held.is_lost:
                        self._unsaved_turn = None
                    await self._leases.release(held)

    def _tell_of_lease(self) -> None:
        for callback in self._on_lease:
            callback()

    def _show(self, row: Row) -> None:
        self._row, self.stored, self.snapshot = row, row.stored, row.stored.record
        self.messages = row.messages

    async def _append(self, lease: Lease, messages: Sequence[Message]) -> None:
        await self._store.append(lease, messages)
        self._show(Row(self.stored, self._row.version, self.messages + len(messages)))

    async def _write(self, write: Awaitable[T]) -> T:
        try:
            written = await write
        except BridgeError as error:
            self._in_doubt |= error.kind == "store_failed"
            if self._lease and error.kind == "session_busy":
                self._leases.lose(self._lease.lease)
            raise
        self._in_doubt = False
        return written

    async def _latest(self) -> Row:
        """Ours may be out of date without the lease, and after a write that failed."""
        self.check_lease()
        if self._lease:
            if not self._in_doubt:
                return self._row
            await self._store.renew([self._lease.lease])  # waits for a commit that is under way
        return await self._store.get(self.id)

    async def _commit(
        self, edit: Edit, known: Row | None = None, *, messages: Sequence[Message] = ()
    ) -> tuple[Row, Row]:
        """The row before and after."""
        row = known or await self._latest()
        while True:
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.check_lease()
            if (stored := edit(row.stored)) == row.stored and not messages:
                await self._write(self.refuse_if_live_elsewhere())
                return row, row
            lease = self._lease.lease if self._lease else None
            commit = self._store.commit(
                self.id, stored, version=row.version, lease=lease, messages=messages
            )
            if after := await self._write(commit):
                return row, after
            row = await self._store.get(self.id)
