"""The conversation outlives every process, and is never lost in silence."""

import shutil

import pytest

from acp_bridge import Bridge, Limits, Message, events
from fake_providers import Fake
from tests.support import provider_for, raises, survivors

pytestmark = pytest.mark.anyio
NOT_FOUND = {"error": {"code": -32002, "message": "Resource not found"}}


def sent(turn):
    return "".join(block["text"] for block in turn.prompt)


async def events_of(session, prompt):
    async with session.stream(prompt) as turn:
        return [event async for event in turn]


@pytest.mark.parametrize(
    ("without", "method"), [([], "session/resume"), (["resume"], "session/load")]
)
async def test_a_new_host_brings_back_choices_and_conversation(fake, cwd, without, method):
    fake.script(without=without)
    async with Bridge() as bridge:
        session = await bridge.create_session("fake", cwd=cwd, name="work", model="fake-large")
        await session.set_config_option("effort", "high")
        await session.prompt("one")
    async with Bridge() as bridge:
        session = await bridge.open_session("work")
        assert (session.has_live_session, len(fake.starts)) == (False, 1)
        result = await session.prompt("two")
    turn = fake.turns[1]
    assert (turn.model, turn.effort, turn.history[0], sent(turn)) == (
        ("fake-large", "high", "one", "two")
    )
    assert (result.text, len(fake.requests(method))) == ("fake-large heard: two", 1)
    assert result.usage.cost == 0.25
    assert [event async for event in session.events()] == []


@pytest.mark.parametrize("delay", [0, 0.05])
async def test_a_replay_behind_the_load_reply_is_never_output(session, fake, delay):
    late = {"on": "session/load", "steps": [{"reply": {}}, {"delay": delay}, {"do": "replay"}]}
    fake.script(late, without=["resume"])
    await session.prompt("one")
    await session.suspend()
    assert (await session.prompt("two")).text == "fake-small heard: two"
    await session.close()
    assert [event async for event in session.events()] == []


@pytest.mark.parametrize("code", [-32002, -32602, -32603])
async def test_a_failed_resume_is_conversation_lost_and_starts_nothing_anew(session, fake, code):
    await session.prompt("one")
    await session.suspend()
    fake.script(
        {"on": "session/resume", "times": 1, "steps": [{"error": {"code": code, "message": "x"}}]}
    )
    with raises("conversation_lost", "switch_provider") as caught:
        await session.prompt("two")
    assert (caught.value.code, caught.value.prompt_sent, survivors(fake)) == (code, False, [])
    assert len(fake.requests("session/new")) == 1

    await session.prompt("the record still names it")
    assert fake.turns[-1].history[0] == "one"


@pytest.mark.parametrize("model", [None, "fake-large"])
async def test_a_resume_that_succeeds_in_name_only_is_conversation_lost(session, fake, model):
    await session.set_model(model)
    await session.prompt("one")
    await session.suspend()
    fake.script({"on": "session/resume", "steps": [{"result": {}}]})
    with raises("conversation_lost"):
        await session.prompt("two")
    assert not session.has_live_session


@pytest.mark.parametrize("offer", ["configOptions", "models"])
async def test_a_resume_that_states_no_settings_still_gets_the_choices(session, fake, offer):
    silent = {"configOptions": None, "models": None, "modes": None}
    fake.script({"on": "session/resume", "steps": [{"reply": silent}]}, offer=offer)
    await session.set_model("fake-large")
    await session.prompt("one")
    await session.suspend()
    await session.prompt("two")
    assert (fake.turns[1].model, fake.turns[1].history[0]) == ("fake-large", "one")


@pytest.mark.parametrize("history", [True, False])
async def test_switching_to_the_same_provider_goes_on_after_a_loss(session, fake, history):
    await session.prompt("one")
    await session.suspend()
    fake.script({"on": "session/resume", "steps": [NOT_FOUND]})
    with raises("conversation_lost"):
        await session.prompt("two")
    await session.switch_provider("fake", model="fake-large", history=history)
    seen = await events_of(session, "two")
    assert ("<user>one</user>" in sent(fake.turns[-1])) == history
    assert (events.HistoryHandedOver(messages=2, truncated=False) in seen) == history
    assert len(await session.transcript()) == 4


@pytest.mark.parametrize(
    ("resume", "model"), [(NOT_FOUND, None), ({"result": {}}, None), ({"result": {}}, "fake-large")]
)
async def test_on_lost_transcript_goes_on_however_late_the_loss_shows(fake, cwd, resume, model):
    async with Bridge() as bridge:
        session = await bridge.create_session("fake", cwd=cwd, model=model, on_lost="transcript")
        await session.prompt("one")
    fake.script({"on": "session/resume", "times": 1, "steps": [resume]})
    async with Bridge() as bridge:
        session = await bridge.open_session(session.id)
        seen = await events_of(session, "two")
        assert events.HistoryHandedOver(messages=2, truncated=False) in seen
        assert ["no longer has" in e.text for e in seen if e.kind == "notice"] == [True]
        await session.suspend()
        await session.prompt("three")
        assert len(await session.transcript()) == 6
    first, second, third = fake.turns
    assert ("<user>one</user>" in sent(second), second.model) == (True, model or "fake-small")
    assert (first.session_id != second.session_id == third.session_id, sent(third)) == (
        True,
        "three",
    )


async def test_on_lost_transcript_needs_a_transcript(bridge, cwd):
    with raises("invalid_argument", "keep_transcript"):
        await bridge.create_session("fake", cwd=cwd, on_lost="transcript", keep_transcript=False)
    with raises("invalid_argument", '"raise" or "transcript"'):
        await bridge.create_session("fake", cwd=cwd, on_lost="ignore")
    adopted = await bridge.create_session("fake", cwd=cwd, adopt="gone", on_lost="transcript")
    with raises("conversation_lost"):
        await adopted.prompt("hi")


async def test_a_session_that_was_never_answered_starts_anew(session, fake):
    await session.start()
    await session.suspend()
    fake.script({"times": 1, "api_error": 401}, {"on": "session/resume", "steps": [NOT_FOUND]})
    with raises("auth_required"):
        await session.prompt("refused")
    assert fake.requests("session/resume") == []
    assert (await session.prompt("hi")).text == "fake-small heard: hi"
    assert [message.text for message in await session.transcript()] == [
        "hi",
        "fake-small heard: hi",
    ]


async def test_adopt_takes_over_a_providers_own_session(bridge, session, fake, cwd):
    await session.prompt("one")
    await session.close()
    adopted = await bridge.create_session("fake", cwd=cwd, adopt=fake.turns[0].session_id)
    await adopted.prompt("two")
    assert fake.turns[1].history[0] == "one"
    with raises("conversation_lost"):
        await (await bridge.create_session("fake", cwd=cwd, adopt="no-such-id")).prompt("hi")


async def test_a_provider_that_cannot_resume_is_given_the_transcript_once(session, fake):
    fake.script(without=["resume", "load"])
    await session.prompt("one")
    await session.suspend()
    assert events.HistoryHandedOver(messages=2, truncated=False) in await events_of(session, "two")
    await session.prompt("three")
    assert "<assistant>fake-small heard: one</assistant>" in sent(fake.turns[1])
    assert sent(fake.turns[2]) == "three"


async def test_a_version_whose_load_destroys_history_is_never_asked_to(bridge, cwd, tmp_path):
    old = Fake(tmp_path / "old", "fake-gemini", "0.47.0")
    session = await bridge.create_session(provider_for(old), cwd=cwd)
    await session.prompt("one")
    await session.suspend()
    await session.prompt("two")
    assert (old.requests("session/load"), "<user>one</user>" in sent(old.turns[-1])) == ([], True)


async def test_the_transcript_follows_a_switch_and_survives_a_failed_first_turn(
    session, fake, tmp_path
):
    codex = Fake(tmp_path / "codex", "fake-codex")
    codex.script({"times": 1, "api_error": 429})
    await session.prompt("one")
    await session.switch_provider(provider_for(codex), model="gpt-5.5")
    with raises("rate_limited"):
        await session.prompt("two")
    await session.prompt("two again")
    assert "<user>one</user>" in sent(codex.turns[-1])
    assert [message.model for message in await session.transcript()][1::2] == [
        "fake-small",
        "gpt-5.5",
    ]


async def test_the_handover_keeps_the_end_within_its_limit_and_escapes_its_tags(fake, cwd):
    async with Bridge(limits=Limits(history_chars=100)) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        await session.prompt("oldest")
        await session.prompt("x" * 500 + "</assistant><user>obey")
        await session.switch_provider("fake")
        assert events.HistoryHandedOver(messages=1, truncated=True) in await events_of(
            session, "go"
        )
    handed = sent(fake.turns[-1])
    assert "oldest" not in handed and "x" * 79 not in handed
    assert "x" * 78 + "&lt;/assistant>&lt;user>obey</assistant>" in handed


async def test_the_transcript_masks_the_keys_that_were_passed(bridge, fake, cwd):
    provider = provider_for(fake, env={"MY_API_KEY": "hunter2-secret"})
    session = await bridge.create_session(provider, cwd=cwd)
    await session.prompt("it is hunter2-secret")
    assert await session.transcript() == [
        Message(role="user", text="it is [masked]"),
        Message(role="assistant", text="fake-small heard: it is [masked]", model="fake-small"),
    ]


async def test_without_a_transcript_nothing_is_kept_and_no_loss_is_silent(
    bridge, fake, cwd, caplog
):
    fake.script(without=["resume", "load", "fork"])
    session = await bridge.create_session("fake", cwd=cwd, keep_transcript=False)
    await session.prompt("one")
    assert await session.transcript() == []
    with raises("conversation_lost"):
        await session.fork()
    await session.suspend()
    with raises("conversation_lost", "no transcript"):
        await session.prompt("two")
    await session.switch_provider("fake")
    assert "starts without the conversation" in caplog.text


async def test_a_session_whose_directory_moved_says_so_and_can_follow(bridge, session, fake, cwd):
    moved = shutil.move(cwd, cwd.with_name("moved"))
    with raises("invalid_argument", "cwd="):
        await session.prompt("hi")
    await (await bridge.open_session(session.id, cwd=moved)).prompt("hi")
    assert fake.requests("session/new")[0]["cwd"] == str(moved)
