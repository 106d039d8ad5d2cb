"""Forking: what is copied, and that nothing passes between the two afterwards."""

import anyio
import pytest

from acp_bridge import Bridge, Provider
from fake_providers import Fake
from tests.support import provider_for, raises, survivors

pytestmark = pytest.mark.anyio


def knew(turn):
    """All that the agent had been told by the time of a turn."""
    return " ".join([*turn.history, *(block["text"] for block in turn.prompt)])


async def test_a_fork_before_the_first_turn_starts_nothing_and_copies_the_choices(session, fake):
    await session.configure(model="fake-large", config_options={"effort": "high"})
    fork = await session.fork(name="copy", config_options={"effort": "low"})
    await fork.set_config_option("mode", "auto")
    assert (fake.starts, fork.name, fork.snapshot().forked_from) == ([], "copy", session.id)
    assert (session.model, session.config_options) == ("fake-large", {"effort": "high"})
    await fork.prompt("hi")
    assert (fake.turns[0].model, fake.turns[0].effort) == ("fake-large", "low")


@pytest.mark.parametrize("without", [[], ["fork"]], ids=["native", "by transcript"])
@pytest.mark.parametrize("suspended", [False, True])
async def test_neither_sees_the_others_later_turns(session, fake, without, suspended):
    fake.script(without=without)
    await session.prompt("shared")
    if suspended:
        await session.suspend()
    before = session.snapshot()
    fork = await session.fork(model="fake-large")
    assert (session.snapshot(), session.has_live_session) == (before, not suspended)

    for each, text in [(session, "source-1"), (fork, "fork-1"), (session, "source-2")]:
        await each.prompt(text)
    _, _, in_fork, in_source = fake.turns
    assert "shared" in knew(in_fork) and "source-1" not in knew(in_fork)
    assert "source-1" in knew(in_source) and "fork-1" not in knew(in_source)
    assert (in_fork.model, in_source.model) == ("fake-large", "fake-small")
    assert in_fork.pid != in_source.pid and in_fork.session_id != in_source.session_id
    assert [message.text for message in await fork.transcript()][::2] == ["shared", "fork-1"]
    assert len(fake.requests("session/fork")) == (0 if without else 1)


async def test_a_fork_is_resumed_before_its_first_prompt(session, fake):
    await session.prompt("one")
    await (await session.fork()).prompt("two")
    assert [call["sessionId"] for call in fake.requests("session/resume")] == [
        fake.turns[1].session_id
    ]


def refusing(method, code, message):
    return {"on": method, "steps": [{"error": {"code": code, "message": message}}]}


async def test_an_agent_that_can_open_the_source_only_once_is_given_the_transcript(fake, cwd):
    fake.script(
        refusing("session/fork", -32002, "Session not found"),
        refusing("session/resume", -32600, "Session is already open"),
    )
    async with Bridge() as bridge:
        added = Provider(name="added", command=fake.command, env=fake.env)
        source = await bridge.create_session(added, cwd=cwd)
        await source.prompt("shared")
        await (await source.fork()).prompt("go")
    assert "shared" in fake.turns[1].text


async def test_an_agent_may_refuse_to_resume_the_fork_that_it_has_open(session, fake):
    fake.script(refusing("session/resume", -32600, "Session is already open"))
    await session.prompt("one")
    assert (await (await session.fork()).prompt("two")).text == "fake-small heard: two"
    assert fake.turns[1].history[0] == "one"
    assert fake.turns[1].session_id != fake.turns[0].session_id


async def test_a_fork_waits_for_the_running_turn(session, fake):
    fake.script({"match": "slow", "steps": [{"wait": "go"}]})

    async def fork_and_prompt():
        await (await session.fork()).prompt("next")

    async with anyio.create_task_group() as tasks, session.stream("slow") as turn:
        tasks.start_soon(fork_and_prompt)
        await anyio.wait_all_tasks_blocked()
        fake.release("go")
        [event async for event in turn]
    assert fake.turns[1].history == ["slow", "fake-small heard: slow"]


async def test_a_fork_that_its_provider_never_saved_falls_back_on_the_transcript(cwd, tmp_path):
    claude = Fake(tmp_path / "claude", "fake-claude")
    async with Bridge(providers=[provider_for(claude)]) as bridge:
        source = await bridge.create_session("fake-claude", cwd=cwd)
        await source.prompt("shared")
        await source.fork(name="fork")
        await source.prompt("later")
    claude.script({"on": "session/resume", "steps": [{"error": {"code": -32002, "message": "No"}}]})
    async with Bridge(providers=[provider_for(claude)]) as bridge:
        await (await bridge.open_session("fork")).prompt("go")
    assert "shared" in knew(claude.turns[-1]) and "later" not in knew(claude.turns[-1])


async def test_a_fork_to_another_agent_takes_the_conversation_but_no_choice(session, tmp_path):
    codex = Fake(tmp_path / "codex", "fake-codex")
    await session.set_model("fake-large")
    await session.prompt("shared")
    fork = await session.fork(provider=provider_for(codex))
    await fork.prompt("go")
    assert (fork.model, session.provider) == (None, "fake")
    assert "shared" in knew(codex.turns[0])


async def test_a_failed_fork_leaves_no_record_or_process_and_spares_its_source(
    bridge, session, fake
):
    await session.prompt("one")
    with raises("unknown_model"):
        await session.fork(model="nope")
    assert await bridge.list_sessions() == [session.snapshot()]
    assert survivors(fake) == [fake.turns[0].pid]


async def test_a_fork_does_not_call_its_sources_callbacks(bridge, fake, cwd):
    saved = []
    provider = provider_for(fake)
    source = await bridge.create_session(provider, cwd=cwd, on_change=saved.append)
    await source.prompt("one")
    fork = await source.fork(provider=provider)
    await fork.set_model("fake-large")
    await fork.close()
    assert {snapshot.id for snapshot in saved} == {source.id}
    assert source.has_live_session


async def test_records_and_providers_copy_what_they_are_given(bridge, fake, cwd):
    options, env = {"effort": "high"}, {"A": "1"}
    provider = provider_for(fake, env=env)
    session = await bridge.create_session(provider, cwd=cwd, config_options=options)
    options["effort"] = env["A"] = session.config_options["effort"] = "changed"
    assert (session.config_options, provider.env["A"]) == ({"effort": "high"}, "1")
    for frozen in (session.snapshot().config_options, provider.env):
        with pytest.raises(TypeError):
            frozen["effort"] = "low"
