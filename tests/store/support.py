"""What the tests of the stores share."""

import sqlite3
from contextlib import closing

import pytest

from acp_bridge import Message, Snapshot
from acp_bridge._store.rows import Stored, Transcript

KINDS = [
    "memory",
    "sqlite",
    pytest.param("postgres", marks=pytest.mark.postgres),
    pytest.param("pgbouncer", marks=pytest.mark.postgres),
]
EMPTY = Transcript([], whole=True)
shared = pytest.mark.parametrize("kind", KINDS[1:])
"""For a test of several hosts, which cannot share a store in memory."""


def stored(session_id="a", **fields):
    return Stored(Snapshot(id=session_id, provider="fake", owner="digest", cwd="/", **fields))


def said(*texts):
    return [Message(role="user", text=text) for text in texts]


def execute(db_path, statement, *values):
    with closing(sqlite3.connect(db_path)) as db, db:
        return db.execute(statement, values).fetchall()
