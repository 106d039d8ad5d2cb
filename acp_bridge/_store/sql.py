"""The store: every statement that reads or writes a session, for both databases.

Each write is one transaction. It locks the session's row first, and then either carries a lease
that still stands or requires that no other host has one. Only a call for the holder and a sum of
usage are exempt, since neither changes what a turn runs under.

Each method is safe to cancel: it either raises having written nothing, or returns. There are two
exceptions. No shield holds back asyncio's `Task.cancel`, so write from a task that only a cancel
scope can cancel. And a database that goes away during a commit, and stays away, leaves the commit
in doubt, which its `store_failed` says.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from acp_bridge._model.snapshot import Snapshot, is_borrowed, keys_of, new_id
from acp_bridge._model.types import Message
from acp_bridge._model.usage import Usage, added
from acp_bridge._store import columns, errors, history
from acp_bridge._store.dialect import Db, Dialect
from acp_bridge._store.files import Copy, FileChanges, Index, Part
from acp_bridge._store.rows import (
    Access,
    CallStatus,
    Conversation,
    HistoryRow,
    Holder,
    Lease,
    LogPage,
    LogWrite,
    Progress,
    Row,
    Stored,
    Transcript,
    Turn,
    Update,
)
from acp_bridge._store.watchers import Condition, Watchers
from acp_bridge._util.threads import off_loop

_RECORDS_AT_ONCE = 200  # A long listing must hold up no other call.
_TURNS_AT_ONCE = 50
_PART_BYTES = 1024 * 1024
_LOG_BYTES_AT_ONCE = 1024 * 1024
_ABANDONED_CALL_SECONDS = 24 * 3600

_BY_KEY = "FROM acp_bridge_sessions WHERE id = :id OR name = :name ORDER BY id != :id LIMIT 1"
_OF_LAST_PAGE = "FROM acp_bridge_log WHERE session_id = s.id ORDER BY last_seq DESC LIMIT 1"
_TURN = "SELECT id, status, digest, log_after, outcome FROM acp_bridge_turns"


class SqlStore:
    """Owns the list of this host's leases. It knows nothing of processes or the order of calls."""

    def __init__(self, dialect: Dialect) -> None:
        self.lease_seconds = dialect.lease_seconds
        self.in_memory = dialect.in_memory
        self._dialect = dialect
        self._held: dict[str, Lease | None] = {}  # None while the lease is being taken.
        self._watchers = Watchers(self._progress_of)

    # Sessions

    async def create(
        self,
        stored: Stored,
        transcript: Transcript,
        access: Access,
        *,
        turns: Sequence[HistoryRow] = (),
        usage: Usage | None = None,
        copy: Copy | None = None,
        replace: bool = False,
    ) -> Row:
        """`session_exists` if the name is taken, or the id is and `replace` is false.

        Without `turns`, the history is made of the transcript.
        """
        session_id = stored.record.id
        row = Row(stored, access, usage or Usage(), new_id(), new_id(), len(transcript.messages))

        def create(db: Db) -> None:
            self._dialect.lock_keys(db, keys_of(stored.record))
            self._lock(db, session_id, None)
            _check_free(db, stored.record, replace)
            old = _progress(db, [session_id]).get(session_id) if replace else None
            conversations = _conversations(db, session_id) if old else []
            if old:
                self._delete(db, session_id)
            # One number is left out, so that a reader of the old log finds a gap and is told.
            log_start = old.log_length + 1 if old and old.log_length else 0
            db.run(
                "INSERT INTO acp_bridge_sessions (id, name, record, offered, usage, incarnation,"
                " version, permissions, policy_number, asks_forms, closed, transcript_is_whole,"
                " log_start, file_index) VALUES (:id, :name, :record, :offered, :usage,"
                " :incarnation, :version, :permissions, :policy_number, :asks_forms, :closed,"
                " :whole, :log_start, :file_index)",
                **columns.of_row(row),
                whole=transcript.whole,
                log_start=log_start,
                file_index=copy.index.model_dump_json() if copy else None,
            )
            _add_messages(db, session_id, 0, transcript.messages)
            history.add_all(db, session_id, turns or history.rows_for(transcript.messages))
            if copy and copy.files:  # They are the session's own, even if it only borrows them.
                provider, owner = stored.record.provider, stored.record.owner
                conversations.append(Conversation(provider, owner, copy.index.conversation))
            _add_conversations(db, session_id, [*conversations, *_own(stored.record)])
            for name, data in copy.files.items() if copy else ():
                _add_part(db, session_id, name, Part(0, data))

        await self._dialect.write(create)
        if replace:
            await self._after_delete(session_id)
        return row

    async def check_free(self, record: Snapshot, *, replace: bool = False) -> None:
        """Raise `session_exists` if `create` would."""
        await self._dialect.read(lambda db: _check_free(db, record, replace))

    async def find(self, id_or_name: str) -> tuple[str, str | None] | None:
        """A session's id and name, even if its record is damaged."""
        found = await self._read(f"SELECT id, name {_BY_KEY}", **columns.of_key(id_or_name))
        if not found:
            return None
        session_id, name = found[0]
        return session_id, None if name is None else name.decode(errors="replace")

    async def get(self, id_or_name: str) -> Row:
        """`session_not_found`, `record_damaged` or `unsupported` if it cannot be read."""
        return await self._dialect.read(lambda db: _get(db, id_or_name))

    async def records(
        self, *, after: str | None = None, limit: int | None = None
    ) -> list[Snapshot]:
        """Oldest first, from the one after session `after`. Damaged ones are logged and skipped."""
        last = 0
        if after is not None:
            query = "SELECT number FROM acp_bridge_sessions WHERE id = :id"
            found = await self._read(query, **columns.of_key(after))
            if not found:
                raise errors.not_found(after)
            last = found[0][0]
        records: list[Snapshot] = []
        while limit is None or len(records) < limit:
            size = min(_RECORDS_AT_ONCE, limit - len(records)) if limit else _RECORDS_AT_ONCE
            page = await self._read(
                "SELECT id, record, number FROM acp_bridge_sessions"
                " WHERE number > :last ORDER BY number LIMIT :size",
                last=last,
                size=size,
            )
            records += await off_loop(partial(columns.records_from, page))
            if len(page) < size:
                break
            last = page[-1][2]
        return records

    async def save(self, before: Row, update: Update, lease: Lease | None) -> Row | None:
        """The row afterwards. None, with nothing written, if the row is no longer `before`."""
        session_id, files = before.stored.record.id, update.files
        sets_index = ", file_index = :file_index" if files else ""

        def save(db: Db) -> Row | None:
            self._lock(db, session_id, lease)
            version, usage = _version_and_usage(db, session_id)
            if version != before.version:
                return None
            undone = update.undo_from
            after = Row(
                update.stored,
                update.access,
                added(usage, update.usage) if update.usage else usage,
                before.incarnation,
                update.id,
                undone.first_message if undone else before.messages + len(update.messages),
            )
            db.run(
                "UPDATE acp_bridge_sessions SET record = :record, offered = :offered,"
                " usage = :usage, version = :version, permissions = :permissions,"
                " policy_number = :policy_number, asks_forms = :asks_forms, closed = :closed"
                f"{sets_index} WHERE id = :id",
                **columns.of_row(after),
                file_index=files.index.model_dump_json() if files and files.index else None,
            )
            _add_messages(db, session_id, before.messages, update.messages)
            if update.turn:
                history.add(db, session_id, update.turn)
            if undone:
                history.undo(db, session_id, undone)
            # The earlier one too, since a session of an older format has not listed it.
            had, has = _own(before.stored.record), _own(update.stored.record)
            if had != has:
                _add_conversations(db, session_id, [*had, *has])
            if files:
                _change_files(db, session_id, files)
            if after.access.closed != before.access.closed:
                self._dialect.notify(db, [session_id])
            return after

        return await self._dialect.write(save)

    async def add_usage(self, session_id: str, usage: Usage) -> Usage:
        """Returns the new total. A side question adds to it whoever has the lease by then."""

        def add(db: Db) -> Usage:
            self._dialect.lock(db, session_id)
            total = added(_version_and_usage(db, session_id)[1], usage)
            statement = "UPDATE acp_bridge_sessions SET usage = :usage WHERE id = :id"
            db.run(statement, id=session_id, usage=total.model_dump_json())
            return total

        return await self._dialect.write(add)

    async def transcript(
        self, session_id: str, *, start: int = 0, chars: int | None = None
    ) -> Transcript:
        """From message `start` on, or as little of its end as exceeds `chars`. Empty if unknown."""
        first = ":start"
        if chars is not None:
            first = (
                "(SELECT coalesce(max(position), :start) FROM"
                " (SELECT position, sum(chars) OVER (ORDER BY position DESC) AS to_the_end"
                "  FROM acp_bridge_messages WHERE session_id = :id AND position >= :start) AS sums"
                " WHERE to_the_end > :chars)"
            )

        def read(db: Db) -> Transcript:
            found = db.rows(
                "SELECT transcript_is_whole, role, text, model FROM acp_bridge_sessions"
                f" LEFT JOIN acp_bridge_messages ON session_id = id AND position >= {first}"
                " WHERE id = :id ORDER BY position",
                id=session_id,
                start=start,
                chars=chars,
            )
            messages = [columns.message_from(session_id, *row[1:]) for row in found if row[1]]
            return Transcript(messages, whole=start > 0 or bool(found and found[0][0]))

        return await self._dialect.read(read)

    async def delete(self, session_id: str) -> None:
        def delete(db: Db) -> None:
            self._lock(db, session_id, None)
            self._delete(db, session_id)

        await self._dialect.write(delete)
        await self._after_delete(session_id)

    async def conversations(self, record: Snapshot) -> dict[Conversation, str | None]:
        """All that the session has had as its own, each with another session that now needs it."""
        had = await self._dialect.read(lambda db: _conversations(db, record.id))
        others = [other for other in await self.records() if other.id != record.id]
        users = {other.provider_session_id: other.id for other in others}
        return {each: users.get(each.id) for each in [*had, *_own(record)]}

    async def add_conversation(self, session_id: str, conversation: Conversation) -> None:
        def add(db: Db) -> None:
            self._dialect.lock(db, session_id)
            if db.rows("SELECT 1 FROM acp_bridge_sessions WHERE id = :id", id=session_id):
                _add_conversations(db, session_id, [conversation])

        await self._dialect.write(add)

    # The history

    async def history(
        self, session_id: str, *, after: str | None = None, limit: int | None = None
    ) -> list[tuple[HistoryRow, list[Message]]]:
        """The turns after the one with id `after`, each with the messages needed to show it."""
        last, turns = await self._position(session_id, after), list[Any]()
        while limit is None or len(turns) < limit:
            size = min(_TURNS_AT_ONCE, limit - len(turns)) if limit else _TURNS_AT_ONCE
            read = partial(history.page, session_id=session_id, after=last + len(turns), size=size)
            page = await self._dialect.read(read)
            turns += page
            if len(page) < size:
                break
        return turns

    async def history_rows(
        self, session_id: str, *, after: str | None = None, first_message: int = 0
    ) -> list[HistoryRow]:
        """The turns after the one with id `after`, other than those that end before a message."""
        position = await self._position(session_id, after)
        return await self._dialect.read(
            lambda db: history.rows_after(db, session_id, position, first_message)
        )

    async def whole_history(self, session_id: str) -> tuple[Transcript, list[HistoryRow]]:
        """The transcript and its turns. They agree even if another host is adding to them."""
        transcript, rows = await self.transcript(session_id), await self.history_rows(session_id)
        return transcript, [row for row in rows if row.end_message <= len(transcript.messages)]

    async def history_row(self, session_id: str, turn_id: str) -> HistoryRow:
        return await self._dialect.read(lambda db: history.row_of(db, session_id, turn_id))

    async def last_turn_id(self, session_id: str) -> str | None:
        query = "SELECT id FROM acp_bridge_history WHERE session_id = :id ORDER BY position DESC"
        found = await self._read(f"{query} LIMIT 1", id=session_id)
        return found[0][0] if found else None

    async def has_past_turn(self, session_id: str, turn_id: str) -> bool:
        query = "SELECT 1 FROM acp_bridge_history WHERE session_id = :session_id AND id = :id"
        return bool(await self._read(query, session_id=session_id, **columns.of_key(turn_id)))

    async def add_lost_turn(
        self, lease: Lease, turn_id: str, entry: bytes, point: str | None = None
    ) -> None:
        def add(db: Db) -> None:
            self._lock(db, lease.session_id, lease)
            history.add_lost(db, lease.session_id, turn_id, entry, point)

        await self._dialect.write(add)

    # The copy of the provider's files

    async def file_index(self, session_id: str) -> Index | None:
        query = "SELECT file_index FROM acp_bridge_sessions WHERE id = :id"
        found = await self._read(query, id=session_id)
        return columns.index_from(found[0][0]) if found and found[0][0] else None

    async def copy(self, session_id: str, index: Index) -> Copy:
        """The files that the index names. A later save may have left the copy not whole."""
        files = {}
        for name, entry in index.files.items():
            parts = await self._read(
                "SELECT data FROM acp_bridge_files"
                " WHERE session_id = :id AND name = :name AND start < :size ORDER BY start",
                id=session_id,
                name=name,
                size=entry.size,
            )
            files[name] = b"".join(data for (data,) in parts)[: entry.size]
        return Copy(index, files)

    # Leases

    async def acquire(self, session_id: str) -> tuple[Lease, Row]:
        """Take the lease, and read the row that it protects."""
        taken: list[Lease] = []

        def acquire(db: Db) -> None:
            self._lock(db, session_id, None)
            found = db.rows("SELECT fence FROM acp_bridge_sessions WHERE id = :id", id=session_id)
            if not found:
                raise errors.not_found(session_id)
            # The clock keeps a deleted session's fence from coming round again under its id.
            fence = max(found[0][0] + 1, time.time_ns())
            db.run(
                "UPDATE acp_bridge_sessions SET fence = :fence, holder = :holder,"
                " holder_id = :host_id WHERE id = :id",
                id=session_id,
                fence=fence,
                holder=errors.this_host(),
                host_id=self._dialect.host_id,
            )
            # Calls to the last holder are not ours to carry out. A living caller asks again.
            db.run(
                "UPDATE acp_bridge_calls SET status = 'answered', request = NULL, reply = :empty"
                " WHERE session_id = :id AND status = 'asked'",
                id=session_id,
                empty=b"",
            )
            statement = "DELETE FROM acp_bridge_calls WHERE session_id = :id AND made < :long_ago"
            db.run(statement, id=session_id, long_ago=int(time.time()) - _ABANDONED_CALL_SECONDS)
            taken.append(Lease(session_id, fence))
            self._dialect.begin_lease(db, taken[-1])

        if session_id in self._held:
            raise errors.busy(session_id, errors.this_host())
        self._held[session_id] = None
        try:
            await self._dialect.write(acquire)
            row = await self.get(session_id)
        except BaseException:
            self._held.pop(session_id, None)
            await self._dialect.release(taken)
            raise
        self._held[session_id] = taken[-1]
        return taken[-1], row

    async def renew(self, leases: Sequence[Lease]) -> dict[Lease, bool]:
        """Whether each was renewed or is lost. One whose row is locked is left out."""
        return await self._dialect.renew(leases) if leases else {}

    async def release(self, lease: Lease) -> None:
        """Never raises, and never waits long."""
        if self._held.get(lease.session_id) == lease:
            del self._held[lease.session_id]
        await self._dialect.release([lease])

    async def holder(self, session_id: str) -> Holder | None:
        return await self._dialect.holder(session_id)

    async def check_unleased(self, session_id: str) -> None:
        """Raise `session_busy`, naming the holder, if another host has the lease."""
        if not (self.in_memory or self._held.get(session_id)):
            self._refuse_another(session_id, await self.holder(session_id))

    # Submitted turns and the log

    async def accept_turn(self, lease: Lease, turn_id: str, digest: str | None) -> None:
        """It takes the place of an ended turn with that id."""

        def accept(db: Db) -> None:
            self._lock(db, lease.session_id, lease)
            db.run(
                "INSERT INTO acp_bridge_turns (session_id, id, status, digest)"
                " VALUES (:session_id, :id, 'accepted', :digest) ON CONFLICT (session_id, id)"
                " DO UPDATE SET status = 'accepted', digest = :digest, outcome = NULL",
                session_id=lease.session_id,
                id=turn_id,
                digest=digest,
            )

        await self._dialect.write(accept)

    async def turn(self, session_id: str, turn_id: str) -> Turn | None:
        query = f"{_TURN} WHERE session_id = :session_id AND id = :id"
        found = await self._read(query, session_id=session_id, **columns.of_key(turn_id))
        return Turn(*found[0]) if found else None

    async def unfinished_turns(self, session_id: str) -> list[Turn]:
        """The one that was sent comes first."""
        query = f"{_TURN} WHERE session_id = :id AND status != 'ended' ORDER BY status DESC"
        return [Turn(*row) for row in await self._read(query, id=session_id)]

    async def write_logs(self, writes: Sequence[LogWrite]) -> dict[Lease, bool]:
        """One commit for any number of sessions. Whether each was saved or has lost its lease.

        One whose row another transaction has locked is left out, so that it delays no other.
        """

        def write(db: Db) -> dict[Lease, bool]:
            stands = self._dialect.lock_leased(db, [each.lease for each in writes], wait=False)
            due = [each for each in writes if stands.get(each.lease)]
            pages = [
                (each.lease.session_id, each.page.after, each.page.last, each.size, each.page.data)
                for each in due
                if each.page.last > each.page.after
            ]
            db.insert("INSERT INTO acp_bridge_log VALUES ON CONFLICT DO NOTHING", pages)
            for each in due:
                _advance_turns(db, each)
                _trim_log(db, each)
            self._dialect.notify(db, [each.lease.session_id for each in due])
            return stands

        return await self._dialect.write(write)

    async def read_log(self, session_id: str, after: int) -> list[LogPage]:
        """A megabyte or so of the pages that end past `after`. Earlier ones may be gone."""
        later = "FROM acp_bridge_log WHERE session_id = :id AND last_seq > :after"
        first_size = f"SELECT size {later} ORDER BY last_seq LIMIT 1"
        stop = f"SELECT last_seq {later} AND size >= ({first_size}) + :bytes ORDER BY last_seq"
        found = await self._read(
            f"SELECT after_seq, last_seq, data {later}"
            f" AND last_seq < coalesce(({stop} LIMIT 1), :never) ORDER BY last_seq",
            id=session_id,
            after=after,
            bytes=_LOG_BYTES_AT_ONCE,
            never=2**63 - 1,
        )
        return [LogPage(*row) for row in found]

    # Calls to the host that has a session's lease

    async def add_call(self, session_id: str, call_id: str, request: bytes) -> Holder | None:
        """Returns the host that it is for. None, with nothing written, if no other host is."""

        def add(db: Db) -> Holder | None:
            holder = self._dialect.lock(db, session_id)
            if not holder or holder.host_id == self._dialect.host_id:
                return None
            db.insert(
                "INSERT INTO acp_bridge_calls (id, session_id, status, made, request) VALUES",
                [(call_id, session_id, "asked", int(time.time()), request)],
            )
            self._dialect.notify(db, [session_id])
            return holder

        return await self._dialect.write(add)

    async def claim_calls(self, lease: Lease) -> list[tuple[str, bytes]]:
        """The ids and requests of the waiting calls, in order. Their text leaves the store."""
        session_id = lease.session_id
        waiting = "WHERE session_id = :id AND status = 'asked'"
        query = f"SELECT id, request FROM acp_bridge_calls {waiting} ORDER BY number"
        requests = dict(await self._read(query, id=session_id))

        def claim(db: Db) -> list[tuple[str, bytes]]:
            self._lock(db, session_id, lease)
            statement = f"UPDATE acp_bridge_calls SET status = 'claimed', request = NULL {waiting}"
            claimed = []
            for call_id, request in requests.items():
                # Its caller may have withdrawn it since it was read.
                if db.run(f"{statement} AND id = :call_id", id=session_id, call_id=call_id):
                    claimed.append((call_id, request))
            self._dialect.notify(db, [session_id])
            return claimed

        return await self._dialect.write(claim)

    async def answer_call(self, session_id: str, call_id: str, reply: bytes) -> None:
        def answer(db: Db) -> None:
            statement = "UPDATE acp_bridge_calls SET status = 'answered', reply = :reply"
            db.run(f"{statement} WHERE id = :id", id=call_id, reply=reply)
            self._dialect.notify(db, [session_id])

        await self._dialect.write(answer)

    async def call(self, call_id: str) -> tuple[CallStatus | None, bytes]:
        """Its status, which is None if its row is gone, and its reply.

        An empty reply means that the next holder turned it back.
        """
        query = "SELECT status, reply FROM acp_bridge_calls WHERE id = :id"
        found = await self._read(query, id=call_id)
        return (found[0][0], found[0][1] or b"") if found else (None, b"")

    async def withdraw_call(self, session_id: str, call_id: str) -> bool:
        """False if it is no longer waiting. Otherwise it will never be carried out."""

        def withdraw(db: Db) -> bool:
            self._dialect.lock(db, session_id)  # The holder may be in the middle of claiming it.
            statement = "DELETE FROM acp_bridge_calls WHERE id = :id AND status = 'asked'"
            return db.run(statement, id=call_id) > 0

        return await self._dialect.write(withdraw)

    async def delete_call(self, call_id: str) -> None:
        statement = "DELETE FROM acp_bridge_calls WHERE id = :id"
        await self._dialect.write(lambda db: db.run(statement, id=call_id))

    # Waiting for other hosts

    async def progress(self, session_id: str) -> Progress:
        found = await self._progress_of([session_id])
        if session_id not in found:
            raise errors.not_found(session_id)
        return found[session_id]

    async def watch(self, session_id: str, until: Condition) -> None:
        """Wait until another host meets the condition, or deletes the session.

        It outlasts a database that is away, and needs `run` to be running.
        """
        await self._watchers.wait(session_id, until)

    async def run(self) -> None:
        """Look out for other hosts' writes, until cancelled."""
        await self._dialect.watch(self._watchers)

    async def close(self) -> None:
        try:
            await self._dialect.release([lease for lease in self._held.values() if lease])
        finally:
            await self._dialect.close()

    async def _read(self, query: str, /, **values: object) -> list[tuple[Any, ...]]:
        return await self._dialect.read(lambda db: db.rows(query, **values))

    async def _position(self, session_id: str, turn_id: str | None) -> int:
        if turn_id is None:
            return -1
        return await self._dialect.read(lambda db: history.position_of(db, session_id, turn_id))

    async def _progress_of(self, session_ids: list[str]) -> dict[str, Progress]:
        return await self._dialect.read(lambda db: _progress(db, session_ids))

    def _lock(self, db: Db, session_id: str, lease: Lease | None) -> None:
        """Lock the session's row, and raise unless this host may write to it."""
        if lease is None:
            self._refuse_another(session_id, self._dialect.lock(db, session_id))
        elif not self._dialect.lock_leased(db, [lease], wait=True)[lease]:
            raise errors.lease_lost(session_id)

    def _refuse_another(self, session_id: str, holder: Holder | None) -> None:
        if holder and holder.host_id != self._dialect.host_id:
            raise errors.busy(session_id, holder.name)

    def _delete(self, db: Db, session_id: str) -> None:
        db.run("DELETE FROM acp_bridge_sessions WHERE id = :id", id=session_id)
        self._dialect.forget(session_id)
        self._dialect.notify(db, [session_id])

    async def _after_delete(self, session_id: str) -> None:
        self._held.pop(session_id, None)
        await self._dialect.erase_deleted()


def _get(db: Db, id_or_name: str) -> Row:
    found = db.rows(f"SELECT {columns.OF_A_ROW} {_BY_KEY}", **columns.of_key(id_or_name))
    if not found:
        raise errors.not_found(id_or_name)
    return columns.row_from(found[0])


def _version_and_usage(db: Db, session_id: str) -> tuple[str, Usage]:
    found = db.rows("SELECT version, usage FROM acp_bridge_sessions WHERE id = :id", id=session_id)
    if not found:
        raise errors.not_found(session_id)
    version, usage = found[0]
    return version, columns.usage_from(session_id, usage)


def _check_free(db: Db, record: Snapshot, replace: bool) -> None:
    found = db.rows(
        "SELECT id FROM acp_bridge_sessions WHERE id IN (:own_id, :id) OR name = :name",
        own_id=record.id,
        **columns.of_key(record.name or record.id),
    )
    errors.refuse_taken(record, [session_id for (session_id,) in found], replace)


def _progress(db: Db, session_ids: list[str]) -> dict[str, Progress]:
    found = db.rows(
        "SELECT s.id, c.id, c.status, incarnation, closed, log_start,"
        f" coalesce((SELECT last_seq {_OF_LAST_PAGE}), log_start),"
        f" coalesce((SELECT size {_OF_LAST_PAGE}), 0)"
        " FROM acp_bridge_sessions AS s LEFT JOIN acp_bridge_calls AS c ON c.session_id = s.id"
        f" WHERE s.id {db.in_ids}",
        ids=session_ids,
    )
    progress: dict[str, Progress] = {}
    calls: dict[str, dict[str, CallStatus]] = {}
    for session_id, call_id, status, incarnation, closed, start, length, size in found:
        its_calls = calls.setdefault(session_id, {})
        if call_id:
            its_calls[call_id] = status
        progress[session_id] = Progress(incarnation, bool(closed), start, length, size, its_calls)
    return progress


def _add_messages(db: Db, session_id: str, first: int, messages: Sequence[Message]) -> None:
    rows = [
        (session_id, position, m.role, len(m.text), columns.as_bytes(m.model), m.text.encode())
        for position, m in enumerate(messages, first)
    ]
    db.insert("INSERT INTO acp_bridge_messages VALUES", rows)


def _own(record: Snapshot) -> list[Conversation]:
    """The conversation that it has now. A borrowed one is listed already, or is another's."""
    if not record.provider_session_id or is_borrowed(record):
        return []
    return [Conversation(record.provider, record.owner, record.provider_session_id)]


def _conversations(db: Db, session_id: str) -> list[Conversation]:
    query = "SELECT provider, owner, id FROM acp_bridge_conversations WHERE session_id = :id"
    return [Conversation(*map(bytes.decode, row)) for row in db.rows(query, id=session_id)]


def _add_conversations(db: Db, session_id: str, conversations: Sequence[Conversation]) -> None:
    rows = [(session_id, *map(str.encode, each)) for each in conversations]
    db.insert("INSERT INTO acp_bridge_conversations VALUES ON CONFLICT DO NOTHING", rows)


def _change_files(db: Db, session_id: str, changes: FileChanges) -> None:
    if not (changes.index and changes.index.files):
        db.run("DELETE FROM acp_bridge_files WHERE session_id = :id", id=session_id)
        return
    for name, part in changes.parts.items():
        if part.start == 0:
            statement = "DELETE FROM acp_bridge_files WHERE session_id = :id AND name = :name"
            db.run(statement, id=session_id, name=name)
        _add_part(db, session_id, name, part)


def _add_part(db: Db, session_id: str, name: str, part: Part) -> None:
    rows = [
        (session_id, name, part.start + offset, part.data[offset : offset + _PART_BYTES])
        for offset in range(0, len(part.data), _PART_BYTES)
    ]
    db.insert("INSERT INTO acp_bridge_files VALUES", rows)


def _advance_turns(db: Db, write: LogWrite) -> None:
    for turn in write.turns:
        db.run(
            "UPDATE acp_bridge_turns SET status = :status, outcome = :outcome,"
            " log_after = coalesce(:log_after, log_after)"
            " WHERE session_id = :session_id AND id = :id AND status != 'ended'",
            session_id=write.lease.session_id,
            **turn._asdict(),
        )


def _trim_log(db: Db, write: LogWrite) -> None:
    if write.size > write.keep:
        db.run(
            "DELETE FROM acp_bridge_log WHERE session_id = :id AND last_seq <"
            " (SELECT last_seq FROM acp_bridge_log WHERE session_id = :id AND size > :cut"
            "  ORDER BY last_seq LIMIT 1)",
            id=write.lease.session_id,
            cut=write.size - write.keep,
        )
