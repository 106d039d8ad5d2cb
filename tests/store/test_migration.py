"""Migrating a store that is damaged, large or in use. `test_formats.py` has what is kept."""

import json
import signal
import sqlite3
import sys
import time
from contextlib import closing

import anyio
import pytest

from acp_bridge._store import migrations
from acp_bridge._store.rows import Access
from tests.store.support import KINDS, both_databases, execute, load, said
from tests.support import raises, until

pytestmark = pytest.mark.anyio
on_sqlite = pytest.mark.parametrize("kind", KINDS[1:2])
on_postgres = pytest.mark.parametrize("kind", KINDS[2:3])
NAMES = ["custom", "review", "fork", "files", "served", "lost"]


@pytest.fixture
def format_1(db_path):
    load("1", None, db_path)


@pytest.fixture
def old(url, db_path):
    """Runs a statement on a store of format 2. A table's name is written as `{}chunks`."""
    load("2", url, db_path)

    def run(statement, *values):
        statement = statement.replace("{}", "acp_bridge_" if url else "")
        return execute(url or db_path, statement, *values)

    return run


async def names_in(store):
    return [record.name for record in await store.records()]


@on_sqlite
async def test_hosts_that_race_to_migrate_format_1_lose_nothing(format_1, connect, db_path):
    execute(db_path, "UPDATE sessions SET cost = ? WHERE name = 'custom'", 0.1 + 0.2)
    before = [name for (name,) in execute(db_path, "SELECT name FROM sessions ORDER BY rowid")]
    rows = await anyio.gather(*(connect().get("review") for _ in range(6)))
    assert [(row.stored.record.model, row.messages) for row in rows] == [("fake-large", 2)] * 6
    assert await names_in(connect()) == before
    assert (await connect().get("custom")).stored.record.cost_total == 0.1 + 0.2
    assert execute(db_path, "PRAGMA user_version") == [(3,)]


@on_sqlite
@pytest.mark.parametrize("garbage", ["{", "[]", "{}", b"\xff", "7"])
async def test_a_damaged_record_of_format_1_is_kept_as_it_is(format_1, store, db_path, garbage):
    execute(db_path, "UPDATE sessions SET cost = 1.5, record = ? WHERE name = 'custom'", garbage)
    assert await names_in(store) == ["review"]
    assert (garbage,) in execute(db_path, "SELECT record FROM acp_bridge_sessions")


@pytest.mark.parametrize("kind", KINDS[1:])
async def test_hosts_that_race_to_migrate_format_2_lose_nothing(old, connect):
    assert await anyio.gather(*(names_in(connect()) for _ in range(4))) == (NAMES,) * 4


@both_databases
@pytest.mark.parametrize("garbage", [b"", b"\xff\0{", b"{}", b'{"permissions": "root"}'])
async def test_damaged_streams_stop_nothing_and_widen_no_policy(old, store, garbage):
    old("UPDATE {}chunks SET data = ?", garbage)
    old("UPDATE {}chunks SET start = length WHERE stream = 'log' AND start = 0")
    old("UPDATE {}sessions SET record = '{' WHERE record LIKE ?", '%"name":"custom"%')
    assert await names_in(store) == NAMES[1:]
    assert await store.find("custom")
    assert (await store.get("served")).access == Access("deny", 1)
    review = await store.get("review")
    assert (review.messages, review.usage.cost) == (4, None)
    assert await store.read_log(review.stored.record.id, 0)
    unfinished = await store.unfinished_turns((await store.find("lost"))[0])
    assert [turn.status for turn in unfinished] == ["sent"]


@on_sqlite
async def test_a_message_is_counted_to_its_end_though_it_has_a_nul(old, store):
    [(session_id,)] = old("SELECT id FROM sessions WHERE name = 'lost'")
    old("DELETE FROM messages WHERE session_id = ?", session_id)
    for position, text in enumerate(["one", "two", "\0ééé"]):
        old("INSERT INTO messages VALUES (?, ?, 'user', ?, NULL)", session_id, position, text)
    assert (await store.transcript(session_id, chars=3)).messages == said("\0ééé")
    assert (await store.transcript(session_id, chars=4)).messages == said("two", "\0ééé")


@both_databases
@pytest.mark.slow
async def test_a_migration_that_is_killed_leaves_the_old_store_whole(old, store, url, db_path):
    host = """
import anyio, os, signal, sys
from acp_bridge._store import migrations, open_store

def copy_or_die(*arguments, copy=migrations._copy_sessions, **options):
    return copy(*arguments, **options) or os.kill(os.getpid(), signal.SIGKILL)

migrations._copy_sessions = copy_or_die
anyio.run(open_store(sys.argv[1], True, sys.argv[2] or None).records)
"""

    def contents():
        version = "SELECT version FROM acp_bridge_format" if url else "PRAGMA user_version"
        columns = "CAST(t AS text)" if url else "*"  # psycopg cannot load an endless time.
        tables = ("sessions", "messages", "chunks")
        return old(version), [old(f"SELECT {columns} FROM {{}}{name} AS t") for name in tables]

    before = contents()
    command = [sys.executable, "-c", host, db_path.parent, url or ""]
    assert (await anyio.run_process(command, check=False)).returncode == -signal.SIGKILL
    assert contents() == before
    assert await names_in(store) == NAMES


@on_sqlite
async def test_an_older_hosts_write_is_waited_for_and_is_its_last(old, store, db_path):
    with closing(sqlite3.connect(db_path, isolation_level=None)) as older:
        older.execute("BEGIN IMMEDIATE")
        older.execute("UPDATE sessions SET name = 'renamed' WHERE name = 'review'")
        with anyio.move_on_after(0.2) as waiting:
            await store.find("review")
        older.execute("COMMIT")
        assert waiting.cancelled_caught
        assert await store.find("renamed")
        for table in ("sessions", "messages", "chunks"):
            with pytest.raises(sqlite3.OperationalError, match="no such table"):
                older.execute(f"DELETE FROM {table}")


@on_postgres
async def test_an_older_replicas_write_is_waited_for_and_is_its_last(old, store, url):
    import psycopg

    receipt = "INSERT INTO acp_bridge_receipts VALUES (gen_random_uuid(), 1)"
    with psycopg.connect(url) as older:
        older.execute(receipt)
        async with anyio.create_task_group() as group:
            finding = group.start_soon(store.find, "renamed")
            await until(lambda: old("SELECT 1 FROM pg_locks WHERE NOT granted"))
            older.execute("UPDATE acp_bridge_sessions SET name = 'renamed' WHERE name = 'review'")
            older.commit()
            assert await finding
        with pytest.raises(psycopg.errors.UndefinedTable):
            older.execute(receipt)


@on_postgres
async def test_an_older_replicas_lease_runs_out_before_it_is_taken(old, store):
    old("UPDATE {}sessions SET expires = now() + '1 h' WHERE name = 'lost'")
    [(session_id, fence)] = old("SELECT id, fence FROM {}sessions WHERE name = 'lost'")
    with raises("session_busy", "a host"):
        await store.acquire(session_id)
    old("UPDATE {}sessions SET expires = now()")
    assert (await store.acquire(session_id))[0].fence > fence


@on_postgres
async def test_a_migration_outlasts_the_usual_timers(old, connect, url, monkeypatch):
    def slowly(db, *arguments, copy=migrations._copy_sessions, **options):
        db.run("SELECT pg_sleep(1.5)")
        time.sleep(0.4)
        return copy(db, *arguments, **options)

    monkeypatch.setattr(migrations, "_copy_sessions", slowly)
    monkeypatch.setattr("acp_bridge._store.postgres_connection._ANSWER_SECONDS", 1)
    store = connect(f"{url}?options=-c%20statement_timeout%3D1000", lease_seconds=1)
    assert await names_in(store) == NAMES


@on_postgres
async def test_migrated_tables_are_the_same_as_new_ones(old, connect, url, postgres, monkeypatch):
    monkeypatch.setattr(migrations, "_POSTGRES_SESSIONS_AT_ONCE", 4)
    new_url = postgres.new_database()
    assert (await names_in(connect()), await names_in(connect(new_url))) == (NAMES, [])
    names = (
        "SELECT relname FROM pg_class WHERE relname ^@ 'acp_bridge' UNION"
        " SELECT conname FROM pg_constraint WHERE conname ^@ 'acp_bridge' ORDER BY 1"
    )
    assert execute(url, names) == execute(new_url, names)


@on_sqlite
async def test_the_file_hardly_grows_and_keeps_no_second_copy(old, store, db_path):
    [(record,)] = old("SELECT record FROM sessions WHERE name = 'lost'")
    ids = [f"s{n}" for n in range(20)]
    for each in ids:
        text = json.dumps(json.loads(record) | {"id": each})
        old("INSERT INTO sessions (id, record) VALUES (?, ?)", each, text)
        old("INSERT INTO messages VALUES (?, 0, 'user', ?, NULL)", each, f"by {each}." * 30_000)
    before = db_path.stat().st_size
    await store.records()
    assert sum(path.stat().st_size for path in db_path.parent.iterdir()) < 1.2 * before
    await store.delete("s19")
    # By another process, since closing a file drops this one's locks on it.
    for text, status in [("by s19.", 1), ("by s18.", 0)]:
        found = await anyio.run_process(["grep", "-rqF", text, db_path.parent], check=False)
        assert found.returncode == status
