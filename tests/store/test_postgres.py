"""What only a database on the network does: go away, lose an answer, and outlive a frozen host."""

import logging
import signal
import socket
import sys
import traceback
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from acp_bridge import BridgeError, Usage
from acp_bridge._store import open_store, postgres_connection
from acp_bridge._store.files import FileChanges, Index, Part, entries_of
from tests.postgres import PASSWORD, USER, execute
from tests.store.support import create, page, said, save
from tests.support import ROOT, both_backends, raises, until

pytestmark = [*both_backends, pytest.mark.postgres]
direct_and_pooled = pytest.mark.parametrize("kind", ["postgres", "pgbouncer"])


@pytest.fixture
def kind():
    return "postgres"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(postgres_connection, "_AWAY_SECONDS", 0.3)


async def acquire_once_free(store, session_id="a"):
    with anyio.fail_after(20):
        while True:
            try:
                return await store.acquire(session_id)
            except BridgeError as error:
                assert error.kind == "session_busy"
            await anyio.sleep(0.05)


async def test_a_lease_that_has_expired_is_lost_though_nobody_took_it(store, url):
    for session_id in "ab":
        await create(store, session_id)
    (lost, row), (kept, _) = await store.acquire("a"), await store.acquire("b")
    execute(url, "UPDATE acp_bridge_sessions SET expires = now() WHERE id = 'a'")
    execute(url, "UPDATE acp_bridge_sessions SET expires = now() + '10 s' WHERE id = 'b'")
    assert await store.renew([lost, kept]) == {lost: False, kept: True}
    assert execute(url, "SELECT id FROM acp_bridge_sessions WHERE expires > now() + '15 s'") == [
        ("b",)
    ]
    with raises("session_busy", "lost its lease"):
        await save(store, row, lost, "late")
    assert await store.write_logs([page(lost, 1)]) == {lost: False}
    assert (await store.get("a"), await store.read_log("a", 0)) == (row, [])


@direct_and_pooled
@pytest.mark.slow
async def test_a_host_frozen_inside_a_transaction_gives_way_and_writes_nothing(store, url):
    await create(store)
    host = f"""
import anyio, os, signal
from acp_bridge import BridgeError, Message
from acp_bridge._store import open_store
from acp_bridge._store.rows import Update

class Freezing(list):
    def __iter__(self):  # the row is locked by now
        os.write(1, b"freezing\\n")
        signal.raise_signal(signal.SIGSTOP)  # kill() would let this thread run on for a moment
        return super().__iter__()

async def main():
    store = open_store(None, True, {url!r}, 2)
    lease, row = await store.acquire("a")
    messages = Freezing([Message(role="user", text="late")])
    try:
        await store.save(row, Update("u", row.stored, row.access, messages), lease)
    except BridgeError as error:
        os.write(1, str(error).encode())
anyio.run(main)
"""
    command = [sys.executable, "-c", host]
    async with await anyio.open_process(command, cwd=ROOT, stderr=None) as frozen:
        try:
            assert await frozen.stdout.receive() == b"freezing\n"
            lease, row = await acquire_once_free(store)
            await save(store, row, lease, "the new holder's")
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert b"lost its lease" in await frozen.stdout.receive()
    assert (await store.transcript("a")).messages == said("the new holder's")


@direct_and_pooled
async def test_a_restart_loses_no_lease_write_or_watch(store, connect, postgres, monkeypatch):
    monkeypatch.setattr(postgres_connection, "_AWAY_SECONDS", 60)
    await create(store)
    other, (lease, _) = connect(), await store.acquire("a")
    async with anyio.create_task_group() as group:
        group.start_soon(other.run)
        await other.watch("a", lambda now: True)
        watch = group.start_soon(other.watch, "a", lambda now: now.log_length == 1)
        postgres.stop()
        write = group.start_soon(store.write_logs, [page(lease, 1)])
        await anyio.to_thread.run_sync(postgres.start)
        await watch
        assert await write == {lease: True}
        group.cancel_scope.cancel()
    assert await store.renew([lease]) == {lease: True}


async def test_a_database_that_stays_away_is_a_retryable_error(store, postgres, impatient):
    await create(store)
    lease, row = await store.acquire("a")
    postgres.stop()
    try:
        with raises("store_failed", f"at 127.0.0.1:{postgres.port} cannot be used") as caught:
            await save(store, row, lease, "not saved")
        await store.release(lease)
    finally:
        postgres.start()
    assert caught.value.retryable
    assert (await store.acquire("a"))[1] == row  # its own lease, which it could not release


async def test_a_silent_database_holds_up_no_cancel_and_no_call_for_ever(
    store, connect, postgres, monkeypatch, impatient
):
    row, other = await create(store), connect()
    await other.get("a")
    with postgres.frozen(), anyio.fail_after(10):
        with anyio.move_on_after(0.1) as scope:
            await store.delete("a")
        with monkeypatch.context() as patch, raises("store_failed", "no answer in 0.3 s"):
            patch.setattr(postgres_connection, "_ANSWER_SECONDS", 0.3)
            await other.get("a")
    assert (scope.cancelled_caught, await store.get("a")) == (True, row)


@asynccontextmanager
async def relay(postgres, url, on_commit):
    """Yields a URL whose COMMITs go through `on_commit(commit)`, which ends the connection."""

    async def serve(client):
        async def answers():
            with suppress(anyio.BrokenResourceError):
                async for data in server:
                    await client.send(data)

        async with client, await anyio.connect_tcp("127.0.0.1", postgres.port) as server:
            async with anyio.create_task_group() as group:
                group.start_soon(answers)
                with suppress(anyio.BrokenResourceError):
                    async for data in client:
                        if on_commit and b"COMMIT\0" in data:
                            break
                        await server.send(data)
                group.cancel_scope.cancel()
            if b"COMMIT\0" in data and on_commit.pop() == "answer lost":
                await server.send(data)
                await server.receive()

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(anyio.abc.SocketAttribute.local_port)
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, serve)
        yield url.replace(f":{postgres.port}/", f":{port}/")
        group.cancel_scope.cancel()


@pytest.mark.parametrize("fault", ["answer lost", "commit lost"])
async def test_a_write_whose_commit_is_in_doubt_happens_once(connect, postgres, url, fault):
    faults = []
    async with relay(postgres, url, faults) as relayed:
        store = connect(relayed)
        await store.find("a")

        async def despite_fault(call):
            faults.append(fault)
            result = await call
            assert not faults
            return result

        await despite_fault(create(store))
        lease, row = await despite_fault(store.acquire("a"))
        row = await despite_fault(save(store, row, lease, "once", model="m"))
        usage = await despite_fault(store.add_usage("a", Usage(input_tokens=1)))
        assert await despite_fault(store.write_logs([page(lease, 1)])) == {lease: True}
        row = row._replace(usage=usage)
        assert usage.input_tokens == 1
        assert (await store.get("a"), row.messages) == (row, 1)
        await store.close()


async def test_a_direct_address_brings_notifications_past_pgbouncer(
    store, connect, postgres, pgbouncer_url, url, monkeypatch
):
    monkeypatch.setattr("acp_bridge._store.postgres._POLL_SECONDS", 600)
    monkeypatch.setattr("acp_bridge._store.postgres._RECHECK_SECONDS", 600)
    await create(store)
    lease, _ = await store.acquire("a")
    pooled = connect(f"{pgbouncer_url}?listen_port={postgres.port}")
    listeners = "SELECT 1 FROM pg_stat_activity WHERE query = 'LISTEN acp_bridge'"
    async with anyio.create_task_group() as group:
        group.start_soon(pooled.run)
        for length in (1, 2, 3):
            watch = group.start_soon(pooled.watch, "a", lambda now, n=length: now.log_length == n)
            await until(lambda: execute(url, listeners))
            await store.write_logs([page(lease, length)])
            with anyio.fail_after(20):
                await watch
        group.cancel_scope.cancel()


async def test_a_newer_format_is_refused_and_a_damaged_record_hides_no_other(store, connect, url):
    for session_id in "ab":
        await create(store, session_id)
    execute(url, "UPDATE acp_bridge_sessions SET record = '{' WHERE id = 'a'")
    assert [record.id for record in await store.records()] == ["b"]
    with raises("record_damaged"):
        await store.acquire("a")
    await store.delete("a")
    execute(url, "UPDATE acp_bridge_format SET version = 4")
    with raises("unsupported", "format 4"):
        await connect().get("b")


@pytest.mark.parametrize(
    ("template", "error_kind"),
    [
        ("postgresql://{user}:hunter2x@{server}/postgres", "store_failed"),
        ("postgresql://{server}/postgres?user={user}&password=hunter2x", "store_failed"),
        ("postgresql://{user}:{password}@{server}/missing", "store_failed"),
        ("postgresql://{user}:hunter2x@{closed}/postgres", "store_failed"),
        ("postgresql://{user}:a@hunter2x@{server}/postgres", "invalid_argument"),
        ("postgresql://{user}:1/hunter2x@{server}/postgres", "invalid_argument"),
        ("postgresql://{user}:hunter2x%zz@{server}/postgres", "invalid_argument"),
        ("postgresql://{user}:hunter2x/postgres", "invalid_argument"),
        ("postgresql://{server}/postgres?password=a&hunter2x", "invalid_argument"),
        ("mysql://{user}:hunter2x@{server}/postgres", "invalid_argument"),
    ],
)
async def test_no_error_or_log_shows_the_password(postgres, caplog, template, error_kind):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as unused, raises(error_kind) as caught:
        unused.bind(("127.0.0.1", 0))
        server, closed = (f"127.0.0.1:{port}" for port in (postgres.port, unused.getsockname()[1]))
        url = template.format(user=USER, password=PASSWORD, server=server, closed=closed)
        await open_store(None, True, url).get("a")
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert "hunter2x" not in shown and PASSWORD not in shown
    assert caught.value.__context__ is None


async def test_without_the_extra_the_error_says_how_to_install_it():
    program = """
import sys
sys.modules["psycopg"] = None
from acp_bridge._store import open_store
open_store(None, True, "postgresql:///unused")
"""
    done = await anyio.run_process([sys.executable, "-c", program], check=False)
    assert b"pip install '.[postgres]'" in done.stderr


@pytest.mark.slow
async def test_writes_too_large_for_one_statement_land_whole_and_in_order(store):
    texts = ["x" * 9_000_000, *map(str, range(2500))]
    row = await create(store, texts=texts)
    assert [message.text for message in (await store.transcript("a")).messages] == texts
    data = b"".join(bytes([n]) * 2**20 for n in range(20))
    index = Index(conversation="c", files=entries_of({"file": data}))
    await save(store, row, None, files=FileChanges(index, {"file": Part(0, data)}))
    assert (await store.copy("a", index)).is_whole


async def test_leases_that_are_released_together_take_few_writes(store, url):
    ids = [f"s{n}" for n in range(20)]
    await anyio.gather(*(create(store, each) for each in ids))
    taken = await anyio.gather(*map(store.acquire, ids))
    await anyio.gather(*(store.release(lease) for lease, _ in taken))
    query = "SELECT xmin::text FROM acp_bridge_sessions WHERE fence > 0 AND expires IS NULL"
    assert len(transactions := execute(url, query)) == 20 and len(set(transactions)) <= 2
