"""A change that fails or is cancelled at any step leaves disk, memory and provider agreeing."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import anyio
import pytest

from acp_bridge import Bridge, BridgeError
from fake_providers import Fake
from tests.support import cancel_by_scope, cancel_natively, provider_for, raises, survivors, until

pytestmark = pytest.mark.anyio
SET = "session/set_config_option"
OLD = ("fake-small", {"effort": "low"})
NEW = ("fake-large", {"effort": "high"})
FAULTS = {
    "refusal": ([{"error": {"code": -32602, "message": "no"}}], "not_applied"),
    "fails after taking effect": (
        [{"do": "apply"}, {"error": {"code": -32603, "message": "oops"}}],
        "not_applied",
    ),
    "ignored": ([{"do": "skip"}], "not_applied"),
    "crash": ([{"do": "apply"}, {"crash": 1}], "provider_crashed"),
    "takes effect but never answers": ([{"do": "apply"}, {"do": "hang"}], "timeout"),
}


def change(session):
    return session.configure(model=NEW[0], config_options=NEW[1])


async def assert_agreement(session, fake, choices, provider="fake"):
    assert (session.provider, session.model, session.config_options) == (provider, *choices)
    async with Bridge() as other_host:
        assert await other_host.list_sessions() == [session.snapshot()]
    await session.prompt("proof")
    turn = fake.turns[-1]
    assert (turn.prompt[-1]["text"], turn.model, turn.effort) == (
        "proof",
        choices[0],
        choices[1]["effort"],
    )


@contextmanager
def failing_writes(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state/sessions.db", isolation_level=None)) as db:
        db.execute(
            "CREATE TRIGGER full BEFORE UPDATE ON acp_bridge_sessions"
            " BEGIN SELECT RAISE(ABORT, 'full'); END"
        )
        yield
        db.execute("DROP TRIGGER full")


@pytest.fixture
async def live(bridge, fake, cwd):
    provider = provider_for(fake, timeouts={"call": 1.5})
    session = await bridge.create_session(provider, cwd=cwd, model=OLD[0], config_options=OLD[1])
    await session.prompt("first")
    return session


@pytest.fixture
def other(tmp_path):
    return Fake(tmp_path / "other")


def switch(session, other, **timeouts):
    provider = provider_for(other, name="other", identity="other", timeouts=timeouts)
    return session.switch_provider(provider, model=NEW[0], config_options=NEW[1])


@pytest.mark.parametrize("step", ["fake-large", "high"])
@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_at_either_call_changes_nothing(live, fake, step, fault):
    steps, kind = FAULTS[fault]
    fake.script({"on": SET, "match": step, "steps": steps})
    with raises(kind):
        await change(live)
    in_doubt = kind != "not_applied"
    assert (live.has_live_session, len(survivors(fake))) == (not in_doubt, 0 if in_doubt else 1)
    await assert_agreement(live, fake, OLD)


async def test_a_rollback_also_restores_what_was_never_chosen(session, fake):
    await session.prompt("first")
    fake.script({"on": SET, "match": "high", "steps": FAULTS["refusal"][0]})
    with raises("not_applied"):
        await change(session)
    await session.prompt("proof")
    assert (session.model, fake.turns[-1].model, len(fake.starts)) == (None, "fake-small", 1)


async def test_a_rollback_that_is_refused_ends_the_process(live, fake):
    fake.script({"on": SET, "skip": 1, "times": 2, "steps": FAULTS["refusal"][0]})
    with raises("not_applied"):
        await change(live)
    assert survivors(fake) == []
    await assert_agreement(live, fake, OLD)


async def test_a_provider_that_refuses_every_change_keeps_its_process(live, fake):
    fake.script({"on": SET, "steps": [{"error": {"code": -32603, "message": "no"}}]})
    with raises("not_applied"):
        await change(live)
    await assert_agreement(live, fake, OLD)
    assert len(fake.starts) == 1


async def test_a_failed_write_rolls_the_provider_back(live, fake, tmp_path):
    with failing_writes(tmp_path), raises("store_failed"):
        await change(live)
    await assert_agreement(live, fake, OLD)
    assert len(fake.starts) == 1


@pytest.mark.parametrize("suspended", [False, True])
async def test_an_on_change_that_raises_undoes_the_change(bridge, live, fake, suspended):
    def refuse_large(snapshot):
        if snapshot.model == "fake-large":
            raise ConnectionError("their database is down")

    await bridge.open_session(live.id, on_change=refuse_large)
    if suspended:
        await live.suspend()
    with pytest.raises(ConnectionError):
        await change(live)
    await assert_agreement(live, fake, OLD)


@pytest.mark.parametrize("cancel", [cancel_by_scope, cancel_natively])
@pytest.mark.parametrize("step", ["fake-large", "high"])
async def test_cancelled_before_its_write_a_change_rolls_back(live, fake, cancel, step):
    steps = [{"do": "apply"}, {"touch": "here"}, {"do": "hang"}]
    fake.script({"on": SET, "match": step, "steps": steps})
    await cancel(lambda: change(live), lambda: fake.reached("here"))
    await assert_agreement(live, fake, OLD)


async def test_cancelled_once_its_write_began_a_change_stands(bridge, live, fake):
    async def cancel_the_caller(snapshot):
        if snapshot.model == "fake-large" and not caller.done():
            caller.cancel()
            await anyio.wait_all_tasks_blocked()

    await bridge.open_session(live.id, on_change=cancel_the_caller)
    caller = asyncio.create_task(change(live))
    with pytest.raises(asyncio.CancelledError):
        await caller
    await assert_agreement(live, fake, NEW)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_change_cancelled_after_any_number_of_steps_is_whole_or_absent(live, fake):
    for ticks in (0, 1, 2, 3, 5, 20, 100, 500):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(change, live)
            for _ in range(ticks):
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
        await assert_agreement(live, fake, NEW if live.model == NEW[0] else OLD)
        await live.configure(model=OLD[0], config_options=OLD[1])


async def test_a_switch_brings_the_new_provider_up_before_the_old_one_goes(live, fake, other):
    other.script({"on": SET, "match": "high", "steps": [{"touch": "here"}, {"wait": "go"}]})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(switch, live, other)
        await until(lambda: other.reached("here"))
        assert (live.provider, live.has_live_session, len(survivors(fake))) == ("fake", True, 1)
        other.release("go")
    assert survivors(fake) == []
    await assert_agreement(live, other, NEW, "other")


@pytest.mark.parametrize("method", ["initialize", "session/new", SET])
@pytest.mark.parametrize("fault", ["refusal", "crash", "cancel"])
async def test_a_switch_that_fails_at_any_step_keeps_the_old_process(
    live, fake, other, method, fault
):
    if fault == "cancel":
        other.script({"on": method, "steps": [{"touch": "here"}, {"do": "hang"}]})
        await cancel_natively(lambda: switch(live, other), lambda: other.reached("here"))
    else:
        other.script({"on": method, "steps": FAULTS[fault][0]})
        with pytest.raises(BridgeError):
            await switch(live, other)
    assert survivors(other) == []
    await assert_agreement(live, fake, OLD)
    assert (len(fake.starts), fake.turns[-1].history[0]) == (1, "first")


async def test_a_switch_whose_write_fails_keeps_the_old_process(live, fake, other, tmp_path):
    with failing_writes(tmp_path), raises("store_failed"):
        await switch(live, other)
    assert survivors(other) == []
    await assert_agreement(live, fake, OLD)


async def test_a_change_made_during_a_switch_lands_on_the_new_provider(live, other):
    other.script({"on": "session/new", "steps": [{"touch": "here"}, {"wait": "go"}]})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(switch, live, other)
        await until(lambda: other.reached("here"))
        tasks.start_soon(live.set_config_option, "effort", "low")
        await anyio.wait_all_tasks_blocked()
        other.release("go")
    await assert_agreement(live, other, ("fake-large", {"effort": "low"}), "other")


async def test_a_switch_while_not_live_is_deferred_and_carries_no_choice(live, other):
    await live.suspend()
    result = await live.switch_provider(provider_for(other, name="other", identity="other"))
    assert (result.status, result.model, result.config_options) == ("deferred", None, {})
    assert other.starts == []
