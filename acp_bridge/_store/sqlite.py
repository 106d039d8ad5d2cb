"""The default store: one SQLite file that the hosts of one machine share, or memory.

A lease is a lock on the file `leases/ID`, so it ends the moment its holder does. Leases are taken
and tested only inside a write transaction. So two hosts that test one never take each other for
its holder, and none is taken between a test and the commit that relies on it.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter
from pathlib import Path
from sqlite3 import Connection
from typing import BinaryIO, TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message
from acp_bridge._store import errors, rows
from acp_bridge._store.protocol import Batch, Chunk, Lease, Row, Stored, Transcript, Written
from acp_bridge._store.sqlite_file import Database
from acp_bridge._store.streams import PREFIX_END, Key, Plan, Tail, Watchers, keys_of, plan_write
from acp_bridge._util.locks import lock, open_lock, unlock

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")
_Said = tuple[str, str, str | None]
_said: Callable[[Message], _Said] = attrgetter("role", "text", "model")

_ROWS_AT_ONCE = 128  # SQLite before 3.32 takes 999 parameters
_ERASE_ATTEMPTS = 20
_POLL_SECONDS = 0.1  # SQLite cannot tell one process of another's write


class SqliteStore:
    """Owns this host's leases. See `Store` for what each call does."""

    lease_seconds: float | None = None

    def __init__(self, directory: Path | None) -> None:
        self.in_memory = directory is None
        self._directory = directory
        self._database = Database(directory)
        self._held: dict[str, tuple[Lease, BinaryIO | None]] = {}
        self._unwritten: dict[str, list[_Said]] = {}
        self._watchers = Watchers()

    async def create(self, stored: Stored, transcript: Transcript, *, replace: bool = False) -> Row:
        session_id = stored.record.id

        def create(db: Connection) -> Row:
            self._check_right(db, session_id, None)
            _check_free(db, stored.record, replace)
            db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
            # From the clock, so that no version of a deleted namesake comes round again.
            version = time.time_ns()
            db.execute(
                "INSERT INTO sessions (id, name, record, offered, transcript_is_whole, version)"
                " VALUES (:id, :name, :record, :offered, :whole, :version)",
                {**rows.columns_of(stored), "whole": transcript.whole, "version": version},
            )
            return Row(stored, version, _add_messages(db, session_id, transcript.messages))

        row = await self._write(create)
        if replace:
            self._watchers.saw_deleted(session_id)
            await self._erase_deleted()
        return row

    async def check_free(self, record: Snapshot, *, replace: bool = False) -> None:
        await self._read(lambda db: _check_free(db, record, replace))

    async def find(self, id_or_name: str) -> tuple[str, str | None] | None:
        query = "SELECT id, name FROM sessions WHERE id = :it OR name = :it ORDER BY id != :it"
        found = await self._read(lambda db: db.execute(query, {"it": id_or_name}).fetchall())
        return found[0] if found else None

    async def get(self, id_or_name: str) -> Row:
        return await self._read(lambda db: _get(db, id_or_name))

    async def records(
        self, *, after: str | None = None, limit: int | None = None
    ) -> list[Snapshot]:
        def start(db: Connection) -> int:
            if found := db.execute("SELECT rowid FROM sessions WHERE id = ?", (after,)).fetchone():
                return int(found[0])
            raise errors.not_found(after or "")

        def page(last: int, size: int, db: Connection) -> list[tuple[int, str, object]]:
            query = "SELECT rowid, id, record FROM sessions WHERE rowid > ? ORDER BY rowid LIMIT ?"
            return db.execute(query, (last, size)).fetchall()

        first = 0 if after is None else await self._read(start)
        return await rows.read_records(
            lambda last, size: self._read(partial(page, last, size)), first, limit
        )

    async def commit(
        self,
        session_id: str,
        stored: Stored,
        *,
        version: int,
        lease: Lease | None,
        messages: Sequence[Message] = (),
    ) -> Row | None:
        def commit(db: Connection) -> Row | None:
            self._check_right(db, session_id, lease)
            if db.execute(
                "UPDATE sessions SET name = :name, record = :record, offered = :offered,"
                " version = version + 1 WHERE id = :id AND version = :version",
                {**rows.columns_of(stored), "id": session_id, "version": version},
            ).rowcount:
                return Row(stored, version + 1, _add_messages(db, session_id, messages))
            if not _exists(db, session_id):
                raise errors.not_found(session_id)
            return None

        return await self._write(commit)

    async def append(self, lease: Lease, messages: Sequence[Message]) -> None:
        def append(db: Connection) -> None:
            self._check_held(lease)
            _add_messages(db, lease.session_id, messages)

        if self._directory:
            await self._write(append)
        else:  # it can wait for the next call, which speeds a turn
            self._check_held(lease)
            self._unwritten.setdefault(lease.session_id, []).extend(map(_said, messages))

    async def transcript(
        self, session_id: str, *, start: int = 0, chars: int | None = None
    ) -> Transcript:
        def transcript(db: Connection) -> Transcript:
            query = (
                "SELECT role, text, model FROM messages WHERE session_id = ? AND position >= ?"
                " ORDER BY position DESC"
            )
            with closing(db.execute(query, (session_id, start))) as newest_first:
                messages = rows.messages_from(session_id, newest_first, chars)
            query = "SELECT 1 FROM sessions WHERE id = ? AND transcript_is_whole"
            whole = start > 0 or bool(db.execute(query, (session_id,)).fetchone())
            return Transcript(messages, whole)

        return await self._read(transcript)

    async def delete(self, session_id: str) -> None:
        def delete(db: Connection) -> None:
            self._check_right(db, session_id, None)
            db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
            self._drop_lease(session_id)
            if path := self._lease_path(session_id):
                path.unlink(missing_ok=True)

        await self._write(delete)
        self._watchers.saw_deleted(session_id)
        await self._erase_deleted()

    async def acquire(self, session_id: str) -> tuple[Lease, Row]:
        taken: list[Lease] = []

        def acquire(db: Connection) -> tuple[Lease, Row]:
            row = _get(db, session_id)
            if session_id in self._held:
                raise errors.busy(session_id, errors.this_host())
            file = self._lock(db, session_id)
            query = "SELECT max(fence + 1, ?) FROM sessions WHERE id = ?"
            lease = Lease(session_id, db.execute(query, (time.time_ns(), session_id)).fetchone()[0])
            self._held[session_id] = lease, file
            taken.append(lease)
            query = "UPDATE sessions SET fence = ?, holder = ? WHERE id = ?"
            db.execute(query, (lease.fence, errors.this_host(), session_id))
            return lease, row

        try:
            return await self._write(acquire)
        except BaseException:
            for lease in taken:
                await self.release(lease)
            raise

    async def renew(self, leases: Sequence[Lease]) -> list[Lease]:
        return [lease for lease in leases if not self._holds(lease)]

    async def release(self, lease: Lease) -> None:
        if self._holds(lease):
            self._drop_lease(lease.session_id)

    async def check_unleased(self, session_id: str) -> None:
        await self._write(lambda db: self._check_right(db, session_id, None))

    async def write(self, batches: Sequence[Batch]) -> list[Written]:
        def refusal(db: Connection, batch: Batch) -> BridgeError | None:
            if batch.lease:
                return None if self._holds(batch.lease) else errors.lease_lost(batch.session_id)
            return None if _exists(db, batch.session_id) else errors.not_found(batch.session_id)

        def write(db: Connection) -> Plan:
            plan = plan_write(batches, _tails(db, list(keys_of(batches))), partial(refusal, db))
            db.executemany("DELETE FROM chunks WHERE session_id = ? AND stream = ?", plan.drops)
            for values, arguments in _as_values(plan.chunks):
                db.execute(f"INSERT INTO chunks {values}", arguments)
            db.executemany(
                "DELETE FROM chunks WHERE session_id = :id AND stream = :stream AND length <"
                " (SELECT length FROM chunks WHERE session_id = :id AND stream = :stream"
                "  AND (size > :size OR length = :length) ORDER BY length LIMIT 1)",
                [
                    {"id": key[0], "stream": key[1], "size": size, "length": plan.lengths[key]}
                    for key, size in plan.trims.items()
                ],
            )
            return plan

        plan = await self._write(write)
        self._watchers.saw(plan.lengths)
        return plan.results

    async def read(
        self, session_id: str, stream: str, *, after: int = 0, size: int = 1024 * 1024
    ) -> list[Chunk]:
        def read(db: Connection) -> list[Chunk]:
            query = (
                "SELECT start, length, data FROM chunks"
                " WHERE session_id = ? AND stream = ? AND length > ? ORDER BY length"
            )
            chunks, room = [], size
            with closing(db.execute(query, (session_id, stream, after))) as found:
                for chunk in map(Chunk._make, found):
                    chunks.append(chunk)
                    if (room := room - len(chunk.data)) <= 0:
                        break
            return chunks

        return await self._read(read)

    async def lengths(self, session_id: str, prefix: str = "") -> dict[str, int]:
        query = (
            "SELECT stream, max(length) FROM chunks"
            " WHERE session_id = ? AND stream BETWEEN ? AND ? GROUP BY stream"
        )
        values = session_id, prefix, prefix + PREFIX_END
        return await self._read(lambda db: dict(db.execute(query, values)))

    async def watch(self, session_id: str, stream: str, length: int) -> None:
        await self._watchers.wait((session_id, stream), length, self._look_at)

    async def run(self) -> None:
        if not self._directory:
            await anyio.sleep_forever()
        seen = None
        while True:
            await self._watchers.wait_for_any()
            await anyio.sleep(_POLL_SECONDS)
            try:
                if (now := await self._database.run(_others_writes)) != seen:
                    await self._look_at(self._watchers.keys())
                seen = now
            except BridgeError as error:
                logger.debug("The store could not be watched: %s", error)

    async def close(self) -> None:
        try:
            await self._database.close()
        finally:
            for session_id in list(self._held):
                self._drop_lease(session_id)

    async def _read(self, work: Callable[[Connection], T]) -> T:
        return await self._database.run(partial(self._transact, "BEGIN", work))

    async def _write(self, work: Callable[[Connection], T]) -> T:
        return await self._database.run(partial(self._transact, "BEGIN IMMEDIATE", work))

    def _transact(self, begin: str, work: Callable[[Connection], T], db: Connection) -> T:
        while self._unwritten:
            _add_rows(db, *self._unwritten.popitem())
        db.execute(begin)
        with db:
            return work(db)

    async def _look_at(self, keys: list[Key]) -> None:
        tails = await self._read(lambda db: _tails(db, keys))
        self._watchers.saw({key: tail.length for key, tail in tails.items()})

    async def _erase_deleted(self) -> None:
        """Deleted rows are overwritten in the file, but stay in its log until that is emptied."""

        def empty_log(db: Connection) -> bool:
            try:
                return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            except sqlite3.Error as error:  # the rows are deleted all the same
                logger.debug("The write-ahead log was not emptied: %s", error)
                return False

        with anyio.CancelScope(shield=True):
            for _ in range(_ERASE_ATTEMPTS):
                if not self._directory or await self._database.run(empty_log):
                    return
        logger.warning(
            "Another program is using the store in %s, so what was deleted stays in its "
            "write-ahead log until the next deletion, or until the store is closed.",
            self._directory,
        )

    def _holds(self, lease: Lease) -> bool:
        held, _ = self._held.get(lease.session_id, (None, None))
        return held == lease

    def _check_held(self, lease: Lease) -> None:
        if not self._holds(lease):
            raise errors.lease_lost(lease.session_id)

    def _check_right(self, db: Connection, session_id: str, lease: Lease | None) -> None:
        """A write needs the current lease, or else that no other host has one."""
        if lease:
            self._check_held(lease)
        elif session_id not in self._held:
            path = self._lease_path(session_id)
            if path and path.exists() and (file := self._lock(db, session_id)):
                unlock(file)

    def _lock(self, db: Connection, session_id: str) -> BinaryIO | None:
        if not (path := self._lease_path(session_id)):
            return None
        if lock(file := open_lock(path), wait=False):
            return file
        file.close()
        found = db.execute("SELECT holder FROM sessions WHERE id = ?", (session_id,)).fetchone()
        raise errors.busy(session_id, found and found[0])

    def _drop_lease(self, session_id: str) -> None:
        _, file = self._held.pop(session_id, (None, None))
        if file:
            unlock(file)

    def _lease_path(self, session_id: str) -> Path | None:
        return self._directory / "leases" / Path(session_id).name if self._directory else None


def _get(db: Connection, id_or_name: str) -> Row:
    query = (
        "SELECT id, record, offered, version FROM sessions"
        " WHERE id = :it OR name = :it ORDER BY id != :it"
    )
    if not (found := db.execute(query, {"it": id_or_name}).fetchall()):
        raise errors.not_found(id_or_name)
    session_id, record, offered, version = found[0]
    stored = rows.stored_from(session_id, record, offered)
    return Row(stored, version, _count_messages(db, session_id))


def _exists(db: Connection, session_id: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sessions WHERE id = ?", (session_id,)).fetchone())


def _tails(db: Connection, keys: list[Key]) -> dict[Key, Tail]:
    tails = dict.fromkeys(keys, Tail())
    for values, arguments in _as_values([(index, *key) for index, key in enumerate(keys)]):
        query = (
            f"WITH wanted (n, id, name) AS ({values})"
            " SELECT group_concat((SELECT n || ' ' || length || ' ' || size FROM chunks"
            "  WHERE session_id = id AND stream = name ORDER BY length DESC LIMIT 1)) FROM wanted"
        )
        (found,) = db.execute(query, arguments).fetchone()
        for row in found.split(",") if found else ():
            index, length, size = map(int, row.split())
            tails[keys[index]] = Tail(length, size)
    return tails


def _as_values(rows: Sequence[tuple[object, ...]]) -> Iterator[tuple[str, list[object]]]:
    """VALUES clauses, so that a statement does the work of many.

    Each statement and each row read gives up the GIL, which a busy event loop is slow to give back.
    """
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        marks = f"({', '.join('?' * len(some[0]))})"
        yield f"VALUES {', '.join([marks] * len(some))}", [value for row in some for value in row]


def _others_writes(db: Connection) -> tuple[Connection, int]:
    """Changes whenever another host commits. Each connection counts for itself."""
    return db, db.execute("PRAGMA data_version").fetchone()[0]


def _check_free(db: Connection, record: Snapshot, replace: bool) -> None:
    query = "SELECT id FROM sessions WHERE id IN (?, ?) OR name = ?"
    found = db.execute(query, (record.id, record.name, record.name)).fetchall()
    errors.refuse_taken(record, [session_id for (session_id,) in found], replace)


def _count_messages(db: Connection, session_id: str) -> int:
    query = "SELECT coalesce(max(position) + 1, 0) FROM messages WHERE session_id = ?"
    return int(db.execute(query, (session_id,)).fetchone()[0])


def _add_messages(db: Connection, session_id: str, messages: Sequence[Message]) -> int:
    """Returns the transcript's new length."""
    return _add_rows(db, session_id, list(map(_said, messages)))


def _add_rows(db: Connection, session_id: str, said: Sequence[_Said]) -> int:
    length = _count_messages(db, session_id)
    db.executemany(
        "INSERT INTO messages VALUES (?, ?, ?, ?, ?)",
        [(session_id, position, *each) for position, each in enumerate(said, length)],
    )
    return length + len(said)
