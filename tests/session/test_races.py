"""Calls that overlap take effect in the order in which they were made, and never hang."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest

from acp_bridge import Bridge
from fake_providers import Fake
from tests.support import provider_for, raises, until

pytestmark = pytest.mark.anyio
SET = "session/set_config_option"
ASK = {"match": "work", "steps": [{"permission": "Write", "write": "out"}]}


async def cancelled_future(*_):
    (future := asyncio.Future()).cancel()
    await future


async def test_a_choice_changed_and_changed_back_during_a_start_ends_where_it_began(session, fake):
    fake.script(
        {"on": "session/new", "steps": [{"touch": "new"}, {"wait": "first"}]},
        {"on": SET, "times": 1, "steps": [{"touch": "set"}, {"wait": "second"}]},
    )
    await session.set_model("fake-small")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.prompt, "hi")
        for mark, model, gate in [("new", "fake-large", "first"), ("set", "fake-small", "second")]:
            await until(lambda mark=mark: fake.reached(mark))
            await session.set_model(model)
            fake.release(gate)
    assert fake.turns[0].model == "fake-small"


@pytest.mark.parametrize("earlier_turn", [False, True])
async def test_a_change_does_not_overtake_a_switch(session, fake, earlier_turn):
    await asyncio.gather(
        *([session.prompt("one")] if earlier_turn else []),
        session.switch_provider("fake-codex"),
        session.set_model("gpt-5.5"),
        session.set_config_option("effort", "high"),
        session.prompt("two"),
    )
    assert (fake.turns[-1].model, fake.turns[-1].effort) == ("gpt-5.5", "high")


async def test_a_fork_has_the_changes_before_it_and_none_after(session):
    _, fork, _ = await asyncio.gather(
        session.set_config_option("effort", "high"), session.fork(), session.set_model("fake-large")
    )
    assert (fork.model, fork.config_options) == (None, {"effort": "high"})


async def test_opening_during_a_switch_leaves_the_new_provider_in_place(
    bridge, fake, cwd, tmp_path
):
    tenant = Fake(tmp_path / "tenant", "fake-codex")

    async def slow_save(snapshot):
        if snapshot.provider == "fake-codex" and not saving.is_set():
            saving.set()
            await anyio.sleep(0.05)  # plays a slow database

    saving = anyio.Event()
    session = await bridge.create_session("fake", cwd=cwd, on_change=slow_save)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.switch_provider, provider_for(tenant))
        await saving.wait()
        await asyncio.gather(
            bridge.open_session(session.id), bridge.open_session(session.id, cwd=tmp_path)
        )
    await session.prompt("hi")
    assert (session.provider, len(tenant.turns), fake.turns) == ("fake-codex", 1, [])


async def test_a_cancelled_future_in_a_callback_fails_only_that_call(bridge, fake, cwd):
    @asynccontextmanager
    async def hook(launch):
        yield await cancelled_future()

    fake.script(ASK)
    session = await bridge.create_session("fake", cwd=cwd, permissions=cancelled_future)
    hooked = await bridge.create_session(provider_for(fake, around_process=hook), cwd=cwd)
    for call in (session.prompt("work"), hooked.prompt("hi")):
        with pytest.raises(RuntimeError, match="CancelledError"):
            await call
    await bridge.open_session(session.id, on_change=cancelled_future)
    with pytest.raises(RuntimeError, match="CancelledError"):
        await session.set_model("fake-large")
    assert [snapshot.model for snapshot in await bridge.list_sessions()] == [None, None]


async def test_a_stream_that_waits_for_its_reader_lends_its_slot(fake, cwd):
    fake.script({"match": "long", "steps": [{"say": "x" * 100, "count": 5000}]})
    async with Bridge(max_live=1) as bridge:
        writer, judge = [await bridge.create_session("fake", cwd=cwd) for _ in range(2)]
        async with writer.stream("long") as turn:
            await judge.prompt("well?")
            [event async for event in turn]
    assert len(turn.result.text) == 500_000


async def test_a_callback_hurries_a_session_that_already_waits_for_a_slot(fake, cwd):
    async def consult(request):
        asked.set()
        await anyio.wait_all_tasks_blocked()
        return bool(await judge.prompt("safe?"))

    fake.script(ASK)
    asked = anyio.Event()
    async with Bridge(max_live=1) as bridge, anyio.create_task_group() as tasks:
        judge = await bridge.create_session("fake", cwd=cwd)
        worker = await bridge.create_session("fake", cwd=cwd, permissions=consult)
        tasks.start_soon(worker.prompt, "work")
        await asked.wait()
        await judge.prompt("queued")
    assert [turn.text for turn in fake.turns] == ["work", "queued", "safe?"]


async def test_a_callback_cannot_delete_its_own_session(bridge, fake, cwd):
    fake.script(ASK)
    session = await bridge.create_session(
        "fake", cwd=cwd, permissions=lambda request: bridge.delete_session(request.session_id)
    )
    with raises("session_busy"):
        await session.prompt("work")
    assert (await session.prompt("hi")).stop_reason == "end_turn"


async def test_a_refused_open_or_delete_has_no_effect(bridge, session, fake, cwd):
    fake.script(ASK)
    async with Bridge() as other:
        await (await other.open_session(session.id)).start()
        with raises("session_busy"):
            await bridge.open_session(session.id, cwd=cwd.parent, permissions="all")
        with raises("session_busy"):
            await bridge.delete_session(session.id)
    assert (await session.prompt("work")).denied
