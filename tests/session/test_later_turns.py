"""Most later turns skip the preparations. These are the ones that must not."""

import pytest

from acp_bridge import Budget
from acp_bridge._providers.dialect import Dialect
from acp_bridge._session.read_only import read_only
from tests.faults import chunk
from tests.session.quirky import play, told
from tests.support import raises, until_kind

pytestmark = pytest.mark.anyio


async def test_a_budget_that_cannot_be_kept_is_refused(session, fake):
    await session.prompt("one")
    with raises("unsupported", "needs the gateway"):
        await session.prompt("two", budget=Budget(tokens=1000))
    assert len(fake.turns) == 1


async def test_a_submitted_turn_is_logged_as_started(session):
    await session.prompt("one")
    await session.submit("two")
    first, *_ = await until_kind(session.follow(), "turn_ended")
    assert (first.event.kind, first.event.prompt) == ("turn_started", "two")


async def test_a_model_that_the_agent_has_left_is_set_again(session, fake):
    fake.script({"match": "two", "steps": [{"set": {"model": "fake-small"}}]})
    await session.set_model("fake-large")
    for prompt in ("one", "two", "three"):
        await session.prompt(prompt)
    assert fake.turns[-1].model == "fake-large"


async def test_a_mode_is_refused_to_a_read_only_caller_that_has_passed_the_guard(session, fake):
    await session.set_config_option("mode", "auto")
    await session.prompt("one")
    token = read_only.set(True)
    try:
        with raises("forbidden", "auto"):
            await session.prompt("two")
    finally:
        read_only.reset(token)
    assert len(fake.turns) == 1


async def test_an_on_change_that_failed_is_called_again_before_the_prompt(bridge, fake, cwd):
    turns_at_each_call = []

    def on_change(snapshot):
        if snapshot.conversation == "established":
            turns_at_each_call.append(len(fake.turns))
            assert len(turns_at_each_call) > 1

    session = await bridge.create_session("fake", cwd=cwd, on_change=on_change)
    await session.prompt("one")
    await session.prompt("two")
    assert turns_at_each_call == [1, 1, 2]


async def test_a_conversation_whose_first_turn_failed_is_established_by_the_next(session, fake):
    fake.script({"match": "one", "api_error": 429})
    with raises("rate_limited"):
        await session.prompt("one")
    await session.start()
    await session.prompt("two")
    assert (session.snapshot().conversation, len(fake.starts)) == ("established", 1)


async def test_output_that_trails_a_cancel_is_waited_out(monkeypatch, session, fake):
    monkeypatch.setattr("acp_bridge._runner.prompt._LATE_OUTPUT_SECONDS", 1)  # for a busy machine
    late = [{"reply": {}}, {"delay": 0.1}, {"raw": chunk("late")}, {"touch": "sent"}]
    fake.script(
        {"match": "two", "steps": [{"say": "so far"}, {"do": "stall"}, *late]},
        {"match": "three", "steps": [{"wait": "sent"}]},
    )
    await session.prompt("one")
    async with session.stream("two") as turn:
        await anext(turn)
    assert (await session.prompt("three")).text == "fake-small heard: three"


async def test_a_list_of_commands_that_comes_late_is_waited_for(monkeypatch, session, fake):
    monkeypatch.setattr("acp_bridge._runner.commands._COMMAND_LIST_SECONDS", 1)
    listed = {
        "sessionUpdate": "available_commands_update",
        "availableCommands": [{"name": "logout"}],
    }
    fake.script({"match": "one", "steps": [{"reply": {}}, {"delay": 0.1}, {"update": listed}]})
    await session.prompt("one")
    assert "login or settings" in told(await session.prompt("/logout"))[0]


async def test_a_command_without_a_slash_is_still_a_command(monkeypatch, bridge, fake, cwd):
    class Dollars(Dialect):
        def command_kind(self, agent, blocks, listed):
            return "clear" if blocks[0]["text"] == "$clear" else "none"

    play(monkeypatch, dialect=Dollars())
    session = await bridge.create_session("fake", cwd=cwd)
    for prompt in ("apple", "$clear", "banana"):
        await session.prompt(prompt)
    assert not fake.turns[-1].history
