"""Stores that an earlier release wrote."""

import json
import shutil
import sqlite3
from contextlib import closing

import anyio
import pytest

from acp_bridge import Message
from tests.store.support import execute
from tests.support import ROOT

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("kind", ["sqlite"])]


@pytest.fixture(autouse=True)
def format_1(db_path):
    shutil.copytree(ROOT / "tests" / "formats" / "1", db_path.parent)


async def test_hosts_that_race_to_migrate_lose_nothing(connect, db_path):
    execute(db_path, "UPDATE sessions SET cost = ? WHERE name = 'custom'", 0.1 + 0.2)
    kept = "SELECT rowid, id, name, offered, transcript_is_whole FROM sessions"
    custom = "SELECT record FROM sessions WHERE name = 'custom'"
    before, [(record,)] = execute(db_path, kept), execute(db_path, custom)

    rows = await anyio.gather(*(connect().get("review") for _ in range(6)))

    assert [(row.stored.record.model, row.messages) for row in rows] == [("fake-large", 2)] * 6
    assert (await connect().transcript(rows[0].stored.record.id)).messages == [
        Message(role="user", text="héllo"),
        Message(role="assistant", text="fake-large heard: héllo", model="fake-large"),
    ]
    assert (execute(db_path, kept), execute(db_path, "PRAGMA user_version")) == (before, [(2,)])
    moved = json.loads(record) | {"format_version": 2, "cost_total": 0.1 + 0.2}
    assert json.loads(execute(db_path, custom)[0][0]) == moved
    assert (await connect().get("custom")).stored.record.cost_total == 0.1 + 0.2


@pytest.mark.parametrize("garbage", ["{", "[]", "{}", b"\xff", 7])
async def test_a_damaged_record_does_not_stop_the_migration(store, db_path, garbage):
    execute(db_path, "UPDATE sessions SET cost = 1.5, record = ? WHERE name = 'custom'", garbage)
    before = execute(db_path, "SELECT record, cost FROM sessions")
    assert [record.name for record in await store.records()] == ["review"]
    assert execute(db_path, "SELECT record, cost FROM sessions") == before


async def test_the_migration_waits_for_an_older_host_that_is_writing(store, db_path):
    with closing(sqlite3.connect(db_path, isolation_level=None)) as older:
        older.execute("BEGIN IMMEDIATE")
        older.execute("UPDATE sessions SET name = 'renamed' WHERE name = 'review'")
        with anyio.move_on_after(0.2) as waiting:
            await store.find("review")
        older.execute("COMMIT")
    assert waiting.cancelled_caught
    assert await store.find("renamed")
