"""A row that stays locked, a slow link, and a connection that is refused."""

import socket
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import anyio
import pytest

from acp_bridge import AgentInfo, Bridge, Offered
from acp_bridge._store import postgres_connection
from acp_bridge._store.rows import Access, Transcript, Turn
from tests.postgres import PASSWORD, USER, execute
from tests.store.support import create, page, said, save, stored
from tests.support import raises, until

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
LARGE = "x" * 900_000


@pytest.fixture
def kind():
    return "postgres"


@contextmanager
def row_locked(url, session_id):
    import psycopg

    with psycopg.connect(url) as db:
        db.execute("SELECT FROM acp_bridge_sessions WHERE id = %s FOR UPDATE", [session_id])
        yield


@pytest.mark.slow
async def test_a_row_locked_for_longer_than_the_lease_fails_only_its_session(url, fake, cwd):
    gated = [{"say": "before "}, {"wait": "go"}, {"say": "after"}]
    fake.script({"match": "gated", "steps": gated})
    async with Bridge(store=url, lease_seconds=3) as bridge:
        locked, running, other = [await bridge.create_session("fake", cwd=cwd) for _ in range(3)]
        await other.start()
        lost, kept = await locked.submit("gated"), await running.submit("gated")
        await until(lambda: len(fake.turns) == 2)
        has_expired = "SELECT 1 FROM acp_bridge_sessions WHERE id = %s AND expires < now()"
        with row_locked(url, locked.id), anyio.fail_after(25):
            while not execute(url, has_expired, locked.id):
                assert (await other.result(await other.submit("hi"))).stop_reason == "end_turn"
            fake.release("go")
            assert (await running.result(kept)).text.startswith("before after")
        with raises("turn_lost"):
            await locked.result(lost)
    assert len(fake.starts) == 3


async def test_a_locked_row_is_left_out_of_renewals_and_log_commits(store, url):
    for session_id in "ab":
        await create(store, session_id)
    (locked, _), (free, _) = await store.acquire("a"), await store.acquire("b")
    with row_locked(url, "a"):
        assert await store.renew([locked, free]) == {free: True}
        assert await store.write_logs([page(locked, 1), page(free, 1)]) == {free: True}
    assert await store.write_logs([page(locked, 1)]) == {locked: True}


async def test_writers_that_wait_for_a_locked_row_leave_connections_for_others(store, url):
    """Once each has found the row locked, its later tries are made to keep their connection."""
    await create(store)
    row, writers, refused, stuck = await create(store, "b"), range(12), set(), set()

    def lock(number, db):
        if len(refused) == len(writers):
            db.run("SET LOCAL lock_timeout = 0")
            stuck.add(number)
        try:
            store._dialect.lock(db, "a")
        finally:
            refused.add(number)

    async with anyio.create_task_group() as group:
        with row_locked(url, "a"), anyio.fail_after(20):
            for number in writers:
                group.start_soon(store._dialect.write, partial(lock, number))
            await until(lambda: len(stuck) >= 4)
            await anyio.sleep(1)  # Longer than any writer pauses between its tries.
            await save(store, row, None, "not held up")
    assert (await store.transcript("b")).messages == said("not held up")


@asynccontextmanager
async def slow_link(postgres, url):
    """Yields a URL that carries 5 Mbit/s each way."""

    async def carry(source, target, scope):
        with suppress(anyio.BrokenResourceError, anyio.EndOfStream):
            while True:
                data = await source.receive()
                await anyio.sleep(len(data) * 8 / 5e6)
                await target.send(data)
        scope.cancel()

    async def serve(client):
        server = await anyio.connect_tcp("127.0.0.1", postgres.port)
        async with client, server, anyio.create_task_group() as group:
            group.start_soon(carry, client, server, group.cancel_scope)
            group.start_soon(carry, server, client, group.cancel_scope)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(anyio.abc.SocketAttribute.local_port)
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, serve)
        yield url.replace(f":{postgres.port}/", f":{port}/")
        group.cancel_scope.cancel()


@pytest.mark.slow
async def test_a_large_prompt_is_saved_over_a_slow_link(postgres, url, fake, cwd):
    fake.script({"steps": [{"say": "done"}]})
    async with slow_link(postgres, url) as slow, Bridge(store=slow) as bridge:
        await (await bridge.create_session("fake", cwd=cwd, name="s")).prompt(LARGE)
    async with Bridge(store=url) as bridge:
        assert (await (await bridge.open_session("s")).transcript())[0].text == LARGE


@pytest.mark.slow
async def test_a_large_outcome_request_and_reply_cross_a_slow_link(store, connect, postgres, url):
    await create(store)
    data = LARGE.encode()
    async with slow_link(postgres, url) as slow:
        far = connect(slow)
        lease, _ = await far.acquire("a")
        await far.accept_turn(lease, "t", None)
        await far.write_logs([page(lease, 1, turns=[Turn("t", "ended", outcome=data)])])
        await store.add_call("a", "c", data)
        assert await far.claim_calls(lease) == [("c", data)]
        await far.answer_call("a", "c", data)
        await far.close()
    assert (await store.turn("a", "t")).outcome == (await store.call("c"))[1] == data


@pytest.mark.slow
async def test_a_large_row_and_transcript_are_read_over_a_slow_link(
    store, connect, postgres, url, monkeypatch
):
    offer = stored()._replace(offered=Offered(agent=AgentInfo(name=LARGE * 2, version="1")))
    row = await store.create(offer, Transcript(said(LARGE), True), Access())
    async with slow_link(postgres, url) as slow:
        far = connect(slow)
        assert (await far.acquire("a"))[1] == row
        monkeypatch.setattr(postgres_connection, "_ANSWER_SECONDS", 1.5)
        assert (await far.transcript("a")).messages == said(LARGE)
        await far.close()


@pytest.fixture
def unused():
    """A socket whose port refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{user}:hunter2x@{server}/postgres", "password authentication failed"),
        ("{user}@{server}/postgres", "no password supplied"),
        ("{user}:{password}@{server}/missing", '"missing" does not exist'),
        ("{user}:hunter2x@{pooler}/postgres", "authentication failed"),
        ("{user}:hunter2x@{server},{closed}/postgres", "password authentication failed.*refused"),
        ("{user}:{password}@{server},{closed}/missing", '"missing" does not exist'),
    ],
)
async def test_a_wrong_password_or_database_is_named_and_is_not_retryable(
    connect, postgres, pgbouncer, unused, template, cause, monkeypatch, tmp_path
):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "none"))
    ports = {"server": postgres.port, "pooler": pgbouncer.port, "closed": unused.getsockname()[1]}
    hosts = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    url = "postgresql://" + template.format(user=USER, password=PASSWORD, **hosts)
    with raises("store_failed", cause) as caught:
        await connect(url).get("a")
    assert not caught.value.retryable
    assert "hunter2x" not in str(caught.value) and PASSWORD not in str(caught.value)


@pytest.mark.slow
async def test_pgconnect_timeout_is_heeded(connect, postgres, url, monkeypatch):
    """The server answers later than both our default and our wait for an answer would allow."""
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "60")
    monkeypatch.setattr(postgres_connection, "_ANSWER_SECONDS", 3)
    store = connect(url)
    async with anyio.create_task_group() as group:
        with postgres.frozen():
            listing = group.start_soon(store.records)
            await anyio.sleep(4)
        assert await listing == []
