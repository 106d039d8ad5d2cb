"""Keeps one session's record the same in memory, in the store and with the caller."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import BinaryIO

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge._locks import unlock
from acp_bridge._providers.provider import Provider
from acp_bridge._session.host import Host
from acp_bridge._session.jobs import Gate, settled
from acp_bridge._store.record import Snapshot
from acp_bridge._store.tables import Stored

OnChange = Callable[[Snapshot], Awaitable[object] | object]
Propose = Callable[[Stored], Stored]


class Keeper:
    def __init__(
        self, host: Host, stored: Stored, provider: Provider, on_change: OnChange | None = None
    ) -> None:
        self.id = stored.record.id
        self.stored = stored
        self.provider = provider
        self.on_change = on_change
        self.writing = Gate()
        self._host = host
        self._lease: BinaryIO | None = None
        self._holders = 0

    @property
    def record(self) -> Snapshot:
        return self.stored.record

    def owner_of(self, record: Snapshot) -> Provider:
        """Our provider, unless another host has since switched the session to a different one."""
        return self._host.providers.owner_of(record.provider, record.owner, self.provider)

    async def update(self, change: Propose, *, provider: Provider | None = None) -> None:
        """Write, tell `on_change`, and only then show the change. Once begun it runs to its end.

        `change` is given what the store now holds, possibly in another thread.
        """
        async with self.writing.join():
            await anyio.lowlevel.checkpoint_if_cancelled()
            with anyio.CancelScope(shield=True):
                before, after = await self._write(change)
                try:
                    owner = provider or self.owner_of(after.record)
                    if after.record != self.record:
                        await self.announce(after.record)
                except Exception:
                    await self._write(lambda now: before if now == after else now)
                    raise
                self.stored, self.provider = after, owner

    async def announce(self, record: Snapshot) -> None:
        if self.on_change:
            seconds = self.provider.timeouts.call
            with anyio.move_on_after(seconds) as deadline:
                await settled(self.on_change(record))
            if deadline.cancelled_caught:
                message = (
                    f"on_change took more than {seconds:g} s. Raise Timeouts.call to allow it."
                )
                raise BridgeError("timeout", message, retryable=True)

    async def refresh(self, owner_of: Callable[[Snapshot], Provider]) -> None:
        """Take in what other hosts have written."""
        async with self.writing.join():
            stored = await self._host.store.run(lambda tables: tables.read(self.id))
            self.stored, self.provider = stored, owner_of(stored.record)

    async def refuse_if_live_elsewhere(self) -> None:
        async with self.writing.join():
            if not self._holders:
                await self._host.store.run(lambda tables: tables.check_unleased(self.id))

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[None]:
        """Shut other hosts out. The first holder reads the record again."""
        async with self.writing.join():
            stored = self.stored
            if not self._holders:
                self._lease, stored = await self._host.store.run(lambda t: t.lease(self.id))
            self._holders += 1
        try:
            self.stored, self.provider = stored, self.owner_of(stored.record)
            yield
        finally:
            self._holders -= 1
            if self._lease and not self._holders:
                unlock(self._lease)
                self._lease = None

    async def _write(self, change: Propose) -> tuple[Stored, Stored]:
        leased = self._holders > 0
        return await self._host.store.run(lambda t: t.update(self.id, change, leased=leased))
