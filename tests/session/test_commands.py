"""Prompts that a provider would read as commands."""

import pytest

from acp_bridge._providers.dialect import ESCAPE, Dialect, command_name
from tests.session.quirky import play, sent, told
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio

KINDS = {
    "status": "local",
    "review": "turn",
    "clear": "clear",
    "init": "writes",
    "logout": "forbidden",
}


class Commanded(Dialect):
    def command_kind(self, agent, blocks, listed):
        return KINDS.get(command_name(blocks[0]), "none")


@pytest.fixture
def commanded(monkeypatch):
    play(monkeypatch, dialect=Commanded())


async def test_what_must_not_be_a_command_goes_as_text(commanded, session, fake):
    assert not (await session.prompt("/status", commands=False)).notices
    assert "login or settings" in told(await session.prompt("/logout is broken"))[0]
    assert 'permissions="write" or "all"' in told(await session.prompt("/init"))[0]
    async with session.stream(["See", "/srv/app"]) as turn:
        assert [event async for event in turn]
    typed = ["/status", "/logout is broken", "/init"]
    assert [sent(turn) for turn in fake.turns] == [
        *([ESCAPE + text] for text in typed),
        ["See", ESCAPE + "/srv/app"],
    ]
    assert [message.text for message in await session.transcript()][:6:2] == typed
    with raises("invalid_argument", "commands"):
        await session.prompt("/status", commands="no")


async def test_a_command_that_writes_runs_under_all(commanded, bridge, fake, cwd):
    session = await bridge.create_session("fake", cwd=cwd, permissions="all")
    await session.prompt("/init")
    await session.prompt("/logout")
    assert [turn.text for turn in fake.turns] == ["/init", ESCAPE + "/logout"]


@pytest.mark.parametrize("command", ["/status", "/review"])
async def test_a_command_goes_alone_and_the_next_prompt_brings_what_is_owed(
    commanded, bridge, session, fake, command
):
    await session.prompt("one")
    await session.switch_provider(provider_for(fake, system_prompt="Be brief."))
    async with session.stream(command) as turn:
        assert "history_handed_over" not in [event.kind async for event in turn]
    await session.suspend()
    await session.prompt("two")
    await session.prompt("three")
    _, alone, (instructions, history, _), last = map(sent, fake.turns)
    assert (alone, last) == ([command], ["three"])
    assert "Be brief." in instructions and "<user>one</user>" in history


async def test_a_local_command_begins_no_conversation(commanded, session, fake):
    await session.prompt("/status")
    assert (session.snapshot().conversation, session.snapshot().provider_session_id) == (
        "new",
        None,
    )
    await session.suspend()
    await session.prompt("one")
    assert sent(fake.turns[1]) == ["one"]
    assert [message.text for message in await session.transcript()][::2] == ["/status", "one"]


async def test_every_choice_is_set_again_after_a_command(commanded, session, fake):
    await session.configure(model="fake-large", config_options={"effort": "high"})
    meddle = {"set": {"model": "fake-small", "effort": "low"}, "quietly": True}
    fake.script({"match": "/status", "steps": [meddle]})
    await session.prompt("/status")
    await session.prompt("hi")
    assert (fake.turns[1].model, fake.turns[1].effort) == ("fake-large", "high")


async def test_a_command_that_runs_no_model_names_none(commanded, session, fake):
    await session.set_model("fake-large")
    steps = [{"set": {"model": "fake-small"}}, {"result": {"stopReason": "end_turn"}}]
    fake.script({"match": "/status", "steps": steps})
    result = await session.prompt("/status")
    assert (result.model, result.models, result.substituted) == (None, (), False)


async def test_what_is_cleared_stays_cleared(commanded, bridge, fake, cwd):
    provider = provider_for(fake, system_prompt="Be brief.")
    session = await bridge.create_session(provider, cwd=cwd)
    await session.prompt("apple")
    await session.prompt("/clear")
    assert not session.has_live_session
    await session.prompt("banana")
    await session.suspend()
    await session.prompt("resumed")
    await session.switch_provider(provider)
    await session.prompt("handed over")
    for turn in fake.turns[3:]:
        seen = str([turn.history, turn.prompt])
        assert "banana" in seen and "apple" not in seen
    assert "Be brief." in sent(fake.turns[2])[0]
    assert (await session.transcript())[0].text == "apple"


async def test_a_clear_that_fails_clears_nothing(commanded, session, fake):
    await session.prompt("apple")
    fake.script({"match": "/clear", "steps": [{"error": {"code": -32603, "message": "no"}}]})
    with raises("provider_error"):
        await session.prompt("/clear")
    await session.prompt("banana")
    assert "apple" in fake.turns[-1].history


async def test_an_unknown_agent_has_the_commands_that_it_lists(bridge, fake, cwd):
    commands = [{"name": name} for name in ("ctx", "logout", "clear")]
    listed = {"sessionUpdate": "available_commands_update", "availableCommands": commands}
    fake.script(
        {"on": "session/new", "steps": [{"reply": {}}, {"update": listed}]},
        {"match": "/ctx", "steps": [{"result": {"stopReason": "end_turn"}}]},
    )
    session = await bridge.create_session(provider_for(fake, system_prompt="Be brief."), cwd=cwd)
    await session.start()
    assert (await anext(session.events())).kind == "commands"
    assert not (await session.prompt("/ctx")).notices
    await session.prompt("/unlisted")
    await session.prompt("/unlisted", commands=False)
    first, second, third = (params["prompt"] for params in fake.requests("session/prompt"))
    assert [block["text"] for block in first + third] == ["/ctx", ESCAPE + "/unlisted"]
    assert "Be brief." in second[0]["text"] and second[1]["text"] == "/unlisted"
    await session.prompt("/logout")
    assert fake.turns[-1].text == ESCAPE + "/logout"
    await session.prompt("/clear")
    assert session.snapshot().provider_session_id is None
