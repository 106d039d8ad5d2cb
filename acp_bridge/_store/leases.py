"""Keeping this host's leases, and knowing when one is gone.

The store refuses a write under an old lease, but that stops no provider. So a host also counts by
its own clock: from before it asked for the lease, to a little short of the lease's length. At that
deadline the lease is lost here, and the watchdog ends the provider even if the host is frozen. The
store gives the session to another host only afterwards.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._store.errors import lease_lost
from acp_bridge._store.rows import Lease, Row
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")

_RENEWALS_IN_A_LEASE = 3
_MARGIN_SECONDS = 1  # for the watchdog to end a provider in; at most a fifth of the lease
_RETRY_SECONDS = 0.2


class HeldLease:
    """Owns one lease's deadline. Once lost, it stays lost."""

    def __init__(self, lease: Lease, deadline: float, on_change: Callable[[], None]) -> None:
        self.lease = lease
        self.deadline = deadline
        """On the clock of `time.monotonic`."""
        self._on_change = on_change

    @property
    def is_lost(self) -> bool:
        return time.monotonic() >= self.deadline

    def check(self) -> None:
        if self.is_lost:
            raise lease_lost(self.lease.session_id)

    def move_deadline(self, deadline: float) -> None:
        self.deadline = deadline
        self._on_change()


class Leases:
    """Owns the renewal of all of a host's leases, which takes one write."""

    def __init__(self, store: SqlStore) -> None:
        seconds = store.lease_seconds or math.inf
        self._store = store
        self._lasts = seconds - min(_MARGIN_SECONDS, seconds / 5)
        self._interval = seconds / _RENEWALS_IN_A_LEASE
        self._held: dict[Lease, HeldLease] = {}  # those that need renewing
        self._added = Signal()

    async def acquire(
        self, session_id: str, on_change: Callable[[], None]
    ) -> tuple[HeldLease, Row]:
        """`on_change` is called when the deadline moves, and when the lease is lost."""
        asked_at = time.monotonic()
        lease, row = await self._store.acquire(session_id)
        held = HeldLease(lease, asked_at + self._lasts, on_change)
        if self._store.lease_seconds:
            self._held[lease] = held
            self._added.wake()
        return held, row

    async def release(self, held: HeldLease) -> None:
        self._held.pop(held.lease, None)
        await self._store.release(held.lease)

    def lose(self, lease: Lease) -> None:
        if held := self._held.pop(lease, None):
            logger.warning("This host has lost its lease on session %s.", lease.session_id)
            held.move_deadline(0)

    async def confirm(self, held: HeldLease) -> None:
        """Raise if it is lost. Asks the store, since a paused machine's clock stands still."""
        if held.lease in self._held and not held.is_lost:
            with suppress(BridgeError):  # with the store away, the clock has to do
                await self._renew([held.lease])
        held.check()

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._expire)
            while True:
                await self._wait_for_deadline(early=self._lasts - self._interval)
                try:
                    await self._renew([k for k, held in self._held.items() if not held.is_lost])
                except BridgeError as error:
                    logger.warning("The leases could not be renewed. %s", error)
                await anyio.sleep(_RETRY_SECONDS)

    async def _renew(self, leases: list[Lease]) -> None:
        asked_at = time.monotonic()
        for lease, is_renewed in (await self._store.renew(leases)).items():
            held = self._held.get(lease)
            if not is_renewed:
                self.lose(lease)
            elif held and not held.is_lost:
                held.move_deadline(asked_at + self._lasts)

    async def _expire(self) -> None:
        """Apart from renewing, which may be waiting for a store that gives no answer."""
        while True:
            await self._wait_for_deadline(early=0)
            for lease in [lease for lease, held in self._held.items() if held.is_lost]:
                self.lose(lease)

    async def _wait_for_deadline(self, *, early: float) -> None:
        """Until `early` seconds before the first deadline."""
        while True:
            if not self._held:
                await self._added.wait()
                continue
            first = min(held.deadline for held in self._held.values())
            if (seconds := first - early - time.monotonic()) <= 0:
                return
            await anyio.sleep(seconds)
