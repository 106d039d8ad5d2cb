"""What the tests of the store share."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from acp_bridge import Message, Snapshot
from acp_bridge._model.snapshot import new_id
from acp_bridge._store.rows import Access, LogPage, LogWrite, Stored, Transcript, Update
from tests import postgres
from tests.support import ROOT

KINDS = [
    "memory",
    "sqlite",
    pytest.param("postgres", marks=pytest.mark.postgres),
    pytest.param("pgbouncer", marks=pytest.mark.postgres),
]
FORMATS = ROOT / "tests" / "formats"
shared = pytest.mark.parametrize("kind", KINDS[1:])
"""For a test of several hosts, which cannot share a store in memory."""
both_databases = pytest.mark.parametrize("kind", KINDS[1:3])


def stored(session_id="a", **fields):
    return Stored(Snapshot(id=session_id, provider="fake", owner="digest", cwd="/", **fields))


def said(*texts):
    return [Message(role="user", text=text) for text in texts]


async def create(store, session_id="a", *, texts=(), whole=True, replace=False, **fields):
    transcript = Transcript(said(*texts), whole)
    return await store.create(stored(session_id, **fields), transcript, Access(), replace=replace)


async def save(store, row, lease, *texts, files=None, **fields):
    """Adds these messages, and sets these fields of the record."""
    after = row.stored._replace(record=row.stored.record.model_copy(update=fields))
    update = Update(new_id(), after, row.access, said(*texts), files=files)
    return await store.save(row, update, lease)


def page(lease, number, data=b"x", *, keep=2**40, turns=()):
    """The write of this entry to a log whose entries are all of one size."""
    return LogWrite(lease, LogPage(number - 1, number, data), number * len(data), keep, turns)


def execute(where, statement, *values):
    """`where` is a PostgreSQL URL, or the path of a SQLite file."""
    if isinstance(where, str):
        return postgres.execute(where, statement.replace("?", "%s"), *values)
    with closing(sqlite3.connect(where)) as db, db:
        return db.execute(statement, values).fetchall()


def load(folder, url, db_path):
    """Put one of `tests/formats` in the store's place."""
    if url:
        dump = (FORMATS / folder / "postgres.sql").read_text(encoding="utf-8")
        postgres.execute(url, f"{dump} RESET ALL")  # A pooler would pass the dump's settings on.
    else:
        db_path.parent.mkdir()
        shutil.copy(FORMATS / folder / "sessions.db", db_path)


def add_records(db_path, records):
    """Many at once, as JSON by their ids."""
    with closing(sqlite3.connect(db_path)) as db, db:
        db.executemany(
            "INSERT INTO acp_bridge_sessions (id, record, incarnation, version,"
            " transcript_is_whole) VALUES (?, ?, '', '', TRUE)",
            records.items(),
        )
