"""Calls that overlap: what waits for what, and what is left when one of them fails."""

import asyncio

import anyio
import pytest

from acp_bridge import Bridge, BridgeError
from acp_bridge._store.sql import SqlStore
from tests.rpc.test_serve import connected
from tests.support import provider_for, raises, until

pytestmark = pytest.mark.anyio

WRITE = {"permission": "Write", "kind": "edit", "write": "notes.txt", "content": "hi"}
GATED = {"match": "gated", "times": 1, "steps": [{"say": "x"}, {"touch": "began"}, {"wait": "go"}]}
LONG = {"match": "long", "times": 1, "steps": [{"say": "x" * 1000, "count": 2000}]}


def one_slot(fake, **timeouts):
    return Bridge(providers=[provider_for(fake, timeouts=timeouts)], max_live=1)


async def gated_turn(session, fake):
    turn = asyncio.create_task(session.prompt("gated"))
    await until(lambda: fake.reached("began"))
    return turn


async def test_an_open_that_is_refused_grants_nothing_meanwhile(bridge, fake, cwd, tmp_path):
    fake.script({"steps": [*GATED["steps"], WRITE]})
    session = await bridge.create_session("fake", cwd=cwd, permissions="deny")
    turn, stranger = await gated_turn(session, fake), provider_for(fake, identity="another")
    refused = asyncio.create_task(
        bridge.open_session(session.id, provider=stranger, cwd=tmp_path, permissions="all")
    )
    await anyio.wait_all_tasks_blocked()
    fake.release("go")
    assert (await turn).denied
    with raises("owner_mismatch"):
        await refused
    assert (await session.prompt("again")).denied
    assert not (cwd / "notes.txt").exists()


async def test_a_cancelled_open_undoes_no_later_one(bridge, fake, cwd, tmp_path):
    fake.script(GATED, {"steps": [WRITE]})
    session = await bridge.create_session("fake", cwd=cwd, permissions="all")
    turn = await gated_turn(session, fake)
    first = asyncio.create_task(bridge.open_session(session.id, cwd=tmp_path, permissions="all"))
    second = asyncio.create_task(bridge.open_session(session.id, permissions="deny"))
    await anyio.wait_all_tasks_blocked()
    first.cancel()
    fake.release("go")
    await asyncio.gather(turn, second)
    assert (await session.prompt("write")).denied


async def test_a_change_from_a_stream_block_is_refused_if_a_switch_would_undo_it(session, fake):
    fake.script(GATED)
    async with session.stream("gated") as turn:
        switch = asyncio.create_task(session.switch_provider("fake", model="fake-small"))
        await anyio.wait_all_tasks_blocked()
        with raises("session_busy", "switch"):
            await session.set_model("fake-large")
        fake.release("go")
        async for _ in turn:
            pass
    await switch
    assert session.model == "fake-small"


async def test_a_change_from_a_stream_block_passes_what_waits_for_that_turn(session, fake):
    fake.script(GATED)
    async with session.stream("gated"):
        suspend = asyncio.create_task(session.suspend())
        await anyio.wait_all_tasks_blocked()
        with anyio.fail_after(10):
            assert (await session.set_model("fake-large")).status == "deferred"
    await suspend
    assert (await session.prompt("next")).model == "fake-large"


@pytest.mark.parametrize("live", [False, True])
async def test_a_prompt_between_a_switch_and_a_change_runs_the_new_model(session, fake, live):
    if live:
        await session.start()
    await asyncio.gather(
        session.switch_provider("fake", model="fake-small"),
        session.prompt("hi"),
        session.set_model("fake-large"),
    )
    assert [turn.model for turn in fake.turns] == ["fake-large"]


async def test_a_turn_waits_for_a_later_change_that_is_slow_to_save(bridge, fake, cwd):
    async def on_change(snapshot):
        if snapshot.model == "fake-large":
            with anyio.move_on_after(0.5):  # a turn that did not wait shows in this time
                await until(lambda: len(fake.turns) > 1)

    session = await bridge.create_session("fake", cwd=cwd, on_change=on_change)
    await session.prompt("first")
    await asyncio.gather(session.prompt("second"), session.set_model("fake-large"))
    assert fake.turns[1].model == "fake-large"


async def test_a_task_started_in_an_unread_stream_block_gets_a_slot(fake, cwd):
    fake.script(LONG)
    async with one_slot(fake) as bridge:
        first, other = [await bridge.create_session("fake", cwd=cwd) for _ in range(2)]
        async with first.stream("long"):
            with anyio.fail_after(30):
                (result,) = await asyncio.gather(other.prompt("hi"))
    assert result.text.endswith("heard: hi")


async def test_a_prompt_behind_a_stream_that_nobody_reads_is_refused_in_time(fake, cwd):
    fake.script(LONG)
    async with one_slot(fake, unread=0.1) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        async with session.stream("long"):
            with anyio.fail_after(30), raises("session_busy", "Timeouts.unread"):
                await asyncio.gather(session.prompt("follow-up"))
    assert [turn.text for turn in fake.turns] == ["long"]


async def test_a_follow_up_queued_from_a_stream_that_is_being_read_runs(session, fake):
    fake.script(LONG)
    async with session.stream("long") as turn:
        follow_up = asyncio.create_task(session.prompt("follow-up"))
        async for _ in turn:
            pass
    assert (await follow_up).text.endswith("follow-up")


async def test_a_callback_may_prompt_a_session_whose_fork_waits_for_the_slot(fake, cwd):
    fake.script({"match": "gated", "steps": [*GATED["steps"], WRITE]})

    async def permissions(request):
        return bool(await other.prompt("may I?"))

    async with one_slot(fake) as bridge:
        other = await bridge.create_session("fake", cwd=cwd)
        await other.prompt("hi")
        turn = await gated_turn(
            await bridge.create_session("fake", cwd=cwd, permissions=permissions), fake
        )
        fork = asyncio.create_task(other.fork())
        await anyio.wait_all_tasks_blocked()
        fake.release("go")
        with anyio.fail_after(30):
            await asyncio.gather(turn, fork)
    assert (cwd / "notes.txt").exists()


async def test_callbacks_nest_deeper_than_the_pool_would_lend(fake, cwd):
    """Loans to blocked processes at most double the limit, so these need the scheduler's rule."""
    fake.script({"match": "ask", "steps": [WRITE]})
    async with one_slot(fake) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, permissions="all")
        for _ in range(2):

            async def permissions(request, inner=session):
                return not (await inner.prompt("ask")).denied

            session = await bridge.create_session("fake", cwd=cwd, permissions=permissions)
        with anyio.fail_after(15):
            assert not (await session.prompt("ask")).denied


async def test_a_client_may_prompt_another_session_before_it_answers(fake, cwd):
    fake.script({"match": "write", "steps": [WRITE]})
    async with one_slot(fake) as bridge, connected(bridge, cwd, permissions="ask") as client:
        client.send("create_session", provider="fake", cwd=str(cwd), name="other")
        turn = client.send("prompt", "s", content="write")
        question = await client.question("request_permission")
        await client.call("prompt", "other", content="may I?")
        client.write({"jsonrpc": "2.0", "id": question["id"], "result": True})
        assert not (await client.result(turn))["denied"]


async def test_status_answers_while_a_start_waits_for_a_slot(fake, cwd):
    fake.script(GATED)
    async with one_slot(fake) as bridge, connected(bridge, cwd) as client:
        client.send("create_session", provider="fake", cwd=str(cwd), name="b")
        client.send("prompt", "s", content="gated")
        await until(lambda: fake.reached("began"))
        start = client.send("start", "b")
        try:
            assert len(await client.call("list_sessions")) == 2
            assert await client.call("has_live_session", "b") is False
            await client.call("close", "b", interrupt=True)
            assert await client.kind(start) == "session_closed"
        finally:
            fake.release("go")


async def test_a_closed_session_still_gives_its_snapshot_over_json_rpc(bridge, cwd):
    async with connected(bridge, cwd, model="fake-large") as client:
        client.send("close", "s")
        assert (await client.call("snapshot", "s"))["model"] == "fake-large"


async def test_on_change_that_fails_after_the_first_answer_loses_nothing(bridge, fake, cwd):
    failures = [RuntimeError("down")]

    def on_change(snapshot):
        if snapshot.conversation == "established" and failures:
            raise failures.pop()

    session = await bridge.create_session("fake", cwd=cwd, on_change=on_change)
    result = await session.prompt("one")
    assert result.text.endswith("heard: one")
    assert "on_change raised RuntimeError" in result.notices[0].text
    await (await session.fork()).prompt("forked")
    await session.prompt("two")
    for turn in fake.turns[1:]:
        assert (len(turn.prompt), len(turn.history)) == (1, 2)


@pytest.mark.parametrize("failures", [1, 2])
async def test_a_write_of_the_transcript_that_fails_leaves_no_hole(session, monkeypatch, failures):
    await session.prompt("one")
    save, left = SqlStore.save, [*range(failures)]

    async def failing(*args, **kwargs):
        if left:
            left.pop()
            raise BridgeError("store_failed", "The disk is full.", retryable=True)
        return await save(*args, **kwargs)

    monkeypatch.setattr(SqlStore, "save", failing)
    if failures == 1:
        await session.prompt("two")
    else:
        with raises("store_failed") as caught:
            await session.prompt("two")
        assert caught.value.partial.text.endswith("two")
    await session.prompt("three")
    assert not left
    assert [m.text for m in await session.transcript()][::2] == ["one", "two", "three"]


@pytest.mark.slow
async def test_20_000_queued_prompts_are_cancelled_newest_first(session, fake):
    """A queue that is searched at each step takes minutes over this, past the test's limit."""
    fake.script(GATED)
    turn = await gated_turn(session, fake)
    queued = [asyncio.create_task(session.prompt("never")) for _ in range(20_000)]
    await anyio.lowlevel.checkpoint()
    for task in reversed(queued):
        task.cancel()
    await asyncio.wait(queued)
    fake.release("go")
    await turn
    await session.prompt("last")
    assert [turn.text for turn in fake.turns] == ["gated", "last"]


async def test_a_call_by_id_keeps_its_place_among_calls_by_name(bridge, fake, cwd):
    fake.script({"steps": [WRITE]})
    stored = await bridge.create_session("fake", cwd=cwd, name="s")
    await stored.close()
    _, session = await asyncio.gather(
        bridge.open_session(stored.id, permissions="all"),
        bridge.open_session("s", permissions="deny"),
    )
    assert (await session.prompt("write")).denied
    await session.close()
    _, created = await asyncio.gather(
        bridge.delete_session(stored.id), bridge.create_session("fake", cwd=cwd, name="s")
    )
    assert [record.id for record in await bridge.list_sessions()] == [created.id]


async def test_looking_one_id_up_reorders_no_calls_for_an_open_session(bridge, cwd):
    await bridge.create_session("fake", cwd=cwd, name="s")
    outcomes = await asyncio.gather(
        bridge.open_session("0" * 32),
        bridge.create_session("fake", cwd=cwd, name="s"),
        bridge.delete_session("s"),
        return_exceptions=True,
    )
    assert [error and error.kind for error in outcomes] == [
        "session_not_found",
        "session_exists",
        None,
    ]
