"""The default dialect: one SQLite file that the hosts of one machine share, or memory.

A lease is a lock on the file `leases/ID`, so it ends the moment that its holder does. Leases are
taken and tested only inside a write transaction. So two hosts that test one never take each other
for its holder, and none is taken between a test and the commit that relies on it.
"""

import logging
import sqlite3
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import new_id
from acp_bridge._store import errors
from acp_bridge._store.dialect import Db
from acp_bridge._store.rows import Holder, Lease
from acp_bridge._store.sqlite_file import Connection, Database
from acp_bridge._store.watchers import Watchers
from acp_bridge._util.locks import lock, open_lock, unlock

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")

_ERASE_ATTEMPTS = 20
_POLL_SECONDS = 0.1  # SQLite cannot tell one process of another's write.


class Sqlite:
    """See `Dialect` for what each method does. A write transaction locks the whole file."""

    lease_seconds: float | None = None

    def __init__(self, directory: Path | None) -> None:
        self.host_id = new_id()
        self.in_memory = directory is None
        self._directory = directory
        self._database = Database(directory)
        self._locks: dict[str, tuple[Lease, BinaryIO | None]] = {}

    async def read(self, work: Callable[[Db], T]) -> T:
        return await self._database.run(work)

    async def write(self, work: Callable[[Db], T]) -> T:
        def transaction(db: Connection) -> T:
            db.execute("BEGIN IMMEDIATE")
            with db:
                return work(db)

        return await self._database.run(transaction)

    async def holder(self, session_id: str) -> Holder | None:
        return await self.write(partial(self.lock, session_id=session_id))

    async def renew(self, leases: Sequence[Lease]) -> dict[Lease, bool]:
        return {lease: self._stands(lease) for lease in leases}

    async def release(self, leases: Sequence[Lease]) -> None:
        for lease in leases:
            if self._stands(lease):
                self._unlock(lease.session_id)

    async def erase_deleted(self) -> None:
        """Deleted rows are overwritten in the file, but stay in its log until that is emptied."""

        def empty_log(db: Db) -> bool:
            try:
                return not db.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
            except sqlite3.Error as error:  # The rows are deleted all the same.
                logger.debug("The write-ahead log was not emptied: %s", error)
                return False

        with anyio.CancelScope(shield=True):
            for _ in range(_ERASE_ATTEMPTS):
                if self.in_memory or await self.read(empty_log):
                    return
        logger.warning(
            "Another program is using the store in %s, so what was deleted stays in its "
            "write-ahead log until the next deletion, or until the store is closed.",
            self._directory,
        )

    async def watch(self, watchers: Watchers) -> None:
        seen = None
        while not self.in_memory:
            await watchers.wait_for_any()
            await anyio.sleep(_POLL_SECONDS)
            try:
                # The number changes when another host commits. Each connection counts for itself.
                now = await self.read(lambda db: (db, db.rows("PRAGMA data_version")))
            except BridgeError as error:
                logger.debug("The store could not be watched: %s", error)
                continue
            if now != seen:
                await watchers.look(None)
            seen = now

    async def close(self) -> None:
        await self._database.close()

    def lock(self, db: Db, session_id: str) -> Holder | None:
        if session_id not in self._locks and not self._is_locked(session_id):
            return None
        query = "SELECT fence, holder, holder_id FROM acp_bridge_sessions WHERE id = :id"
        found = db.rows(query, id=session_id)
        return Holder(*found[0]) if found else None

    def lock_leased(self, db: Db, leases: Sequence[Lease], *, wait: bool) -> dict[Lease, bool]:
        return {lease: self._stands(lease) for lease in leases}

    def lock_keys(self, db: Db, keys: Sequence[str]) -> None:
        pass

    def begin_lease(self, db: Db, lease: Lease) -> None:
        self._unlock(lease.session_id)  # An earlier attempt at this transaction may have locked it.
        path = self._lease_path(lease.session_id)
        file = open_lock(path) if path else None
        if file and not lock(file, wait=False):
            file.close()
            raise errors.busy(lease.session_id, None)
        self._locks[lease.session_id] = lease, file

    def forget(self, session_id: str) -> None:
        self._unlock(session_id)
        path = self._lease_path(session_id)
        if path:
            path.unlink(missing_ok=True)

    def notify(self, db: Db, session_ids: Collection[str]) -> None:
        pass

    def _stands(self, lease: Lease) -> bool:
        held, _ = self._locks.get(lease.session_id, (None, None))
        return held == lease

    def _is_locked(self, session_id: str) -> bool:
        path = self._lease_path(session_id)
        if not (path and path.exists()):
            return False
        file = open_lock(path)
        if lock(file, wait=False):
            unlock(file)
            return False
        file.close()
        return True

    def _unlock(self, session_id: str) -> None:
        _, file = self._locks.pop(session_id, (None, None))
        if file:
            unlock(file)

    def _lease_path(self, session_id: str) -> Path | None:
        return self._directory / "leases" / Path(session_id).name if self._directory else None
