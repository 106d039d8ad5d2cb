"""A sub-agent's words, summaries, remarks and late text are no part of a turn's answer."""

import json
import sqlite3
from contextlib import closing

import pytest

from acp_bridge import Traits
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.fakes import PROFILES
from fake_providers import Fake
from tests.cli_support import cli
from tests.faults import chunk, line, lookalike_session, streamed
from tests.support import provider_for, raises, until_kind

pytestmark = pytest.mark.anyio

OF_SUB_AGENT = {"claudeCode": {"parentToolUseId": "task"}}
READING = {"sessionUpdate": "tool_call", "toolCallId": "read", "_meta": OF_SUB_AGENT}
# A sub-agent in the background, which works while its parent is in the middle of a message.
DELEGATING = [
    {"tool": "Agent", "id": "task"},
    {"raw": chunk('{"verdict": ')},
    {"raw": chunk("Hm.", "agent_thought_chunk", _meta=OF_SUB_AGENT)},
    {"update": READING},
    {"update": {"sessionUpdate": "tool_call_update", "toolCallId": "read", "_meta": {}}},
    {"raw": chunk('{"verdict": "ship"}', _meta=OF_SUB_AGENT)},
    {"raw": chunk('"hold"}')},
]
HOLD = '{"verdict": "hold"}'
ENDED = {"result": {"stopReason": "end_turn"}}


def turn(*steps):
    return {"times": 1, "steps": [*steps, ENDED]}


def said(text, message_id=None):
    return {"raw": chunk(text, messageId=message_id)}


@pytest.fixture
def playing(bridge, fake, cwd, monkeypatch):
    """A session on the fake, whose output is read as that of a built-in with no look-alike."""

    def playing(name, **provider):
        profile = BASES["fake"].model_copy(update={"output": BASES[name].output})
        monkeypatch.setitem(PROFILES, "fake", profile)
        return bridge.create_session(provider_for(fake, **provider), cwd=cwd)

    return playing


async def test_a_sub_agents_events_name_its_call_and_stay_out_of_the_result(bridge, cwd):
    fake, session = await lookalike_session(bridge, cwd, "claude")
    fake.script(turn(*DELEGATING))
    events, result = await streamed(session)
    marked = [event.kind for event in events if getattr(event, "parent_id", None) == "task"]
    assert marked == ["thought", "tool_call", "tool_call", "text"]
    assert result.text == result.answer == (await session.transcript())[-1].text == HOLD
    assert {call.id: call.parent_id for call in result.tool_calls} == {"task": None, "read": "task"}


async def test_the_log_masks_a_key_that_another_agents_text_interrupts(bridge, cwd):
    key = "sk-ant-0123456789abcdefghijklmnop"
    fake, session = await lookalike_session(bridge, cwd, "claude", env={"ANTHROPIC_API_KEY": key})
    first, second = ({"raw": chunk(part, _meta=OF_SUB_AGENT)} for part in (key[:15], key[15:]))
    fake.script(turn(first, said("Hold."), second))
    await session.submit("Judge.")
    events = [entry.event for entry in await until_kind(session.follow(), "turn_ended")]
    texts = {event.parent_id: event.text for event in events if event.kind == "text"}
    assert texts == {None: "Hold.", "task": "[masked]"}


def test_the_terminal_prints_no_sub_agents_words(tmp_path, monkeypatch):
    fake = Fake(tmp_path / "claude", "fake-claude")
    fake.script(turn(*DELEGATING))
    for name, value in fake.env.items():
        monkeypatch.setenv(name, value)
    assert cli("run", "fake-claude", "Judge.").stdout == f"{HOLD}\n"


@pytest.mark.parametrize("position", [0, 1, 2])
async def test_a_chunk_of_the_last_turns_message_does_not_join_this_one(session, fake, position):
    steps = [said("Sec", "m2"), said("ond.", "m2")]
    steps.insert(position, said(" Late.", "m1"))
    fake.script(turn(said("First.", "m1")), turn(*steps))
    await session.prompt("One.")
    events, result = await streamed(session)
    assert await anext(e.text async for e in session.events() if e.kind == "text") == " Late."
    *pieces, notice = events
    assert result.text == result.answer == "".join(piece.text for piece in pieces) == "Second."
    assert result.notices == (notice,) and "earlier turn" in notice.text


async def test_a_late_chunk_is_not_the_answer_of_a_turn_that_only_calls_a_tool(session, fake):
    fake.script(turn(said("First.", "m1")), turn(said(" Late.", "m1"), {"tool": "Look"}))
    await session.prompt("One.")
    assert (await session.prompt("Two.")).text == ""


async def test_an_agent_that_reuses_its_message_id_still_answers(session, fake):
    fake.script(
        turn(said("First.", "m")), turn(said("Wait.", "m"), {"tool": "Look"}, said("Done.", "m"))
    )
    await session.prompt("One.")
    events, result = await streamed(session)
    assert (result.text, result.answer) == ("Wait.\n\nDone.", "Done.")
    assert [event.text for event in events if event.kind == "text"] == [result.text]
    assert "message id of an earlier turn" in result.notices[0].text

    fake.script(turn(said("It ", "m"), said("streams.", "m")))
    events, result = await streamed(session)
    assert [event.text for event in events if event.kind == "text"] == ["It ", "streams."]
    assert not result.notices


def raw_event(kind, agent=None, **data):
    params = {"type": kind, "agentId": agent, "data": data}
    return {"raw": line(method="github.com/copilot/sessionEvent", params=params)}


@pytest.mark.parametrize("is_omitted", [False, True])
async def test_copilots_agents_are_told_apart_when_they_write_at_once(playing, fake, is_omitted):
    steps = [
        raw_event("subagent.started", "helper", toolCallId="task"),
        *(raw_event("assistant.message_start"), said("Ho")),
        *(raw_event("assistant.message_start", "helper"), said("Sh"), said("ld"), said("ip")),
        *(raw_event("assistant.message", "helper", content="Ship"), said(".")),
        raw_event("assistant.message", content=None if is_omitted else "Hold."),
    ]
    fake.script(turn(*steps))
    events, result = await streamed(await playing("copilot"))
    assert [e.text for e in events if e.kind == "text" and e.parent_id == "task"] == ["Ship"]
    if is_omitted:
        assert "may be mixed" in result.notices[0].text
    else:
        assert (result.text, result.notices) == ("Hold.", ())


async def test_opencodes_summary_is_one_notice_in_its_place(playing, fake, tmp_path):
    (tmp_path / "opencode").mkdir()
    with closing(sqlite3.connect(tmp_path / "opencode/opencode.db")) as database:
        database.execute("CREATE TABLE message (id, data)")
        database.execute("INSERT INTO message VALUES ('m2', ?)", [json.dumps({"summary": True})])
        database.commit()
    steps = [said("Wait.", "m1"), said("So ", "m2"), said("far.", "m2"), said("Done.", "m3")]
    fake.script(turn(*steps))
    events, result = await streamed(await playing("opencode", env={"XDG_DATA_HOME": str(tmp_path)}))
    assert [event.text for event in events] == ["Wait.", "So far.", "\n\n", "Done."]
    assert (result.text, len(result.notices)) == ("Wait.\n\nDone.", 1)


@pytest.mark.parametrize("ending", ["completed", "cancel", "crash", "silence"])
async def test_kimis_compact_lasts_until_its_work_in_the_background_ends(playing, fake, ending):
    completed = "Compaction completed.\n- Messages compacted: 3"
    last = {"completed": [said(completed)], "crash": [{"crash": 1}]}.get(ending, [])
    fake.script({"steps": [said("Context compaction started"), ENDED, {"think": "Hm."}, *last]})
    timeouts = {"silence": 0.3} if ending == "silence" else {}
    session = await playing("kimi", traits=Traits(commands={"compact": "turn"}), timeouts=timeouts)
    if ending in ("crash", "silence"):
        with raises("provider_crashed" if ending == "crash" else "timeout"):
            await session.prompt("/compact")
        return
    async with session.stream("/compact") as running:
        async for event in running:
            if event.kind == "thought" and ending == "cancel":
                await session.cancel()
    result = running.result
    if ending == "cancel":
        assert (result.stop_reason, session.has_live_session) == ("cancelled", False)
    else:
        assert (result.text, [notice.text for notice in result.notices]) == ("", [completed])
