"""Faults in the course of a turn: stalls, deaths, cancels and slow consumers, on both loops."""

from contextlib import asynccontextmanager

import anyio
import pytest

from acp_bridge import BridgeError, events
from tests.faults import assert_recovers, chosen_session, chunk
from tests.support import both_backends, raises, survivors, until

pytestmark = both_backends

HANG, STALL = {"do": "hang"}, {"do": "stall"}
FLOOD = {"say": "x" * 100, "count": 20_000}


@pytest.fixture
def open_session(bridge, fake, cwd):
    return lambda **arguments: chosen_session(bridge, fake, cwd, **arguments)


@pytest.mark.parametrize("phase", ["initialize", "authenticate", "session/new"])
async def test_a_stalled_start_names_its_phase(open_session, fake, phase):
    fake.script({"on": phase, "steps": [{"stderr": "waiting for a lock"}, HANG]})
    for seconds in (0.4, 3, 20):  # on a busy machine, an earlier phase may use up the first
        session = await open_session(timeouts={"start": seconds}, auth_method="fake-login")
        with raises("timeout") as caught:
            await session.prompt("hi")
        if "waiting for a lock" in str(caught.value):
            break
    assert f"stalled at {phase}." in str(caught.value)
    assert not caught.value.prompt_sent
    assert (fake.turns, survivors(fake)) == ([], [])


@pytest.mark.parametrize(
    ("on", "status", "named"),
    [
        ("start", 1, "exit status 1"),
        ("session/set_config_option", 0, "exit status 0"),
        ("session/prompt", -9, "signal SIGKILL"),
    ],
)
async def test_a_death_is_reported_with_its_status_and_last_words(
    open_session, fake, on, status, named
):
    fake.script({"on": on, "steps": [{"crash": status, "stderr": "\x1b[31mno memory\x1b[0m"}]})
    session = await open_session(timeouts={"stop": 20})
    with raises("provider_crashed", f"{named}(?s:.*)\nno memory$") as caught:
        await session.prompt("hi")
    assert caught.value.retryable
    assert caught.value.prompt_sent == (on == "session/prompt")
    await assert_recovers(session, fake)


async def test_a_death_is_noticed_though_a_grandchild_holds_the_pipes(open_session, fake):
    fake.script({"steps": [{"spawn": "holding_pipes"}, {"say": "half"}, {"crash": 7}]})
    session = await open_session(timeouts={"stop": 20})
    with raises("provider_crashed", "exit status 7") as caught:
        await session.prompt("hi")
    assert caught.value.partial.text == "half"
    assert survivors(fake) == []
    await assert_recovers(session, fake)


async def test_an_agent_that_closes_its_output_is_stopped(open_session, fake):
    fake.script({"steps": [{"do": "close_stdout"}, HANG]}, ignore=["eof"])
    session = await open_session()
    with raises("provider_crashed", "lost its connection"):
        await session.prompt("hi")
    assert survivors(fake) == []
    await assert_recovers(session, fake)


async def test_an_agent_that_closes_its_input_fails_the_next_prompt_at_once(open_session, fake):
    fake.script({"input": "close"})
    session = await open_session()
    await session.prompt("one")
    with raises("provider_crashed", "lost its connection"):
        await session.prompt("two")
    await assert_recovers(session, fake)


async def test_a_prompt_that_is_never_read_can_be_cancelled(open_session, fake):
    fake.script({"input": "ignore"})
    session = await open_session(timeouts={"cancel": 0.05, "stop": 0.05})
    await session.prompt("one")
    async with session.stream("x" * 2_000_000) as turn:  # far more than a pipe holds
        await session.cancel()
    assert turn.result.stop_reason == "cancelled"
    assert survivors(fake) == []
    await assert_recovers(session, fake)


@pytest.mark.parametrize(
    "chatter",
    [[], [{"warn": "Retrying"}, {"stderr": "."}, {"raw": "log\n"}, {"delay": 0.05}] * 600],
    ids=["mute", "retrying"],
)
async def test_a_silent_turn_ends(open_session, fake, chatter):
    fake.script({"steps": [*chatter, HANG]})
    session = await open_session(timeouts={"silence": 0.2})
    with raises("timeout", r"silent for 0\.2 s.*Timeouts\.silence"), anyio.fail_after(20):
        await session.prompt("hi")
    assert survivors(fake) == []


async def test_an_endless_turn_meets_the_total_deadline(open_session, fake):
    fake.script({"steps": [{"say": "."}, {"delay": 0.05}] * 600})
    session = await open_session(timeouts={"turn": 0.2})
    with raises("timeout", r"Timeouts\.turn"):
        await session.prompt("hi")
    assert survivors(fake) == []


async def test_silence_may_last_longer_while_a_tool_runs(open_session, fake):
    fake.script({"steps": [{"tool": "Build", "open": True}, HANG]})
    for silence in (0.1, 1, 5):  # on a busy machine, the first may pass before the tool starts
        session = await open_session(timeouts={"silence": silence})
        with raises("timeout") as caught:
            await session.prompt("hi")
        if tools := caught.value.partial.tool_calls:
            break
    assert f"silent for {6 * silence:g} s" in str(caught.value)
    assert [tool.status for tool in tools] == ["failed"]


async def with_the_least_silence(attempt):
    """On a busy machine the fake itself may be silent for the first of these times."""
    try:
        return await attempt(0.4)
    except BridgeError:
        return await attempt(5)


async def test_silence_is_not_counted_while_we_owe_an_answer(open_session, fake):
    async def attempt(silence):
        async def think_it_over(request):
            await anyio.sleep(1.5 * silence)
            return True

        session = await open_session(timeouts={"silence": silence}, permissions=think_it_over)
        return await session.prompt("hi")

    asked = {"options": [{"optionId": "yes", "kind": "allow_once"}]}
    asked["toolCall"] = {"toolCallId": "t", "status": "completed"}  # so no tool is running
    fake.script({"steps": [{"request": "session/request_permission", "params": asked}]})
    assert (await with_the_least_silence(attempt)).stop_reason == "end_turn"
    assert fake.answers[-1]["result"]["outcome"]["optionId"] == "yes"


async def test_a_process_that_lost_its_session_is_replaced(open_session, fake):
    fake.script({"steps": [{"do": "apply"}, {"do": "forget"}]})
    session = await open_session()
    await session.prompt("one")
    with raises("provider_error", "not found"):
        await session.prompt("two")
    assert not session.has_live_session
    await assert_recovers(session, fake)
    assert fake.turns[-1].history[0] == "one"


@asynccontextmanager
async def cancelled_after_first_event(session):
    async with session.stream("hi") as turn:
        await anext(turn)
        await session.cancel()
        yield turn


async def test_an_ignored_cancel_ends_the_process(open_session, fake):
    fake.script({"steps": [{"say": "so far"}, HANG]})
    session = await open_session(timeouts={"cancel": 0.05})
    async with cancelled_after_first_event(session) as turn:
        assert (turn.result.stop_reason, turn.result.text) == ("cancelled", "so far")
    assert survivors(fake) == []
    await assert_recovers(session, fake)


@pytest.mark.parametrize(
    "answer",
    [
        {"reply": {"stopReason": "end_turn"}},
        {"error": {"code": -32603, "message": "This operation was aborted"}},
        {"crash": 130},
    ],
    ids=["end_turn", "error", "crash"],
)
async def test_a_cancel_is_cancelled_however_it_is_answered(open_session, fake, answer):
    fake.script({"steps": [{"say": "so far"}, STALL, answer]})
    session = await open_session()
    async with cancelled_after_first_event(session) as turn:
        assert (turn.result.stop_reason, turn.result.text) == ("cancelled", "so far")
    await assert_recovers(session, fake)


async def test_a_late_answer_to_a_cancel_keeps_its_usage_and_out_of_the_next_turn(
    open_session, fake
):
    reply = '{"jsonrpc":"2.0","id":${id},"result":{"usage":{"outputTokens":9}}}\n'
    late = {"raw": reply + chunk("late")}
    fake.script({"steps": [{"say": "so far"}, STALL, {"delay": 0.1}, late]})
    session = await open_session()
    async with cancelled_after_first_event(session) as turn:
        assert (turn.result.text, turn.result.usage.output_tokens) == ("so far", 9)
    await assert_recovers(session, fake)


async def test_a_cancel_answers_a_pending_permission_as_cancelled(open_session, fake):
    asked = anyio.Event()

    async def never_decide(request):
        asked.set()
        await anyio.sleep_forever()

    fake.script({"steps": [{"permission": "Delete it all"}]})
    session = await open_session(permissions=never_decide)
    async with session.stream("hi") as turn:
        await asked.wait()
        await session.cancel()
    assert turn.result.stop_reason == "cancelled"
    assert [answer["result"] for answer in fake.answers] == [{"outcome": {"outcome": "cancelled"}}]
    await assert_recovers(session, fake)
    assert len(fake.starts) == 1


async def test_a_slow_consumer_holds_the_provider_back_and_pauses_silence(open_session, fake):
    async def attempt(silence):
        fake.script({"steps": [FLOOD, {"touch": f"written {silence}"}]})
        session = await open_session(timeouts={"silence": silence})
        async with session.stream("hi") as turn:
            await anyio.sleep(1.5 * silence)
            assert not fake.reached(f"written {silence}")
            texts = [event async for event in turn if isinstance(event, events.Text)]
        return len(texts), turn.result.stop_reason

    assert await with_the_least_silence(attempt) == (20_000, "end_turn")


async def test_a_consumer_that_reads_nothing_does_not_block_a_cancel(open_session, fake):
    fake.script({"steps": [{**FLOOD, "count": 10**9}]})
    session = await open_session(timeouts={"cancel": 30})
    async with session.stream("hi") as turn:
        await until(lambda: fake.turns)
        await anyio.sleep(0.1)  # the pipe fills
        await session.cancel()
    assert turn.result.stop_reason == "cancelled"
    await assert_recovers(session, fake)
    assert len(fake.starts) == 1
