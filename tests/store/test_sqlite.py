"""What SQLite's own ways could break: threads, forks, its one write lock and its log."""

import asyncio
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager

import anyio
import pytest

from acp_bridge._store import sqlite_file
from acp_bridge._store.sqlite_file import Database
from tests.store.support import add_records, create, execute, stored
from tests.support import raises, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def kind():
    return "sqlite"


@contextmanager
def locked_by_another_host(db_path):
    with closing(sqlite3.connect(db_path, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


async def test_a_call_that_asyncio_cancels_ends_before_the_connection_is_closed(db_path):
    database, began, go_on, order = (
        Database(db_path.parent),
        threading.Event(),
        threading.Event(),
        [],
    )

    def work(db):
        began.set()
        go_on.wait()
        order.append(db.execute("SELECT 'worked'").fetchone()[0])

    async def use():
        try:
            await database.run(work)
        finally:
            order.append("cancelled")
            await database.close()

    task = asyncio.create_task(use())
    await until(began.is_set)
    for _ in range(3):
        task.cancel()
        await anyio.wait_all_tasks_blocked()
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert order == ["worked", "cancelled"]


async def test_an_acquire_that_asyncio_cancels_keeps_no_lease(store, connect):
    await create(store)
    other = connect()
    for n in range(30):
        try:
            async with asyncio.timeout(n / 10_000):
                lease, _ = await store.acquire("a")
            await store.release(lease)
        except TimeoutError:
            pass
        await other.check_unleased("a")


async def test_a_wait_for_another_host_holds_up_no_read_and_can_be_cancelled(store, db_path):
    row = await create(store)
    with locked_by_another_host(db_path), anyio.fail_after(10):
        waiting = asyncio.create_task(store.delete("a"))
        for _ in range(3):
            assert await store.get("a") == row
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        await store.close()
    assert execute(db_path, "SELECT id FROM acp_bridge_sessions") == [("a",)]


async def test_a_lock_that_is_never_released_is_an_error(store, db_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "_BUSY_SECONDS", 0.1)
    await create(store)
    with locked_by_another_host(db_path), raises("store_failed", "locked for 0.1 s") as caught:
        await store.acquire("a")
    assert caught.value.retryable


@pytest.mark.slow
async def test_a_long_listing_lets_other_calls_through(store, db_path):
    await create(store)
    ids = [f"s{n}" for n in range(3000)]
    add_records(
        db_path, {each: stored(each).record.model_dump_json() for each in ids} | {"s7": "{"}
    )
    ids.remove("s7")
    listing, meanwhile = asyncio.create_task(store.records()), 0
    while not listing.done():
        await store.get("a")
        meanwhile += 1
    assert [record.id for record in listing.result()] == ["a", *ids]
    assert meanwhile >= 10
    assert [record.id for record in await store.records(after="a", limit=450)] == ids[:450]


@pytest.mark.parametrize("replace", [False, True], ids=["deleted", "replaced"])
async def test_a_transcript_that_is_gone_is_in_no_file(store, connect, db_path, replace):
    await create(store, texts=["a private word " * 1000])
    await connect().get("a")

    def readable():  # by another process, since closing a file drops this one's locks on it
        return subprocess.run(["grep", "-rq", "private word", db_path.parent]).returncode == 0

    assert readable()
    await (create(store, replace=True) if replace else store.delete("a"))
    assert not readable()
