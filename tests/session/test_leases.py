"""A session on PostgreSQL, as its host keeps the lease, loses it, or cannot reach the store."""

import signal
import sys

import anyio
import pytest

from acp_bridge import Bridge, BridgeError
from acp_bridge._store import postgres_connection
from acp_bridge._store.sql import SqlStore
from acp_bridge.events import Notice
from tests.postgres import execute
from tests.support import both_backends, provider_for, raises, survivors, until

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]
on_both_loops = both_backends[1]
SHORT = 3
WAITS = {"match": "wait", "steps": [{"spawn": "detached"}, {"touch": "began"}, {"wait": "go"}]}


@pytest.fixture
def host(fake, postgres_url):
    return lambda **more: Bridge(store=postgres_url, providers=[provider_for(fake)], **more)


def expire(url):
    execute(url, "UPDATE acp_bridge_sessions SET expires = now()")


async def prompts_in(session):
    return [message.text for message in await session.transcript() if message.role == "user"]


async def failure_of(call, *arguments):
    with pytest.raises(BridgeError) as caught:
        await call(*arguments)
    return caught.value


@on_both_loops
@pytest.mark.slow
async def test_a_live_session_outlasts_its_lease_and_is_free_once_suspended(
    host, fake, cwd, postgres_url
):
    async with host(lease_seconds=SHORT) as holder, host() as other:
        session = await holder.create_session("fake", cwd=cwd)
        await session.prompt("one")
        [(first,)] = execute(postgres_url, "SELECT expires FROM acp_bridge_sessions")
        await until(lambda: execute(postgres_url, "SELECT now() > %s", first) == [(True,)])
        there = await other.open_session(session.id)
        with raises("session_busy", r"another host \(.*pid \d+\)"):
            await there.prompt("refused")
        await session.prompt("two")
        assert len(fake.starts) == 1
        await session.suspend()
        await there.prompt("three")
        assert await prompts_in(there) == ["one", "two", "three"]


@on_both_loops
async def test_without_its_lease_a_host_grants_nothing_and_saves_nothing(
    host, fake, cwd, postgres_url
):
    def allow_too_late(request):
        expire(postgres_url)
        return True

    step = {"permission": "Write", "write": "notes.txt", "content": "late"}
    fake.script({"match": "write", "steps": [{"say": "First this."}, step]})
    async with host() as bridge:
        session = await bridge.create_session("fake", cwd=cwd, permissions=allow_too_late)
        with raises("session_busy", "lost its lease") as caught:
            await session.prompt("write")
        assert caught.value.prompt_sent and caught.value.partial.text == "First this."
        assert not (cwd / "notes.txt").exists() and not survivors(fake)
        await session.prompt("again")
        assert await prompts_in(session) == ["again"]


async def test_a_write_that_is_refused_ends_the_provider(host, fake, cwd, postgres_url):
    async with host() as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        await session.prompt("one")
        expire(postgres_url)
        with raises("session_busy", "lost its lease"):
            await session.set_model("fake-large")
        assert not survivors(fake)
        assert (await session.prompt("two")).model == "fake-small"


async def test_a_renewal_that_is_refused_ends_an_idle_provider(host, fake, cwd, postgres_url):
    async with host(lease_seconds=SHORT) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        await session.prompt("one")
        expire(postgres_url)
        async for event in session.events():
            if isinstance(event, Notice):
                break
        assert "lost its lease" in event.text and not session.has_live_session
        await until(lambda: not survivors(fake))


@on_both_loops
@pytest.mark.slow
async def test_a_host_that_is_cut_off_ends_its_turn_and_its_tools(host, fake, cwd, postgres):
    fake.script(WAITS)
    async with host(lease_seconds=SHORT) as bridge, anyio.create_task_group() as group:
        session = await bridge.create_session("fake", cwd=cwd)
        turn = group.start_soon(failure_of, session.prompt, "wait")
        await until(lambda: fake.reached("began"))
        with postgres.frozen():
            error = await turn
        assert (error.kind, error.prompt_sent, survivors(fake)) == ("session_busy", True, [])


async def test_a_turn_goes_on_through_a_restart_of_the_database(
    host, fake, cwd, postgres, monkeypatch
):
    monkeypatch.setattr(postgres_connection, "_AWAY_SECONDS", 60)
    fake.script(WAITS)
    async with host() as bridge, anyio.create_task_group() as group:
        session = await bridge.create_session("fake", cwd=cwd)
        turn = group.start_soon(session.prompt, "wait")
        await until(lambda: fake.reached("began"))
        postgres.stop()
        fake.release("go")
        await anyio.to_thread.run_sync(postgres.start)
        await turn
        await session.prompt("two")
        assert (await prompts_in(session), len(fake.starts)) == (["wait", "two"], 1)


@pytest.mark.slow
async def test_a_frozen_hosts_watchdog_ends_its_provider_before_another_host_starts_one(
    host, fake, cwd, postgres_url
):
    program = f"""
import os
from acp_bridge import BridgeError, sync
with sync.Bridge(store={postgres_url!r}, lease_seconds=5) as bridge:
    try:
        bridge.create_session("fake", cwd={str(cwd)!r}, name="s").prompt("wait")
    except BridgeError as error:
        os.write(1, str(error).encode())
"""
    fake.script(WAITS)
    async with await anyio.open_process([sys.executable, "-c", program]) as frozen, host() as other:
        try:
            await until(lambda: fake.reached("began"))
            frozen.send_signal(signal.SIGSTOP)
            free = "SELECT expires < now() FROM acp_bridge_sessions"
            await until(lambda: execute(postgres_url, free) == [(True,)])
            assert not survivors(fake)
            session = await other.open_session("s", rebind=True)
            await session.prompt("taken over")
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert b"lost its lease" in await frozen.stdout.receive()
        await frozen.wait()
        assert await prompts_in(session) == ["taken over"]


@pytest.fixture
def lose_answer(monkeypatch):
    """The next write is saved, and then fails as if the database had gone before it answered."""
    losses = []

    def losing(write):
        async def call(*arguments, **keywords):
            result = await write(*arguments, **keywords)
            if losses and losses.pop():
                raise BridgeError("store_failed", "It may have been saved.", retryable=True)
            return result

        return call

    monkeypatch.setattr(SqlStore, "save", losing(SqlStore.save))
    return lambda: losses.append(True)


async def test_a_write_in_doubt_doubles_no_turn_and_outlives_no_later_change(
    host, cwd, lose_answer
):
    async with host() as bridge, host() as other:
        session = await bridge.create_session("fake", cwd=cwd, model="fake-small")
        await session.prompt("one")
        lose_answer()
        await session.prompt("two")
        lose_answer()
        with raises("store_failed"):
            await session.set_model("fake-large")
        await session.set_model("fake-small")
        there = await other.open_session(session.id)
        assert (there.model, await prompts_in(there)) == ("fake-small", ["one", "two"])


async def test_a_turn_that_ends_after_its_lease_is_in_no_total(host, fake, cwd, postgres_url):
    fake.script(WAITS)
    async with host() as bridge, anyio.create_task_group() as group:
        session = await bridge.create_session("fake", cwd=cwd, name="s")
        await session.prompt("one")
        saved, turn = session.usage, group.start_soon(failure_of, session.prompt, "wait")
        await until(lambda: fake.reached("began"))
        expire(postgres_url)
        fake.release("go")
        assert (await turn).partial.usage.total_tokens and session.usage == saved
    async with host() as other:
        assert (await other.open_session("s")).usage == saved
