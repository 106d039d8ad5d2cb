"""Reaching a session that is live in another host, and what is left when that host dies."""

import sys
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import psutil
import pytest

from acp_bridge import Bridge, Budget, Provider, Timeouts
from acp_bridge._service import other_hosts
from acp_bridge._session.scheduler import Scheduler
from acp_bridge._store.sql import SqlStore
from tests.support import ROOT, raises, until, until_kind

pytestmark = pytest.mark.anyio

WRITE = {"permission": "Write", "kind": "edit", "write": "notes.txt", "content": "hi"}
READ = {"permission": "Read", "kind": "read"}
STALL = [{"say": "half"}, {"touch": "began"}, {"do": "stall"}]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


@pytest.fixture
async def hosts(store, cwd):
    async with Bridge(store=store) as first, Bridge(store=store) as second:
        await first.create_session("fake", cwd=cwd, name="s")
        yield first, second


@pytest.fixture
async def pair(hosts):
    """One session: in the host where it is live, and in another."""
    here, there = [await host.open_session("s") for host in hosts]
    await here.start()
    return here, there


@asynccontextmanager
async def other_host(store, *prompts, permissions="read"):
    command = [sys.executable, "-m", "tests.other_host", store or "", permissions, *prompts]
    async with await anyio.open_process(command, cwd=ROOT, stderr=None) as process:
        try:
            yield process, (await process.stdout.receive()).decode().split()
        finally:
            with suppress(ProcessLookupError):
                process.kill()


async def test_the_holder_runs_a_turn_that_another_host_submits(pair, fake):
    here, there = pair
    fake.script({"steps": [{"say": "7"}]})
    arguments = {"key": "k", "budget": Budget(tool_calls=3), "output": {"type": "integer"}}
    turn_id = await there.submit("hi", **arguments)
    assert turn_id == await there.submit("hi", **arguments) == await here.submit("hi", key="k")
    assert (await there.result(turn_id)).output == 7
    logs = [await until_kind(session.follow(), "turn_ended") for session in pair]
    assert logs[0] == logs[1]
    assert (len(fake.starts), len(fake.turns), there.has_live_session) == (1, 1, False)


async def test_cancel_and_suspend_reach_the_holder(pair, fake):
    here, there = pair
    fake.script({"times": 1, "steps": STALL})
    turn_id = await here.submit("hi")
    await until_kind(there.follow(), "text")
    await there.cancel()
    assert (await there.result(turn_id)).stop_reason == "cancelled"
    await there.suspend()
    assert not here.has_live_session
    await there.prompt("now mine")


async def test_a_submit_passes_no_deny_that_waits_behind_a_suspend(hosts, fake, cwd, monkeypatch):
    async def submit():
        await there.result(await there.submit("write"))

    def held_up(scheduler, *arguments):
        is_slow.set()
        return real(scheduler, *arguments)

    real, is_slow = Scheduler.held_up, anyio.Event()
    monkeypatch.setattr(Scheduler, "held_up", held_up)
    fake.script({"match": "write", "steps": [WRITE]}, {"steps": [{"wait": "go"}]})
    here, there = [await host.open_session("s", permissions="all") for host in hosts]
    await here.submit("first")
    await until(lambda: fake.turns)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(there.suspend)
        tasks.start_soon(partial(hosts[1].open_session, "s", permissions="deny"))
        tasks.start_soon(submit)
        await is_slow.wait()
        await there.cancel()
    assert (fake.turns[-1].text, (cwd / "notes.txt").exists()) == ("write", False)


async def test_steer_reaches_the_holder(hosts, fake):
    fake.script({"steps": STALL})
    here, there = [await host.open_session("s") for host in hosts]
    assert not await there.steer("nothing runs")
    await here.submit("hi")
    await until(lambda: fake.reached("began"))
    assert await there.steer("go left")
    assert "go left" in str(fake.received)


async def test_a_host_with_fewer_rights_than_the_turn_cannot_steer_it(hosts, fake):
    fake.script({"steps": STALL})
    await (await hosts[0].open_session("s", permissions="all")).submit("hi")
    await until(lambda: fake.reached("began"))
    for fewer in (None, "deny", "read", "ask", lambda request: True, "write"):
        there = await hosts[1].open_session("s", permissions=fewer)
        with raises("forbidden", "may do more"):
            await there.steer("with fewer")
    assert await (await hosts[1].open_session("s", permissions="all")).steer("with as many")
    assert [entry["text"] for entry in fake.entries("steer")] == ["with as many"]


async def test_other_calls_are_busy_and_name_the_holder(pair):
    _, there = pair
    for call in (lambda: there.prompt("hi"), lambda: there.set_model("fake-large"), there.start):
        with raises("session_busy", f"pid {psutil.Process().pid}"):
            await call()


async def test_a_question_is_answered_from_any_host(hosts, fake, cwd):
    fake.script({"steps": [WRITE]})
    here, there = [await host.open_session("s", permissions="ask") for host in hosts]
    turn_id = await here.submit("write")
    question = (await until_kind(there.follow(), "question"))[-1].event
    with raises("invalid_argument", "not open"):
        await there.answer("another", True)
    await there.answer(question.question_id, True)
    assert not (await there.result(turn_id)).denied
    assert (cwd / "notes.txt").exists()


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_forwarded_turn_gets_only_what_both_policies_grant(hosts, fake):
    def grant(request):
        return True

    fake.script({"steps": [READ, WRITE]})
    for holder, caller, denied, asked in [
        ("all", "all", [], 0),
        ("all", "write", [], 0),
        ("write", "read", ["Write"], 0),
        ("read", "write", ["Write"], 0),
        ("write", "ask", [], 2),
        ("all", "read", ["Write"], 0),
        ("all", "deny", ["Read", "Write"], 0),
        ("read", "all", ["Write"], 0),
        ("all", grant, ["Read", "Write"], 0),
        (grant, "read", ["Write"], 0),
        ("all", "ask", [], 2),
        ("ask", "ask", [], 2),
        ("read", "ask", ["Write"], 1),
        ("ask", "read", ["Write"], 1),
        (lambda request: False, "ask", ["Read", "Write"], 0),
    ]:
        here = await hosts[0].open_session("s", permissions=holder)
        there = await hosts[1].open_session("s", permissions=caller)
        await here.start()
        turn_id, questions = await there.submit("go"), 0
        async for entry in here.follow():
            if entry.turn_id == turn_id and entry.event.kind == "question":
                questions += 1
                await here.answer(entry.event.question_id, True)
            elif entry.turn_id == turn_id and entry.event.kind == "turn_ended":
                break
        refused = [call.title for call in entry.event.result.denied]
        assert (refused, questions) == (denied, asked), (holder, caller)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_forwarded_turn_gets_no_standing_grant_that_one_host_did_not_give(hosts, fake):
    fake.script({"steps": [WRITE]})
    await (await hosts[0].open_session("s", permissions=lambda request: True)).start()
    there = await hosts[1].open_session("s", permissions="ask")
    await there.submit("write")
    question = (await until_kind(reader := there.follow(), "question"))[-1].event
    await there.answer(question.question_id, "allow_always")
    await until_kind(reader, "turn_ended")
    kinds = {option.id: option.kind for option in question.options}
    replies = [message["result"] for message in fake.received if "result" in message]
    assert [kinds[reply["outcome"]["optionId"]] for reply in replies] == ["allow_once"]


async def test_a_prompt_without_a_transcript_is_not_sent_through_the_store(hosts, cwd):
    here = await hosts[0].create_session("fake", cwd=cwd, name="p", keep_transcript=False)
    await here.start()
    there = await hosts[1].open_session("p")
    with raises("session_busy", "another host"):
        await there.submit("private")
    await there.suspend()
    assert not here.has_live_session


@pytest.mark.slow
async def test_the_turns_of_a_killed_host_are_lost_and_an_unsent_one_runs_again(hosts, store, fake):
    fake.script({"match": "one", "steps": STALL})
    session = await hosts[0].open_session("s")
    async with other_host(store, "one", "two") as (process, (first, second)):
        await until_kind(reader := session.follow(), "text")
        process.kill()
        ended = [(await until_kind(reader, "turn_ended"))[-1] for _ in range(2)]
    assert {entry.turn_id: entry.event.error.kind for entry in ended} == dict.fromkeys(
        [first, second], "turn_lost"
    )
    with raises("turn_lost") as sent:
        await session.result(first)
    with raises("turn_lost") as unsent:
        await session.result(second)
    assert (sent.value.prompt_sent, sent.value.partial.text) == (True, "half")
    assert (unsent.value.prompt_sent, unsent.value.retryable) == (False, True)
    assert len(fake.starts) == 1

    assert await session.submit("one", key="one") == first
    assert await session.submit("two", key="two") == second
    assert "two" in (await session.result(second)).text
    assert [turn.text for turn in fake.turns] == ["one", "two"]


@pytest.mark.slow
async def test_a_call_to_a_holder_that_does_not_answer_ends_and_is_never_carried_out(fake, cwd):
    fake.script({"steps": STALL})
    hasty = Provider(name="fake", timeouts=Timeouts(call=0.1))
    async with Bridge(providers=[hasty]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, name="s")
        async with other_host(None, "one") as (process, _):
            await until_kind(session.follow(), "text")
            (holder := psutil.Process(process.pid)).suspend()
            with raises("session_busy", f"pid {process.pid}"):
                await session.submit("two")
            holder.resume()
            async with Bridge() as patient:
                await (other := await patient.open_session("s")).cancel()
                await other.suspend()
    assert [turn.text for turn in fake.turns] == ["one"]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.slow
async def test_a_turn_that_the_holder_took_and_never_confirmed_runs_once(
    hosts, pair, fake, monkeypatch
):
    async def never_confirm(*arguments):
        await until_kind(here.follow(), "turn_ended")
        await here.suspend()
        await finished.wait()

    (here, there), finished = pair, anyio.Event()
    monkeypatch.setattr(SqlStore, "answer_call", never_confirm)
    monkeypatch.setattr(other_hosts, "_LAST_REPLY_SECONDS", 0.2)
    try:
        assert "heard: hi" in (await there.result(await there.submit("hi"))).text
    finally:
        finished.set()
    assert len(fake.turns) == 1


async def test_a_passed_on_turn_is_not_run_again_on_the_session_that_replaces_its_own(
    hosts, pair, fake, monkeypatch
):
    async def replace_instead(*arguments):
        await until_kind(here.follow(), "turn_ended")
        await hosts[0].restore_session(here.snapshot(), replace=True)

    here, there = pair
    monkeypatch.setattr(SqlStore, "answer_call", replace_instead)
    with raises("session_busy", "deleted or replaced.*may or may not have taken effect"):
        await there.submit("hi")
    assert len(fake.turns) == 1


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_the_open_question_of_a_lost_turn_is_withdrawn(hosts, fake):
    fake.script({"steps": [WRITE]})
    session = await hosts[0].open_session("s")
    async with other_host(None, "one", permissions="ask") as (process, _):
        question = (await until_kind(reader := session.follow(), "question"))[-1].event
        process.kill()
        withdrawn, _ = (entry.event for entry in await until_kind(reader, "turn_ended"))
    assert (withdrawn.question_id, withdrawn.reason) == (question.question_id, "withdrawn")
