"""The store that machines share: PostgreSQL.

A lease is columns of its session's row: a fence, a holder and an expiry on the server's clock.
Every write locks that row first and tests them, so none lands under a lease that has expired,
whether or not another host has taken it since.
"""

import logging
import uuid
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message
from acp_bridge._store import errors, rows
from acp_bridge._store.postgres_address import Address
from acp_bridge._store.postgres_connection import CHANNEL, Connection, Database
from acp_bridge._store.postgres_schema import LOCK_SPACE
from acp_bridge._store.protocol import Batch, Chunk, Lease, Row, Stored, Transcript, Written
from acp_bridge._store.streams import PREFIX_END, Key, Plan, Tail, Watchers, keys_of, plan_write

logger = logging.getLogger("acp_bridge")

_RELEASE_SECONDS = 2  # after that the lease is left to expire
_POLL_SECONDS = 0.2  # while no notifications come
_RECHECK_SECONDS = 5  # while they do, in case the connection has died in silence
_RECONNECT_SECONDS = 1
_IDS_IN_A_NOTICE = 100  # a payload must be under 8,000 bytes

_LENGTH = "(SELECT coalesce(max(position) + 1, 0) FROM acp_bridge_messages WHERE session_id = {})"
_BY_ID_OR_NAME = "WHERE id = %(id)s OR name = %(name)s ORDER BY id != %(id)s LIMIT 1"


class _Holder(NamedTuple):
    """Who has a session's lease."""

    fence: int
    name: str
    store_id: str


class PostgresStore:
    """Owns the list of this host's leases. See `Store` for what each call does."""

    lease_seconds: float | None
    in_memory = False

    def __init__(self, url: str, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self._database = Database(Address(url), lease_seconds)
        self._id = uuid.uuid4().hex
        self._held: dict[str, Lease | None] = {}  # None while it is being taken
        self._unreleased: set[Lease] = set()
        self._releasing = anyio.Lock(fast_acquire=True)
        self._watchers = Watchers()
        self._listening = False
        self._noticed: set[str] | None = set()  # None: any session may have changed
        self._wake = anyio.Event()

    async def create(self, stored: Stored, transcript: Transcript, *, replace: bool = False) -> Row:
        record = stored.record

        def create(db: Connection) -> Row:
            # No constraint keeps one session's name apart from another's id.
            words = sorted(zlib.crc32(w.encode()) >> 1 for w in (record.id, record.name or "") if w)
            query = "SELECT pg_advisory_xact_lock(%s, word) FROM unnest(%s::int[]) AS word"
            db.execute(query, (LOCK_SPACE, words))
            self._check_right(record.id, _lock(db, [record.id]).get(record.id), None)
            _check_free(db, record, replace)
            if replace:
                self._delete(db, record.id)
            [(version,)] = db.execute(
                "INSERT INTO acp_bridge_sessions (id, name, record, offered, transcript_is_whole)"
                " VALUES (%(id)s, %(name)s, %(record)s, %(offered)s, %(whole)s) RETURNING version",
                {**_columns_of(stored), "whole": transcript.whole},
            )
            _add_messages(db, record.id, transcript.messages)
            return Row(stored, version, len(transcript.messages))

        row = await self._database.write(create)
        if replace:
            self._forget(record.id)
        return row

    async def check_free(self, record: Snapshot, *, replace: bool = False) -> None:
        await self._database.read(lambda db: _check_free(db, record, replace))

    async def find(self, id_or_name: str) -> tuple[str, str | None] | None:
        query = f"SELECT id, name FROM acp_bridge_sessions {_BY_ID_OR_NAME}"
        values = {"id": id_or_name, "name": _bytes(id_or_name)}
        found = await self._database.read(lambda db: db.execute(query, values).fetchone())
        return (found[0], _text(found[1])) if found else None

    async def get(self, id_or_name: str) -> Row:
        return await self._database.read(lambda db: _get(db, id_or_name))

    async def records(
        self, *, after: str | None = None, limit: int | None = None
    ) -> list[Snapshot]:
        def start(db: Connection) -> int:
            query = "SELECT number FROM acp_bridge_sessions WHERE id = %s"
            if found := db.execute(query, (after,)).fetchone():
                return int(found[0])
            raise errors.not_found(after or "")

        def page(last: int, size: int, db: Connection) -> list[tuple[int, str, object]]:
            return db.execute(
                "SELECT number, id, record FROM acp_bridge_sessions"
                " WHERE number > %s ORDER BY number LIMIT %s",
                (last, size),
            ).fetchall()

        first = 0 if after is None else await self._database.read(start)
        return await rows.read_records(
            lambda last, size: self._database.read(partial(page, last, size)), first, limit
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
            holders = _lock(db, [session_id])
            self._check_right(session_id, holders.get(session_id), lease)
            if not holders:
                raise errors.not_found(session_id)
            found = db.execute(
                "UPDATE acp_bridge_sessions SET name = %(name)s, record = %(record)s,"
                " offered = %(offered)s, version = DEFAULT"
                " WHERE id = %(id)s AND version = %(version)s"
                f" RETURNING version, {_LENGTH.format('id')}",
                {**_columns_of(stored), "id": session_id, "version": version},
            ).fetchone()
            if not found:
                return None
            _add_messages(db, session_id, messages)
            return Row(stored, found[0], found[1] + len(messages))

        return await self._database.write(commit)

    async def append(self, lease: Lease, messages: Sequence[Message]) -> None:
        session_id = lease.session_id

        def append(db: Connection) -> None:
            self._check_right(session_id, _lock(db, [session_id]).get(session_id), lease)
            _add_messages(db, session_id, messages)

        await self._database.write(append)

    async def transcript(
        self, session_id: str, *, start: int = 0, chars: int | None = None
    ) -> Transcript:
        def transcript(db: Connection) -> Transcript:
            found = db.execute(
                "SELECT transcript_is_whole, role, text, model FROM acp_bridge_sessions LEFT JOIN"
                " (SELECT *, sum(chars) OVER (ORDER BY position DESC) - chars AS later"
                "  FROM acp_bridge_messages WHERE session_id = %(id)s AND position >= %(start)s)"
                " AS messages ON later <= coalesce(%(chars)s, later)"
                " WHERE id = %(id)s ORDER BY position DESC",
                {"id": session_id, "start": start, "chars": chars},
            ).fetchall()
            said = ((role, _text(text), _text(model)) for _, role, text, model in found if role)
            whole = start > 0 or bool(found and found[0][0])
            return Transcript(rows.messages_from(session_id, said, chars), whole)

        return await self._database.read(transcript)

    async def delete(self, session_id: str) -> None:
        def delete(db: Connection) -> None:
            self._check_right(session_id, _lock(db, [session_id]).get(session_id), None)
            self._delete(db, session_id)

        await self._database.write(delete)
        self._forget(session_id)

    async def acquire(self, session_id: str) -> tuple[Lease, Row]:
        taken: list[Lease] = []

        def acquire(db: Connection) -> tuple[Lease, Row]:
            self._check_right(session_id, _lock(db, [session_id]).get(session_id), None)
            row = _get(db, session_id)
            [(fence,)] = db.execute(
                "UPDATE acp_bridge_sessions SET fence = nextval('acp_bridge_numbers'), holder = %s,"
                " holder_id = %s, expires = clock_timestamp() + %s * interval '1 s'"
                " WHERE id = %s RETURNING fence",
                (errors.this_host(), self._id, self.lease_seconds, session_id),
            )
            taken.append(Lease(session_id, fence))
            return taken[-1], row

        if session_id in self._held:
            raise errors.busy(session_id, errors.this_host())
        self._held[session_id] = None
        try:
            lease, row = await self._database.write(acquire)
        except BaseException:
            self._held.pop(session_id, None)
            if taken:
                await self._release(taken)
            raise
        self._held[session_id] = lease
        return lease, row

    async def renew(self, leases: Sequence[Lease]) -> list[Lease]:
        def renew(db: Connection) -> set[Lease]:
            _lock(db, [lease.session_id for lease in leases])
            found = db.execute(
                "UPDATE acp_bridge_sessions SET expires = clock_timestamp() + %s * interval '1 s'"
                " WHERE (id, fence) IN (SELECT * FROM unnest(%s::text[], %s::bigint[]))"
                " AND expires > clock_timestamp() RETURNING id, fence",
                (self.lease_seconds, *_arrays(leases)),
            )
            return set(map(Lease._make, found))

        renewed = await self._database.write(renew, urgent=True) if leases else set()
        return [lease for lease in leases if lease not in renewed]

    async def release(self, lease: Lease) -> None:
        await self._release([lease])

    async def check_unleased(self, session_id: str) -> None:
        holders = await self._database.read(lambda db: _holders(db, [session_id]))
        self._check_right(session_id, holders.get(session_id), None)

    async def write(self, batches: Sequence[Batch]) -> list[Written]:
        def write(db: Connection) -> Plan:
            holders = _lock(db, [batch.session_id for batch in batches])

            def refusal(batch: Batch) -> BridgeError | None:
                if batch.lease and not _is_current(batch.lease, holders.get(batch.session_id)):
                    return errors.lease_lost(batch.session_id)
                return None if batch.session_id in holders else errors.not_found(batch.session_id)

            plan = plan_write(batches, _tails(db, keys_of(batches)), refusal)
            _carry_out(db, plan)
            self._notify(db, {session_id for session_id, _ in plan.lengths})
            return plan

        if not batches:
            return []
        plan = await self._database.write(write)
        self._watchers.saw(plan.lengths)
        return plan.results

    async def read(
        self, session_id: str, stream: str, *, after: int = 0, size: int = 1024 * 1024
    ) -> list[Chunk]:
        rest = (
            "FROM acp_bridge_chunks"
            " WHERE session_id = %(id)s AND stream = %(stream)s AND length > %(after)s"
        )
        begins = f"SELECT size - octet_length(data) {rest} ORDER BY length LIMIT 1"
        last = f"SELECT length {rest} AND size >= ({begins}) + %(size)s ORDER BY length LIMIT 1"
        query = (
            f"SELECT start, length, data {rest}"
            f" AND length <= coalesce(({last}), {2**63 - 1}) ORDER BY length"
        )
        values = {"id": session_id, "stream": stream, "after": after, "size": size}
        return await self._database.read(lambda db: [*map(Chunk._make, db.execute(query, values))])

    async def lengths(self, session_id: str, prefix: str = "") -> dict[str, int]:
        query = (
            "SELECT stream, max(length) FROM acp_bridge_chunks"
            " WHERE session_id = %s AND stream BETWEEN %s AND %s GROUP BY stream"
        )
        values = session_id, prefix, prefix + PREFIX_END
        return await self._database.read(lambda db: dict(db.execute(query, values).fetchall()))

    async def watch(self, session_id: str, stream: str, length: int) -> None:
        await self._watchers.wait((session_id, stream), length, self._look_at)

    async def run(self) -> None:
        await self._watchers.wait_for_any()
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
                keys = self._watchers.keys()
                await self._look_at([key for key in keys if noticed is None or key[0] in noticed])

    async def close(self) -> None:
        try:
            await self._release([*filter(None, self._held.values()), *self._unreleased])
        finally:
            self._database.close()

    async def _release(self, leases: list[Lease]) -> None:
        """One write takes all that are waiting, as a thousand may be when a host closes."""

        def release(due: list[Lease], db: Connection) -> None:
            _lock(db, [lease.session_id for lease in due])
            db.execute(
                "UPDATE acp_bridge_sessions SET expires = DEFAULT"
                " WHERE (id, fence) IN (SELECT * FROM unnest(%s::text[], %s::bigint[]))",
                _arrays(due),
            )

        for lease in leases:
            if self._held.get(lease.session_id) == lease:
                del self._held[lease.session_id]
        self._unreleased.update(leases)
        try:
            with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
                async with self._releasing:
                    if not self._unreleased.isdisjoint(leases):
                        due = list(self._unreleased)
                        await self._database.write(partial(release, due), urgent=True)
                        self._unreleased.difference_update(due)
        except BridgeError as error:
            logger.warning("A lease is left to expire. %s", error)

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
            for sender, *session_ids in (payload.split(" ") for payload in payloads):
                if sender != self._id:
                    self._noticed.update(session_ids)
        if self._noticed != set():
            self._wake.set()

    async def _look_at(self, keys: list[Key]) -> None:
        try:
            tails = await self._database.read(lambda db: _tails(db, keys)) if keys else {}
        except BridgeError as error:
            logger.debug("The store could not be watched: %s", error)
        else:
            self._watchers.saw({key: tails.get(key, Tail()).length for key in keys})

    def _notify(self, db: Connection, session_ids: Iterable[str]) -> None:
        ids, step = list(session_ids), _IDS_IN_A_NOTICE
        if payloads := [" ".join([self._id, *ids[n : n + step]]) for n in range(0, len(ids), step)]:
            query = "SELECT pg_notify(%s, payload) FROM unnest(%s::text[]) AS payload"
            db.execute(query, (CHANNEL, payloads))

    def _delete(self, db: Connection, session_id: str) -> None:
        if db.execute("DELETE FROM acp_bridge_sessions WHERE id = %s", (session_id,)).rowcount:
            self._notify(db, [session_id])

    def _forget(self, session_id: str) -> None:
        self._held.pop(session_id, None)
        self._watchers.saw_deleted(session_id)

    def _check_right(self, session_id: str, holder: _Holder | None, lease: Lease | None) -> None:
        """A write needs the current lease, or else that no other host has one."""
        if lease and not _is_current(lease, holder):
            raise errors.lease_lost(session_id)
        if not lease and holder and holder.store_id != self._id:
            raise errors.busy(session_id, holder.name)


def _is_current(lease: Lease, holder: _Holder | None) -> bool:
    return holder is not None and holder.fence == lease.fence


def _holders(db: Connection, ids: list[str], clause: str = "") -> dict[str, _Holder | None]:
    """Of the sessions that exist."""
    found = db.execute(
        "SELECT id, expires > clock_timestamp(), fence, holder, holder_id"
        f" FROM acp_bridge_sessions WHERE id = ANY (%s::text[]) {clause}",
        (ids,),
    )
    return {id_: _Holder(*holder) if leased else None for id_, leased, *holder in found}


def _lock(db: Connection, ids: list[str]) -> dict[str, _Holder | None]:
    """Always in the same order, so that two hosts cannot deadlock."""
    return _holders(db, ids, "ORDER BY id FOR UPDATE")


def _get(db: Connection, id_or_name: str) -> Row:
    found = db.execute(
        f"SELECT id, record, offered, version, {_LENGTH.format('id')}"
        f" FROM acp_bridge_sessions {_BY_ID_OR_NAME}",
        {"id": id_or_name, "name": _bytes(id_or_name)},
    ).fetchone()
    if not found:
        raise errors.not_found(id_or_name)
    session_id, record, offered, version, messages = found
    return Row(rows.stored_from(session_id, record, offered), version, messages)


def _check_free(db: Connection, record: Snapshot, replace: bool) -> None:
    as_id = None if "\0" in (record.name or "") else record.name
    query = "SELECT id FROM acp_bridge_sessions WHERE id IN (%s, %s) OR name = %s"
    found = db.execute(query, (record.id, as_id, _bytes(record.name)))
    errors.refuse_taken(record, [session_id for (session_id,) in found], replace)


def _add_messages(db: Connection, session_id: str, messages: Sequence[Message]) -> None:
    said = [(session_id, m.role, _bytes(m.text), len(m.text), _bytes(m.model)) for m in messages]
    db.insert(
        f"INSERT INTO acp_bridge_messages SELECT id, {_LENGTH.format('id')}"
        " + rank() OVER (ORDER BY n) - 1, role, text, chars, model::bytea"
        " FROM (VALUES) AS new (n, id, role, text, chars, model)",
        [(n, *row) for n, row in enumerate(said)],
    )


def _tails(db: Connection, keys: Iterable[Key]) -> dict[Key, Tail]:
    found = db.execute(
        "SELECT * FROM unnest(%s::text[], %s::text[]) AS keys (id, name), LATERAL"
        " (SELECT length, size FROM acp_bridge_chunks WHERE session_id = id AND stream = name"
        "  ORDER BY length DESC LIMIT 1) AS tail",
        _arrays(keys) or ([], []),
    )
    return {(session_id, stream): Tail(*tail) for session_id, stream, *tail in found}


def _carry_out(db: Connection, plan: Plan) -> None:
    if plan.drops:
        db.execute(
            "DELETE FROM acp_bridge_chunks"
            " WHERE (session_id, stream) IN (SELECT * FROM unnest(%s::text[], %s::text[]))",
            _arrays(plan.drops),
        )
    db.insert("INSERT INTO acp_bridge_chunks VALUES", plan.chunks)
    if plan.trims:
        db.execute(
            "DELETE FROM acp_bridge_chunks USING"
            " unnest(%s::text[], %s::text[], %s::bigint[], %s::bigint[])"
            "  AS trims (id, name, cut, newest), LATERAL"
            " (SELECT length AS oldest FROM acp_bridge_chunks WHERE session_id = id"
            "  AND stream = name AND (size > cut OR length = newest) ORDER BY length LIMIT 1) kept"
            " WHERE session_id = id AND stream = name AND length < oldest",
            _arrays((*key, size, plan.lengths[key]) for key, size in plan.trims.items()),
        )


def _arrays(values: Iterable[tuple[object, ...]]) -> list[list[object]]:
    """Rows as one array for each column, so that one statement takes any number of them."""
    return [list(column) for column in zip(*values, strict=True)]


def _columns_of(stored: Stored) -> dict[str, object]:
    return {**rows.columns_of(stored), "name": _bytes(stored.record.name)}


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode()


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="replace")
