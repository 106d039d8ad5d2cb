"""Turns that belong to the session: submit, result, follow and answer."""

import json
import random
import sqlite3
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator, BaseModel, Field

from acp_bridge import Bridge, Limits, sync
from acp_bridge.entries import Question, TurnEnded
from acp_bridge.events import Text
from tests.support import both_backends, provider_for, raises, until, until_kind

pytestmark = both_backends

WRITE = {"permission": "Write notes", "kind": "edit", "write": "notes.txt", "content": "hi"}
KEY = "sk-test-0123456789abcdefghij"


def stored_bytes(tmp_path):
    with sqlite3.connect(tmp_path / "state" / "sessions.db") as db:
        query = "SELECT data FROM acp_bridge_log UNION ALL SELECT outcome FROM acp_bridge_turns"
        data = b"".join(row[0] or b"" for row in db.execute(query))
    db.close()
    return data


async def test_submit_returns_while_the_turn_runs_and_the_log_has_all_of_it(session, fake):
    fake.script({"steps": [{"say": "Hel"}, {"wait": "go"}, {"say": "lo"}]})
    await session.set_model("fake-large")
    turn_id = await session.submit("hi")
    reader = session.follow()
    seen = await until_kind(reader, "text")
    fake.release("go")
    result = await session.result(turn_id)
    seen += await until_kind(reader, "turn_ended")

    assert (result.text, result.turn_id, fake.turns[0].model) == ("Hello", turn_id, "fake-large")
    assert [entry.seq for entry in seen] == list(range(1, len(seen) + 1))
    assert {entry.turn_id for entry in seen} == {turn_id}
    assert (seen[0].event.kind, seen[0].event.prompt) == ("turn_started", "hi")
    assert [entry.event.text for entry in seen if type(entry.event) is Text] == ["Hel", "lo"]
    assert seen[-1].event == TurnEnded(result=result)


async def test_the_same_key_gives_the_same_turn_in_a_later_host_too(fake, cwd):
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, name="s")
        turn_id = await session.submit("hi", key="k")
        assert await session.submit("hi", key="k") == turn_id
        result = await session.result(turn_id)
        entries = await until_kind(session.follow(), "turn_ended")
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.open_session("s")
        assert await session.submit("hi", key="k") == turn_id
        assert await session.result(turn_id) == result
        assert await until_kind(session.follow(), "turn_ended") == entries
        assert (len(fake.turns), len(fake.starts)) == (1, 1)
        assert await session.submit("hi", key="other") != turn_id


async def test_a_key_that_was_used_for_other_content_is_refused(session, fake):
    fake.script({"steps": [{"wait": "go"}]})
    turn_id = await session.submit("one", key="k")
    with raises("invalid_argument", "other content"):
        await session.submit("two", key="k")
    fake.release("go")
    assert "heard: one" in (await session.result(turn_id)).text
    with raises("invalid_argument", "other content"):
        await session.submit("two", key="k")
    await session.suspend()
    assert [turn.text for turn in fake.turns] == ["one"]


async def test_the_waiting_prompts_of_all_sessions_have_one_limit_in_bytes(
    bridge, session, fake, cwd, monkeypatch
):
    monkeypatch.setattr("acp_bridge._session.log.submitted._WAITING_BYTES", 2500)
    fake.script({"steps": [{"wait": "go"}]})
    other = await bridge.create_session("fake", cwd=cwd)
    turn_ids = [await session.submit(letter * 1000) for letter in "ab"]
    for each in (session, other):
        with raises("limit_exceeded", "2,500 bytes") as refusal:
            await each.submit("c" * 1000, key="k")
        assert refusal.value.retryable
    fake.release("go")
    await session.result(turn_ids[-1])
    await session.result(await session.submit("d" * 2000, key="k"))
    assert [turn.text[0] for turn in fake.turns] == ["a", "b", "d"]


async def test_submit_and_cancel_answer_while_offered_waits_for_a_first_start(session, fake):
    fake.script({"on": "session/new", "steps": [{"touch": "starting"}, {"wait": "go"}]})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.offered)
        await until(lambda: fake.reached("starting"))
        with anyio.fail_after(20):
            await session.cancel()
            turn_id = await session.submit("hi")
        assert not fake.turns
        fake.release("go")
    assert "heard: hi" in (await session.result(turn_id)).text
    assert len(fake.starts) == 1


async def test_submitted_turns_keep_their_place_among_other_calls(session, fake):
    fake.script({"match": "one", "steps": [{"touch": "began"}, {"wait": "go"}]})
    first = await session.submit("one")
    await until(lambda: fake.reached("began"))
    second = await session.submit("two")
    assert (await session.set_model("fake-large")).status == "deferred"
    fake.release("go")
    await session.prompt("three")
    assert [(turn.text, turn.model) for turn in fake.turns] == [
        ("one", "fake-small"),
        ("two", "fake-large"),
        ("three", "fake-large"),
    ]
    reader = session.follow()
    for turn_id in (first, second):
        assert {entry.turn_id for entry in await until_kind(reader, "turn_ended")} == {turn_id}


@pytest.mark.slow
async def test_readers_that_stop_anywhere_or_never_read_change_nothing(session, fake):
    fake.script({"steps": [{"say": "${n} " + "x" * 200, "count": 8000}]})
    idle, rng = session.follow(), random.Random(1)
    turn_id = await session.submit("hi")
    await anext(idle)
    seen = []
    while not seen or seen[-1].event.kind != "turn_ended":
        reader = session.follow(after=len(seen))
        for _ in range(rng.randint(1, 1500)):
            seen.append(await anext(reader))
            if seen[-1].event.kind == "turn_ended":
                break
    assert seen == await until_kind(session.follow(), "turn_ended")
    texts = [entry.event.text for entry in seen if entry.event.kind == "text"]
    assert (len(texts), "".join(texts)) == (8000, (await session.result(turn_id)).text)


@pytest.mark.parametrize("keep_transcript", [True, False])
async def test_a_reader_behind_the_log_is_told_where_to_go_on(fake, cwd, keep_transcript):
    async with Bridge(providers=[provider_for(fake)], limits=Limits(log_bytes=2000)) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, keep_transcript=keep_transcript)
        for _ in range(3):
            await session.result(last := await session.submit("x" * 20_000))
        with raises("limit_exceeded", "log_bytes") as caught:
            await anext(session.follow())
        rest = await until_kind(session.follow(caught.value.data["after"]), "turn_ended")
        assert rest[-1].turn_id == last


async def test_a_failed_or_cancelled_turn_has_that_outcome(session, fake):
    fake.script(
        {"match": "crash", "steps": [{"say": "half"}, {"crash": 3}]},
        {"match": "stall", "steps": [{"touch": "began"}, {"do": "stall"}]},
    )
    crashed, stalled = await session.submit("crash"), await session.submit("stall")
    await until(lambda: fake.reached("began"))
    with anyio.move_on_after(0.01):
        await session.result(stalled)  # giving up cancels nothing
    assert not fake.requests("session/cancel")
    await session.cancel()
    assert (await session.result(stalled)).stop_reason == "cancelled"
    with raises("provider_crashed") as caught:
        await session.result(crashed)
    assert (caught.value.prompt_sent, caught.value.partial.text) == (True, "half")


async def test_an_output_is_checked_by_its_type_and_kept_as_the_model_wrote_it(session, fake):
    class Pattern(BaseModel):
        in_file: Annotated[str, AfterValidator(lambda name: object())] = Field(alias="inFile")

    fake.script({"times": 1, "steps": [{"say": "{}"}]}, {"steps": [{"say": '{"inFile": "a"}'}]})
    result = await session.result(await session.submit("go", output=Pattern))
    assert result.output == {"inFile": "a"}


async def test_an_outcome_is_read_back_whatever_the_agent_put_in_it(session, fake):
    odd = {"deep": json.loads("[" * 300 + "]" * 300)}
    fake.script({"steps": [{"tool": "Look", "input": odd}]})
    turn_id = await session.submit("go", key="k")
    results = [await session.result(turn_id), await session.result(turn_id)]
    assert [result.tool_calls[0].raw_input for result in results] == [odd, odd]
    assert await session.submit("go", key="k") == turn_id


async def test_closing_ends_the_turns_and_an_unsent_one_can_be_submitted_again(bridge, fake, cwd):
    fake.script({"match": "one", "steps": [{"touch": "began"}, {"do": "stall"}]})
    session = await bridge.create_session("fake", cwd=cwd, name="s")
    first, second = await session.submit("one", key="1"), await session.submit("two", key="2")
    reader = session.follow()
    await until_kind(reader, "turn_started")
    await until(lambda: fake.reached("began"))
    await session.close()
    assert [e.turn_id async for e in reader if e.event.kind == "turn_ended"] == [first, second]

    session = await bridge.open_session("s")
    assert [await session.submit("one", key="1"), await session.submit("two", key="2")] == [
        first,
        second,
    ]
    assert "two" in (await session.result(second)).text
    with raises("session_closed"):
        await session.result(first)
    assert [turn.text for turn in fake.turns] == ["one", "two"]


async def test_a_callback_may_submit_a_turn_but_not_wait_for_it(bridge, fake, cwd):
    fake.script({"match": "write", "steps": [WRITE]})
    submitted = []

    async def permissions(request):
        submitted.append(await session.submit("next"))
        with raises("session_busy", "wait for itself"):
            await session.result(submitted[0])
        return True

    session = await bridge.create_session("fake", cwd=cwd, permissions=permissions)
    await session.prompt("write")
    assert "next" in (await session.result(submitted[0])).text


@pytest.mark.parametrize("value", [True, False])
async def test_a_question_waits_in_the_log_for_its_answer(bridge, fake, cwd, value):
    fake.script({"steps": [WRITE]})
    session = await bridge.create_session("fake", cwd=cwd, permissions="ask")
    turn_id, reader = await session.submit("write"), session.follow()
    question = (await until_kind(reader, "question"))[-1].event
    assert isinstance(question, Question)
    assert question.tool_call.title == "Write notes"
    with raises("invalid_argument", "one of"):
        await session.answer(question.question_id, "perhaps")
    await session.answer(question.question_id, value)
    with raises("invalid_argument", "not open"):
        await session.answer(question.question_id, not value)
    result = await session.result(turn_id)
    assert ((cwd / "notes.txt").exists(), bool(result.denied)) == (value, not value)
    assert (await until_kind(reader, "question_ended"))[-1].event.reason == "answered"


@pytest.mark.parametrize("submitted", [True, False])
async def test_a_question_that_nobody_answers_is_refused(fake, cwd, submitted):
    fake.script({"steps": [WRITE]})
    async with Bridge(providers=[provider_for(fake, timeouts={"question": 0.05})]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, permissions="ask")
        turn = session.result(await session.submit("go")) if submitted else session.prompt("go")
        assert (await turn).denied
        assert (await until_kind(session.follow(), "question_ended"))[-1].event.reason == "timeout"
    assert not (cwd / "notes.txt").exists()


@pytest.mark.parametrize("size", [1, 3, 5, 100])
async def test_a_key_is_masked_however_it_is_cut_into_chunks(fake, cwd, tmp_path, size):
    text = f"is sk-test-0 or {KEY}, yes"
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    fake.script({"steps": [{"say": chunks}, {"tool": "env", "output": KEY}]})
    async with Bridge(providers=[provider_for(fake, env={"API_KEY": KEY})]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        result = await session.result(await session.submit(f"use {KEY}"))
        entries = await until_kind(session.follow(), "turn_ended")
    logged = "".join(entry.event.text for entry in entries if entry.event.kind == "text")
    assert result.text == "is sk-test-0 or [masked], yes"
    assert logged in {f"is sk-test-0 or {KEY[:n]}[masked], yes" for n in range(4)}
    assert b"[masked]" in (stored := stored_bytes(tmp_path))
    assert KEY[8:].encode() not in stored


async def test_without_a_transcript_the_log_stays_in_memory(fake, cwd, tmp_path):
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, name="s", keep_transcript=False)
        turn_id = await session.submit("private", key="k")
        entries = await until_kind(session.follow(), "turn_ended")
        await session.suspend()
        assert "private" in (await session.result(turn_id)).text
    assert b"private" not in stored_bytes(tmp_path)
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.open_session("s")
        assert await session.submit("private", key="k") == turn_id
        with raises("turn_lost", "keep_transcript"):
            await session.result(turn_id)
        await session.submit("again")
        assert (await anext(session.follow(len(entries)))).event.prompt == "again"


async def test_bad_arguments_are_refused(session):
    with raises("invalid_argument", "no turn"):
        await session.result("nothing")
    with raises("invalid_argument", "key"):
        await session.submit("hi", key="")
    with raises("invalid_argument", "after"):
        session.follow(-1)
    with raises("invalid_argument", "0 entries"):
        await anext(session.follow(5))


async def test_the_blocking_api_has_the_same(fake, cwd):
    def run():
        with sync.Bridge(providers=[provider_for(fake)]) as bridge:
            session = bridge.create_session("fake", cwd=cwd, permissions="ask")
            turn_id = session.submit("write", output={"type": "integer"})
            question = next(e.event for e in session.follow() if e.event.kind == "question")
            session.answer(question.question_id, True)
            return session.result(turn_id).output

    fake.script({"steps": [WRITE, {"say": "7"}]})
    assert await anyio.to_thread.run_sync(run) == 7
    assert (cwd / "notes.txt").exists()
