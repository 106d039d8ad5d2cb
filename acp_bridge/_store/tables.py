"""Reading and writing records. Every method blocks, and is one transaction."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import ValidationError

from acp_bridge._errors import BridgeError, quote
from acp_bridge._locks import lock, open_lock, unlock
from acp_bridge._store.database import connect
from acp_bridge._store.record import Snapshot, read_record
from acp_bridge._types import Message, Offered

logger = logging.getLogger("acp_bridge")


Row = tuple[str, str, str | None]
"""A message's role, text and model."""


class Stored(NamedTuple):
    record: Snapshot
    offered: Offered | None = None
    cost: float | None = None
    """The provider's running total, where that outlives its process."""


class Transcript(NamedTuple):
    messages: list[Message]
    whole: bool
    """False if the conversation began before the transcript did, as an adopted one does."""


class Tables:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._db = connect(directory)

    def close(self) -> None:
        self._db.close()

    def find(self, id_or_name: str) -> str:
        for query in (
            "SELECT id FROM sessions WHERE id = ?",
            "SELECT id FROM sessions WHERE name = ?",
        ):
            if row := self._db.execute(query, (id_or_name,)).fetchone():
                return str(row[0])
        raise _not_found(id_or_name)

    def read(self, session_id: str) -> Stored:
        query = "SELECT record, offered, cost FROM sessions WHERE id = ?"
        if not (row := self._db.execute(query, (session_id,)).fetchone()):
            raise _not_found(session_id)
        offered = None
        with suppress(ValidationError):  # only a cache: the next start fills it again
            offered = Offered.model_validate_json(row[1]) if row[1] else None
        return Stored(
            _record(session_id, row[0]), offered, row[2] if isinstance(row[2], float) else None
        )

    def records(self) -> list[Snapshot]:
        found = []
        for row in self._db.execute("SELECT id, record FROM sessions ORDER BY rowid").fetchall():
            try:
                found.append(_record(*row))
            except BridgeError as error:
                logger.warning("%s", error)
        return found

    def check_free(self, record: Snapshot, *, replace: bool = False) -> None:
        query = "SELECT id FROM sessions WHERE id IN (?, ?) OR name = ?"
        for (taken,) in self._db.execute(query, (record.id, record.name, record.name)).fetchall():
            if taken != record.id:
                fix = "Open it, or pick another name."
                raise BridgeError("session_exists", f"{quote(record.name)} names a session. {fix}")
            if not replace:
                fix = "Open it, or restore with replace=True or fork=True."
                raise BridgeError("session_exists", f"Session {record.id} exists. {fix}")

    def check_unleased(self, session_id: str) -> None:
        with self._writing(session_id):
            pass

    def insert(self, stored: Stored, transcript: Transcript, *, replace: bool) -> None:
        session_id = stored.record.id
        with self._writing(session_id):
            self.check_free(stored.record, replace=replace)
            self._db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
            self._put(stored)
            self._append(session_id, [(m.role, m.text, m.model) for m in transcript.messages])
            query = "UPDATE sessions SET transcript_is_whole = ? WHERE id = ?"
            self._db.execute(query, (transcript.whole, session_id))

    def update(
        self, session_id: str, change: Callable[[Stored], Stored], *, leased: bool
    ) -> tuple[Stored, Stored]:
        """Change the record as it stands on disk. Returns it before and after."""
        with self._writing(None if leased else session_id):
            before = self.read(session_id)
            if (after := change(before)) != before:
                self._put(after)
            return before, after

    def append(self, session_id: str, messages: Sequence[Row]) -> None:
        with self._writing(None):
            self._append(session_id, messages)

    def delete(self, session_id: str) -> None:
        with self._writing(session_id):
            self._db.execute("DELETE FROM sessions WHERE id = ?", (session_id,))
            if path := self._lease_path(session_id):
                path.unlink(missing_ok=True)

    def lease(self, session_id: str) -> tuple[BinaryIO | None, Stored]:
        """Take the lease, and read the record that it protects."""
        with self._writing(None):
            stored, path = self.read(session_id), self._lease_path(session_id)
            return (_take(path, session_id) if path else None), stored

    def count_messages(self, session_id: str) -> int:
        query = "SELECT coalesce(max(position) + 1, 0) FROM messages WHERE session_id = ?"
        return int(self._db.execute(query, (session_id,)).fetchone()[0])

    def transcript(self, session_id: str, start: int = 0, chars: int | None = None) -> Transcript:
        """The transcript from `start` on, or as little of its end as exceeds `chars`."""
        rows = self._db.execute(
            "SELECT role, text, model FROM messages WHERE session_id = ? AND position >= ?"
            " ORDER BY position DESC",
            (session_id, start),
        )
        found, size = [], 0
        for role, text, model in rows:
            try:
                found.append(Message(role=role, text=text, model=model))
            except ValidationError:
                message = f"The transcript of session {session_id} is damaged. Delete the session."
                raise BridgeError("record_damaged", message) from None
            size += len(text)
            if chars is not None and size > chars:
                break
        rows.close()
        query = "SELECT 1 FROM sessions WHERE id = ? AND transcript_is_whole"
        whole = start > 0 or bool(self._db.execute(query, (session_id,)).fetchone())
        return Transcript(found[::-1], whole)

    def _put(self, stored: Stored) -> None:
        record, offered, cost = stored
        self._db.execute(
            "INSERT INTO sessions (id, name, record, offered, cost)"
            " VALUES (:id, :name, :record, :offered, :cost) ON CONFLICT (id)"
            " DO UPDATE SET name = :name, record = :record, offered = :offered, cost = :cost",
            {
                "id": record.id,
                "name": record.name,
                "record": record.model_dump_json(),
                "offered": offered.model_dump_json() if offered else None,
                "cost": cost,
            },
        )

    def _append(self, session_id: str, messages: Sequence[Row]) -> None:
        if messages:
            numbered = enumerate(messages, self.count_messages(session_id))
            self._db.executemany(
                "INSERT INTO messages VALUES (?, ?, ?, ?, ?)",
                [(session_id, n, *row) for n, row in numbered],
            )

    @contextmanager
    def _writing(self, unleased: str | None) -> Iterator[None]:
        """A write transaction, refused if another host holds the lease of session `unleased`.

        Leases are only taken in here, so brief writers queue in SQLite and never see each other
        as busy, and no lease can be taken between this check and the commit.
        """
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            if unleased and (path := self._lease_path(unleased)) and path.exists():
                unlock(_take(path, unleased))
            yield

    def _lease_path(self, session_id: str) -> Path | None:
        return self._directory / "leases" / Path(session_id).name if self._directory else None


def _take(path: Path, session_id: str) -> BinaryIO:
    file = open_lock(path)
    if lock(file, wait=False):
        return file
    file.close()
    raise BridgeError(
        "session_busy",
        f"Session {session_id} is live in another host. Suspend or close it there, or fork it.",
        retryable=True,
    )


def _record(session_id: str, text: object) -> Snapshot:
    what = f"The record of session {quote(session_id)}"
    record = read_record(text if isinstance(text, str | bytes) else "", what)
    if record.id != session_id:
        raise BridgeError("record_damaged", f"{what} is another session's. Delete the session.")
    return record


def _not_found(id_or_name: str) -> BridgeError:
    return BridgeError(
        "session_not_found",
        f"No session has the id or name {quote(id_or_name)}. "
        "List the sessions, and check the state directory.",
    )
