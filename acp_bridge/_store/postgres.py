"""The dialect for a store that machines share: PostgreSQL.

A lease is columns of its session's row: a fence, a holder and an expiry on the server's clock.
Every write locks that row first and tests them, so none lands under a lease that has expired,
whether or not another host has taken it since. A fence is a number larger than that of any
earlier lease, and every write of the holder's carries it.
"""

import logging
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import new_id
from acp_bridge._store.dialect import Db
from acp_bridge._store.postgres_address import Address
from acp_bridge._store.postgres_connection import CHANNEL, LOCK_SPACE, Database
from acp_bridge._store.rows import Holder, Lease
from acp_bridge._store.watchers import Watchers

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")

_RELEASE_SECONDS = 2  # After that the lease is left to expire.
_POLL_SECONDS = 0.2  # While no notifications come.
_RECHECK_SECONDS = 5  # While they do, in case the connection has died in silence.
_RECONNECT_SECONDS = 1
_IDS_IN_A_NOTICE = 100  # A payload must be under 8,000 bytes.

_HOLDERS = (
    "SELECT id, expires > clock_timestamp(), fence, holder, holder_id"
    " FROM acp_bridge_sessions WHERE id = ANY (:ids) ORDER BY id"
)


class Postgres:
    """See `Dialect` for what each method does."""

    lease_seconds: float | None
    in_memory = False

    def __init__(self, url: str, lease_seconds: float) -> None:
        self.host_id = new_id()
        self.lease_seconds = lease_seconds
        self._database = Database(Address(url), lease_seconds)
        self._unreleased: set[Lease] = set()
        self._releasing = anyio.Lock(fast_acquire=True)
        self._listening = False
        self._noticed: set[str] | None = set()  # None means that any session may have changed.
        self._wake = anyio.Event()

    async def read(self, work: Callable[[Db], T]) -> T:
        return await self._database.read(work)

    async def write(self, work: Callable[[Db], T]) -> T:
        return await self._database.write(work)

    async def holder(self, session_id: str) -> Holder | None:
        holders = await self.read(lambda db: _holders(db, [session_id], ""))
        return holders.get(session_id)

    async def renew(self, leases: Sequence[Lease]) -> dict[Lease, bool]:
        def renew(db: Db) -> dict[Lease, bool]:
            stands = self.lock_leased(db, leases, wait=False)
            self._extend(db, [lease for lease in stands if stands[lease]], self.lease_seconds)
            return stands

        return await self._database.write(renew, urgent=True)

    async def release(self, leases: Sequence[Lease]) -> None:
        """One write takes all that are waiting, as a thousand may be when a host closes."""

        def release(due: list[Lease], db: Db) -> dict[Lease, bool]:
            stands = self.lock_leased(db, due, wait=False)
            self._extend(db, [lease for lease in stands if stands[lease]], None)
            return stands

        self._unreleased.update(leases)
        try:
            with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
                while not self._unreleased.isdisjoint(leases):
                    async with self._releasing:
                        if self._unreleased.isdisjoint(leases):
                            return
                        work = partial(release, list(self._unreleased))
                        done = await self._database.write(work, urgent=True)
                        self._unreleased.difference_update(done)
                    if not self._unreleased.isdisjoint(leases):
                        await anyio.sleep(0.02)  # Another transaction has the row locked.
        except BridgeError as error:
            logger.warning("A lease is left to expire. %s", error)

    async def erase_deleted(self) -> None:
        """That is left to the server's vacuum."""

    async def watch(self, watchers: Watchers) -> None:
        await watchers.wait_for_any()
        async with anyio.create_task_group() as group:
            group.start_soon(self._listen)
            checked_at = anyio.current_time()
            while True:
                seconds = _RECHECK_SECONDS if self._listening else _POLL_SECONDS
                with anyio.move_on_at(checked_at + seconds):
                    await self._wake.wait()
                noticed, self._noticed, self._wake = self._noticed, set(), anyio.Event()
                if noticed is None or anyio.current_time() >= checked_at + seconds:
                    noticed, checked_at = None, anyio.current_time()
                await watchers.look(noticed)

    async def close(self) -> None:
        try:
            await self.release(list(self._unreleased))
        finally:
            self._database.close()

    def lock(self, db: Db, session_id: str) -> Holder | None:
        return _holders(db, [session_id], "FOR UPDATE").get(session_id)

    def lock_leased(self, db: Db, leases: Sequence[Lease], *, wait: bool) -> dict[Lease, bool]:
        ids = [lease.session_id for lease in leases]
        holders = _holders(db, ids, "FOR UPDATE" if wait else "FOR UPDATE SKIP LOCKED")
        skipped = [session_id for session_id in ids if session_id not in holders]
        # A row that was not found is either locked or deleted.
        locked = _holders(db, skipped, "") if skipped and not wait else {}
        stands = {}
        for lease in leases:
            holder = holders.get(lease.session_id) or locked.get(lease.session_id)
            if not holder or holder.fence != lease.fence:
                stands[lease] = False
            elif lease.session_id in holders:
                stands[lease] = True
        return stands

    def lock_keys(self, db: Db, keys: Sequence[str]) -> None:
        # No constraint keeps one session's name apart from another's id.
        db.run(
            "SELECT pg_advisory_xact_lock(:space, word) FROM unnest(CAST(:words AS int[])) AS word",
            space=LOCK_SPACE,
            words=sorted(zlib.crc32(key.encode()) >> 1 for key in keys),
        )

    def begin_lease(self, db: Db, lease: Lease) -> None:
        self._extend(db, [lease], self.lease_seconds)

    def forget(self, session_id: str) -> None:
        pass

    def notify(self, db: Db, session_ids: Collection[str]) -> None:
        ids = list(session_ids)
        starts = range(0, len(ids), _IDS_IN_A_NOTICE)
        payloads = [" ".join([self.host_id, *ids[n : n + _IDS_IN_A_NOTICE]]) for n in starts]
        if payloads:
            query = "SELECT pg_notify(:channel, p) FROM unnest(CAST(:payloads AS text[])) AS p"
            db.run(query, channel=CHANNEL, payloads=payloads)

    def _extend(self, db: Db, leases: list[Lease], seconds: float | None) -> None:
        """Their rows are locked. With None for `seconds`, they have no expiry and so are free."""
        if leases:
            db.run(
                "UPDATE acp_bridge_sessions SET expires = clock_timestamp()"
                " + CAST(:seconds AS float8) * interval '1 s' WHERE id = ANY (:ids)",
                ids=[lease.session_id for lease in leases],
                seconds=seconds,
            )

    async def _listen(self) -> None:
        while True:
            try:
                await self._database.listen(self._on_notice)
            except BridgeError as error:
                logger.debug("No notifications come: %s", error)
            else:
                logger.info("PostgreSQL is behind a pooler, so it is polled. See listen_port.")
                return
            self._listening = False
            self._wake.set()
            await anyio.sleep(_RECONNECT_SECONDS)

    def _on_notice(self, payloads: list[str] | None) -> None:
        if payloads is None:
            self._listening, self._noticed = True, None
        elif self._noticed is not None:
            for payload in payloads:
                sender, *session_ids = payload.split(" ")
                if sender != self.host_id:
                    self._noticed.update(session_ids)
        if self._noticed != set():
            self._wake.set()


def _holders(db: Db, ids: list[str], locking: str) -> dict[str, Holder | None]:
    """Of the sessions that exist. Rows are locked in one order, so two hosts cannot deadlock."""
    holders = {}
    for session_id, is_leased, fence, name, host_id in db.rows(f"{_HOLDERS} {locking}", ids=ids):
        holders[session_id] = Holder(fence, name, host_id) if is_leased else None
    return holders
