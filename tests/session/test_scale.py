"""Many sessions through few processes."""

from contextlib import asynccontextmanager

import anyio
import psutil
import pytest

from acp_bridge import Bridge
from tests.support import both_backends, provider_for, survivors, until

pytestmark = both_backends
SLOW = {"match": "slow", "steps": [{"wait": "go"}]}


async def sessions_of(bridge, cwd, count, provider="fake"):
    models = ["fake-small", "fake-large"]
    return [
        await bridge.create_session(provider, cwd=cwd, model=models[n % 2]) for n in range(count)
    ]


def live(sessions):
    return [session.has_live_session for session in sessions]


async def test_the_least_recently_used_makes_room_and_resumes_unseen(fake, cwd):
    async with Bridge(max_live=2) as bridge:
        a, b, c = sessions = await sessions_of(bridge, cwd, 3)
        for session in (a, b, a, c):
            await session.prompt("hi")
        assert (live(sessions), len(survivors(fake))) == ([True, False, True], 2)
        await b.prompt("again")
    assert (fake.turns[-1].model, fake.turns[-1].history[0]) == ("fake-large", "hi")


async def test_a_turn_is_never_evicted_and_callers_wait_in_order(fake, cwd):
    fake.script(SLOW)
    async with Bridge(max_live=1, persist=False) as bridge:
        first, impatient, *rest = await sessions_of(bridge, cwd, 5)
        async with anyio.create_task_group() as tasks, first.stream("slow") as turn:
            for number, session in enumerate([impatient, *rest]):
                tasks.start_soon(session.prompt, str(number))
                await anyio.wait_all_tasks_blocked()
            await impatient.cancel()
            assert len(fake.starts) == 1
            fake.release("go")
            [event async for event in turn]
    assert [turn.text for turn in fake.turns] == ["slow", "1", "2", "3"]


@pytest.mark.slow
async def test_a_crowd_never_exceeds_the_limit_and_each_runs_on_its_model(fake, cwd):
    running = peak = 0

    @asynccontextmanager
    async def count(launch):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        yield launch
        running -= 1

    async def talk(session):
        for _ in range(2):
            await session.prompt(session.model)

    async with Bridge(max_live=3) as bridge, anyio.create_task_group() as tasks:
        for session in await sessions_of(bridge, cwd, 12, provider_for(fake, around_process=count)):
            tasks.start_soon(talk, session)
    assert (peak, len(fake.turns)) == (3, 24)
    assert all(turn.text == turn.model for turn in fake.turns)


async def test_fork_and_switch_borrow_a_slot_and_give_it_back(fake, cwd):
    async with Bridge(max_live=1) as bridge:
        [source] = await sessions_of(bridge, cwd, 1)
        await source.prompt("one")
        fork = await source.fork()
        assert live([source, fork]) == [True, False]
        assert (await source.switch_provider("fake")).status == "applied"
        await fork.prompt("two")
        assert (len(survivors(fake)), fake.turns[-1].history[0]) == (1, "one")


async def test_a_session_prompted_from_anothers_callback_borrows_a_slot(fake, cwd):
    async def consult(request):
        return "heard" in (await reviewer.prompt("is this safe?")).text

    fake.script({"match": "work", "steps": [{"permission": "Write", "write": "out"}]})
    async with Bridge(max_live=1) as bridge:
        reviewer = await bridge.create_session("fake", cwd=cwd)
        await (await bridge.create_session("fake", cwd=cwd, permissions=consult)).prompt("work")
    assert (cwd / "out").exists()


async def test_suspend_after_ends_an_idle_process_but_not_a_turn(fake, cwd):
    fake.script({"steps": [{"delay": 0.3}]})
    async with Bridge(suspend_after=0.05) as bridge:
        [session] = await sessions_of(bridge, cwd, 1)
        assert (await session.prompt("one")).stop_reason == "end_turn"
        await until(lambda: not survivors(fake))
        assert not session.has_live_session
        await session.prompt("two")
    assert fake.turns[1].history[0] == "one"


async def test_starts_are_throttled_and_waiting_is_not_part_of_the_deadline(fake, cwd, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    fake.script({"on": "session/new", "steps": [{"wait": "go"}]})
    async with Bridge() as bridge, anyio.create_task_group() as tasks:
        for session in await sessions_of(bridge, cwd, 7):
            tasks.start_soon(session.prompt, "hi")
        await until(lambda: len(fake.requests("session/new")) >= 4)
        assert len(fake.starts) == 4
        fake.release("go")
    assert len(fake.turns) == 7


async def test_memory_usage_covers_the_whole_tree(session, fake):
    assert await session.memory_usage() is None
    fake.script({"steps": [{"spawn": "detached"}]})
    await session.prompt("hi")
    await until(lambda: psutil.Process(fake.children[0]).status() == psutil.STATUS_SLEEPING)
    sizes = [psutil.Process(pid).memory_info().rss for pid in survivors(fake)]
    assert len(sizes) == 2 and await session.memory_usage() == pytest.approx(sum(sizes), rel=0.1)
