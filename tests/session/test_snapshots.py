"""Keeping sessions in a runtime's own database."""

import copy
import pickle

import anyio
import pytest

from acp_bridge import Bridge, Provider, Snapshot, events
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio


async def test_on_change_and_restore_are_enough_and_touch_no_disk(fake, cwd, tmp_path):
    rows = []

    async def save(snapshot):
        rows.append((snapshot.model_dump_json(), len(fake.turns)))

    async with Bridge(persist=False) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, on_change=save)
        await session.set_model("fake-large")
        await session.prompt("one")
    before_the_prompt = Snapshot.model_validate_json([r for r, turns in rows if not turns][-1])
    assert before_the_prompt.provider_session_id == fake.turns[0].session_id

    async with Bridge(persist=False) as bridge:
        restored = await bridge.restore_session(rows[-1][0], on_change=save)
        assert (restored.snapshot(), len(fake.starts)) == (session.snapshot(), 1)
        await restored.prompt("two")
    assert (fake.turns[1].model, fake.turns[1].history[0]) == ("fake-large", "one")
    assert not (tmp_path / "state").exists()


async def test_a_snapshot_round_trips(session):
    await session.configure(model="模型", config_options={"verbose": True, "effort": "true"})
    snapshot = session.snapshot()
    assert Snapshot.model_validate_json(snapshot.model_dump_json()) == snapshot
    assert pickle.loads(pickle.dumps(snapshot)) == copy.deepcopy(snapshot) == snapshot


async def test_restoring_over_an_existing_id_must_be_asked_for(bridge, session):
    earlier = session.snapshot()
    await session.set_model("fake-large")
    with raises("session_exists", "replace=True"):
        await bridge.restore_session(earlier)
    assert session.model == "fake-large"

    restored = await bridge.restore_session(earlier, replace=True)
    assert (restored.model, await bridge.list_sessions()) == (None, [earlier])
    with raises("session_closed"):
        await session.prompt("hi")


@pytest.mark.parametrize("source_moves_on", [False, True])
async def test_a_snapshot_restored_as_a_fork_starts_nothing_and_goes_its_own_way(
    bridge, session, fake, source_moves_on
):
    await session.prompt("shared")
    fork = await bridge.restore_session(session.snapshot(), fork=True, name="copy")
    assert (fork.id != session.id, len(fake.starts)) == (True, 1)
    if source_moves_on:
        await session.prompt("later")
    await fork.prompt("mine")
    seen = str([fake.turns[-1].history, fake.turns[-1].prompt])
    assert "shared" in seen and "later" not in seen
    assert fake.turns[-1].session_id != fake.turns[0].session_id


async def test_a_runtimes_own_transcript_can_be_handed_back(session, fake):
    await session.prompt("one")
    async with Bridge(persist=False) as elsewhere:
        messages = await session.transcript()
        restored = await elsewhere.restore_session(session.snapshot(), transcript=messages)
        await restored.switch_provider("fake")
        await restored.prompt("two")
    assert "<user>one</user>" in fake.turns[1].prompt[0]["text"]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"format_version": 4, "new_field": 1}, "unsupported"),
        ({"format_version": None}, "record_damaged"),
        ({"id": "../../etc/passwd"}, "record_damaged"),
        ({"model": " "}, "record_damaged"),
        ({"modle": "x"}, "record_damaged"),
        ({"config_options": {"effort": 1}}, "record_damaged"),
        ({"conversation": "established"}, "record_damaged"),
    ],
)
async def test_a_damaged_or_newer_snapshot_is_refused(bridge, session, change, kind):
    with raises(kind):
        await bridge.restore_session(session.snapshot().model_dump() | change, fork=True)
    assert len(await bridge.list_sessions()) == 1


async def test_a_session_whose_first_snapshot_cannot_be_saved_is_not_made(bridge, cwd):
    with pytest.raises(ZeroDivisionError):
        await bridge.create_session("fake", cwd=cwd, on_change=lambda snapshot: 1 / 0)
    assert await bridge.list_sessions() == []


async def test_on_change_can_neither_hang_nor_wait_for_its_own_session(bridge, session):
    await bridge.open_session(session.id, on_change=lambda snapshot: session.set_model(None))
    with raises("session_busy"):
        await session.set_model("fake-large")

    hasty = Provider(name="fake", timeouts={"call": 0.05})
    await bridge.open_session(session.id, provider=hasty, on_change=lambda _: anyio.sleep_forever())
    with raises("timeout", "on_change"):
        await session.set_model("fake-large")
    assert session.model is None


@pytest.mark.parametrize("then", ["fork it", "delete the source"])
async def test_a_restored_fork_never_gains_its_sources_later_turns(bridge, session, fake, then):
    await session.prompt("shared")
    fork = await bridge.restore_session(session.snapshot(), fork=True)
    await session.prompt("later")
    if then == "fork it":
        fork = await fork.fork()
    else:
        await bridge.delete_session(session.id)
    await fork.prompt("mine")
    seen = str([fake.turns[-1].history, fake.turns[-1].prompt])
    assert "shared" in seen and "later" not in seen


async def test_a_transcript_that_began_late_is_handed_over_as_truncated(session):
    await session.prompt("one")
    async with Bridge(persist=False) as elsewhere:
        await session.close()
        restored = await elsewhere.restore_session(session.snapshot())
        await restored.prompt("two")
        await restored.switch_provider("fake")
        async with restored.stream("three") as turn:
            assert await anext(turn) == events.HistoryHandedOver(messages=2, truncated=True)


async def test_a_replacement_that_on_change_refuses_overwrites_nothing(bridge, session):
    earlier = session.snapshot()
    await session.prompt("one")
    with pytest.raises(ZeroDivisionError):
        await bridge.restore_session(
            earlier, replace=True, name="new", transcript=[], on_change=lambda snapshot: 1 / 0
        )
    assert (await bridge.list_sessions(), len(await session.transcript())) == (
        [session.snapshot()],
        2,
    )


async def test_a_restore_without_the_transcript_that_a_switch_owes_is_not_silent(session, fake):
    await session.prompt("one")
    await session.switch_provider("fake")
    async with Bridge(persist=False) as elsewhere:
        restored = await elsewhere.restore_session(session.snapshot())
        with raises("conversation_lost", "no transcript"):
            await restored.prompt("two")
        await restored.switch_provider("fake", history=False)
        await restored.prompt("afresh")
    assert [turn.text for turn in fake.turns] == ["one", "afresh"]


async def test_the_title_is_the_first_prompts_beginning_and_goes_with_it(bridge, fake, cwd):
    key = "sk-dummy-0123456789abcdef"
    session = await bridge.create_session(provider_for(fake, env={"MY_API_KEY": key}), cwd=cwd)
    assert session.snapshot().title is None
    first = await session.prompt(f"\n Fix\tthe \x1b[2J{'x' * 55} {key} and more")
    second = await session.prompt("second")
    title = session.snapshot().title
    assert title.startswith("Fix the \ufffd[2Jxxx") and len(title) <= 80 and "sk-" not in title
    assert (await session.fork(at=second.turn_id)).snapshot().title == title
    await session.rewind(first.turn_id)
    assert session.snapshot().title == title
    await session.rewind(None)
    assert session.snapshot().title is None
    await session.prompt("anew " + "y" * 200)
    assert session.snapshot().title == "anew " + "y" * 74 + "…"


async def test_a_session_without_a_transcript_has_no_title(bridge, cwd):
    session = await bridge.create_session("fake", cwd=cwd, keep_transcript=False)
    await session.prompt("private")
    assert "private" not in session.snapshot().model_dump_json()


async def test_updated_at_is_the_last_use(bridge, session):
    made = session.snapshot()
    assert made.updated_at == made.created_at
    await session.prompt("one")
    after_turn = session.snapshot().updated_at
    await session.set_model("fake-large")
    assert made.updated_at < after_turn == (await bridge.list_sessions())[0].updated_at
    await session.rewind(None)
    assert session.snapshot().updated_at > after_turn
