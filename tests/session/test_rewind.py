"""`rewind` and `fork(at=)`: what the agent knows afterwards, and that a refusal changes nothing."""

import io
import json
import sys
import zipfile

import anyio
import pytest

from acp_bridge import Bridge
from acp_bridge._store.sql import SqlStore
from acp_bridge.events import HistoryHandedOver
from fake_providers import Fake
from tests.asgi.support import served
from tests.session.test_moves import hosts  # noqa: F401
from tests.support import provider_for, raises, until, until_kind

pytestmark = pytest.mark.anyio


async def say(session, *prompts):
    return [(await session.prompt(prompt)).turn_id for prompt in prompts]


async def is_handed_over(session, prompt):
    async with session.stream(prompt) as turn:
        return any([isinstance(event, HistoryHandedOver) async for event in turn])


def prompts_known(fake):
    """Those in the agent's own conversation at its last turn."""
    return fake.turns[-1].history[::2]


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("profile", ["fake-claude", "fake-codex", "fake-gemini"])
async def test_the_agent_goes_on_from_its_own_conversation_as_it_was(bridge, fake, cwd, profile):
    session = await bridge.create_session(profile, cwd=cwd, name="s")
    one, two, three = await say(session, "one", "two", "three")
    before, usage = session.snapshot(), session.usage
    logs = {log: log.read_bytes() for log in fake.home.glob("conversations/*")}
    rewound = await session.rewind(two)
    assert (rewound.turn_id, rewound.undone, session.has_live_session) == (two, (three,), False)
    assert (session.id, session.name, session.usage) == (before.id, "s", usage)
    assert not await is_handed_over(session, "four")
    assert prompts_known(fake) == ["one", "two"]
    await session.rewind(one)
    assert not await is_handed_over(session, "five")
    assert prompts_known(fake) == ["one"]
    assert [message.text for message in await session.transcript()][::2] == ["one", "five"]
    assert all(log.read_bytes() == data for log, data in logs.items())


async def test_an_agent_whose_files_are_unknown_is_given_the_transcript(session, fake):
    one, _ = await say(session, "walrus", "badger")
    await session.set_model("fake-large")
    await session.rewind(one)
    assert await is_handed_over(session, "next")
    turn = fake.turns[-1]
    assert (turn.history, turn.model) == ([], "fake-large")
    assert "walrus" in str(turn.prompt) and "badger" not in str(turn.prompt)


@pytest.mark.parametrize("profile", ["fake", "fake-claude"])
async def test_none_goes_back_to_the_start_and_the_last_turn_changes_nothing(
    bridge, fake, cwd, profile
):
    session = await bridge.create_session(profile, cwd=cwd)
    assert (await session.rewind(None)).undone == ()
    one, two = await say(session, "one", "two")
    assert (await session.rewind(two)).undone == () and session.has_live_session
    assert (await session.rewind(None)).undone == (one, two)
    assert not await is_handed_over(session, "three")
    assert prompts_known(fake) == [] and len(await session.history()) == 1


async def test_the_start_of_an_adopted_conversation_is_where_it_was_adopted(bridge, fake, cwd):
    first = await bridge.create_session("fake-claude", cwd=cwd)
    await say(first, "earlier")
    await first.close()
    adopt = first.snapshot().provider_session_id
    session = await bridge.create_session("fake-claude", cwd=cwd, adopt=adopt)
    await say(session, "ours")
    await session.rewind(None)
    await say(session, "again")
    assert prompts_known(fake) == ["earlier"]


async def test_it_goes_back_past_a_clear_and_by_transcript_past_a_switch(bridge, fake, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd)
    one, two, *_ = await say(session, "walrus", "badger", "/clear", "heron")
    await session.rewind(two)
    assert not await is_handed_over(session, "next")
    assert prompts_known(fake) == ["walrus", "badger"]
    await session.switch_provider("fake-codex")
    await session.rewind(one)
    assert await is_handed_over(session, "last") and session.provider == "fake-codex"
    assert "walrus" in str(fake.turns[-1].prompt) and "badger" not in str(fake.turns[-1].prompt)


async def test_without_a_transcript_it_is_native_or_refused(bridge, fake, cwd):
    native = await bridge.create_session("fake-claude", cwd=cwd, keep_transcript=False)
    await native.rewind((await say(native, "one", "two"))[0])
    await say(native, "three")
    assert prompts_known(fake) == ["one"]
    session = await bridge.create_session("fake", cwd=cwd, keep_transcript=False)
    one, _ = await say(session, "one", "two")
    for call in (lambda: session.rewind(one), lambda: session.fork(at=one)):
        with raises("unsupported", "no transcript"):
            await call()
    assert session.has_live_session and len(await session.history()) == 2


@pytest.mark.parametrize("profile", ["fake", "fake-claude"])
async def test_a_fork_at_a_turn_has_no_later_one_and_leaves_its_source(bridge, fake, cwd, profile):
    session = await bridge.create_session(profile, cwd=cwd)
    one, two = await say(session, "walrus", "badger")
    fork = await session.fork(at=one)
    assert [turn.id for turn in await fork.history()] == [one]
    assert await is_handed_over(fork, "heron") == (profile == "fake")
    assert "walrus" in str(fake.turns[-1].history + fake.turns[-1].prompt)
    assert "badger" not in str(fake.turns[-1].history + fake.turns[-1].prompt)
    await say(session, "next")
    assert prompts_known(fake) == ["walrus", "badger"]
    with raises("invalid_argument", "no turn"):
        await fork.fork(at=two)


async def test_a_fork_that_waits_for_its_copy_gets_no_turn_that_its_source_undid(bridge, fake, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd)
    [one] = await say(session, "walrus")
    fork = await bridge.restore_session(session.snapshot(), fork=True)
    await say(session, "badger")
    await session.rewind(one)
    await say(fork, "heron")
    known = str(fake.turns[-1].history + fake.turns[-1].prompt)
    assert "walrus" in known and "badger" not in known


async def test_it_keeps_its_place_among_turns_and_is_in_the_log(session, fake):
    [one] = await say(session, "one")
    fake.script({"match": "two", "steps": [{"wait": "go"}]})
    two = await session.submit("two")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.rewind, one)
        await anyio.wait_all_tasks_blocked()
        three = await session.submit("three")
        fake.release("go")
    await session.result(three)
    assert [turn.id for turn in await session.history()] == [one, three]
    entries = await until_kind(session.follow(), "rewound")
    assert (entries[-1].event.undone, entries[-2].event.kind) == ((two,), "turn_ended")


@pytest.mark.parametrize("failing", ["on_change", "store", "argument"])
async def test_one_that_fails_changes_nothing(bridge, fake, cwd, monkeypatch, failing):
    def on_change(snapshot):
        if snapshot.cut and failing == "on_change":
            raise OSError("No room.")
        told.append(snapshot)

    async def save(*arguments):
        raise OSError("No room.")

    told = []
    session = await bridge.create_session("fake-claude", cwd=cwd, on_change=on_change)
    one, _ = await say(session, "one", "two")
    with monkeypatch.context() as patch, pytest.raises(Exception, match=r"No room|no turn"):
        if failing == "store":
            patch.setattr(SqlStore, "save", save)
        await session.rewind("nobody" if failing == "argument" else one)
    await say(session, "three")
    assert prompts_known(fake) == ["one", "two"] and len(await session.history()) == 3
    assert told[-1] == session.snapshot()


async def test_the_host_that_has_the_session_carries_it_out(bridge, fake, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd, name="s")
    one, two = await say(session, "one", "two")
    async with Bridge() as other:
        there = await other.open_session("s")
        assert (await there.rewind(one)).undone == (two,)
        assert not session.has_live_session
        await say(there, "three")
    assert prompts_known(fake) == ["one"]


@pytest.mark.postgres
async def test_a_host_that_never_had_the_conversation_goes_back_twice(hosts):  # noqa: F811
    a, b = hosts()
    await a.begin("one")
    await a.say("two")
    await a.say("three")
    for host, last in ((b, 1), (a, 0)):
        async with host.bridge() as bridge:
            session = await bridge.open_session("s")
            await session.rewind((await session.history())[last].id)
        assert await b.say("next") == ("", False)
        assert b.prompts == ["one", "two"][: last + 1]


async def test_an_archive_made_after_it_has_no_undone_turn(bridge, cwd, tmp_path):
    session = await bridge.create_session("fake-claude", cwd=cwd)
    one, two, _ = await say(session, "one", "two", "walrus")
    await session.rewind(two)
    elsewhere = Fake(tmp_path / "elsewhere", "fake-claude")
    async with Bridge(persist=False, providers=[provider_for(elsewhere)]) as other:
        imported = await other.import_session(await session.export())
        assert not await is_handed_over(imported, "next")
        assert prompts_known(elsewhere) == ["one", "two"]
        await imported.rewind(one)
        assert not await is_handed_over(imported, "last")
        assert prompts_known(elsewhere) == ["one"]
    assert not any(b"walrus" in log.read_bytes() for log in elsewhere.home.glob("conversations/*"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["prompt", "submit"])
async def test_a_turn_that_its_host_died_in_is_undone_natively(bridge, fake, cwd, method):
    fake.script({"match": "bad", "steps": [{"touch": "reached"}, {"do": "hang"}]})
    session = await bridge.create_session("fake-claude", cwd=cwd, name="s")
    [good] = await say(session, "good")
    await session.suspend()
    code = (
        "import time; from acp_bridge import sync;"
        f"sync.Bridge().open_session('s').{method}('bad'); time.sleep(60)"
    )
    async with await anyio.open_process([sys.executable, "-c", code]) as host:
        await until(lambda: fake.reached("reached"))
        host.kill()
    await session.rewind(good)
    assert not await is_handed_over(session, "next") and prompts_known(fake) == ["good"]


async def test_a_restore_of_a_snapshot_from_before_it_warns(bridge, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd)
    one, _ = await say(session, "one", "two")
    earlier = session.snapshot()
    await session.rewind(one)
    three, _ = await say(session, "three", "four")
    restored = await bridge.restore_session(earlier, replace=True)
    assert "was rewound" in (await anext(restored.events())).text
    await restored.rewind(three)
    assert await is_handed_over(restored, "next")


async def test_an_archives_marks_lead_into_no_other_conversation(bridge, fake, cwd):
    other, session = [await bridge.create_session("fake-claude", cwd=cwd) for _ in range(2)]
    await say(other, "cat", "walrus")
    one, _ = await say(session, "one", "two")
    source, packed = zipfile.ZipFile(io.BytesIO(await session.export())), io.BytesIO()
    contents = json.loads(source.read("contents.json"))
    turn, ids = contents["history"][1], [s.snapshot().provider_session_id for s in (session, other)]
    turn["point"] = turn["point"].replace(*ids)
    with zipfile.ZipFile(packed, "w") as archive:
        for name in source.namelist():
            archive.writestr(
                name, json.dumps(contents) if name == "contents.json" else source.read(name)
            )
    imported = await bridge.import_session(packed.getvalue(), replace=True)
    await imported.rewind(one)
    assert await is_handed_over(imported, "next") and prompts_known(fake) == []


async def test_it_is_refused_if_only_a_purged_conversation_had_the_turn(bridge, fake, cwd):
    source = await bridge.create_session("fake-claude", cwd=cwd, keep_transcript=False)
    one, _ = await say(source, "one", "two")
    fork = await source.fork()
    await say(fork, "three")
    await bridge.delete_session(source.id, purge=True)
    with raises("unsupported"):
        await fork.rewind(one)
    await say(fork, "four")
    assert prompts_known(fake) == ["one", "two", "three"]


async def test_over_http_files_are_changed_only_if_writes_are_allowed(bridge, cwd):
    async with served(bridge, cwd) as client:
        await client.create(checkpoints=True)
        await client.call("prompt", "s", content="one")
        assert await client.kind("rewind", "s", turn_id=None, files=True) == "forbidden"
        assert await client.kind("delete_session", "s", purge=True) == "forbidden"
        assert len((await client.call("rewind", "s", turn_id=None))["undone"]) == 1


def logs_with(fake, text):
    return [log for log in fake.home.glob("conversations/*") if text in log.read_text()]


async def test_a_purge_deletes_each_conversation_that_no_other_session_has(bridge, fake, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd)
    one, _ = await say(session, "shared", "walrus, undone")
    fork = await session.fork(at=one)
    await session.rewind(one)
    await say(session, "walrus, again")
    await session.switch_provider(provider_for(Fake(fake.home, "fake-codex"), name="own"))
    await say(session, "walrus, elsewhere")
    await bridge.delete_session(session.id, purge=True)
    assert not logs_with(fake, "walrus")
    assert not await is_handed_over(fork, "next") and prompts_known(fake) == ["shared"]
    await bridge.delete_session(fork.id)
    assert logs_with(fake, "shared")


async def test_a_purge_keeps_a_conversation_that_a_fork_has_yet_to_copy(bridge, fake, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd)
    await say(session, "shared")
    fork = await bridge.restore_session(session.snapshot(), fork=True)
    await bridge.delete_session(session.id, purge=True)
    assert logs_with(fake, "shared")
    await bridge.delete_session(fork.id, purge=True)
    assert not logs_with(fake, "shared")


async def test_purging_an_import_keeps_the_conversation_that_it_only_borrows(bridge, fake, cwd):
    session = await bridge.create_session("fake-claude", cwd=cwd, keep_transcript=False)
    one, _ = await say(session, "shared", "undone")
    await session.rewind(one)
    async with Bridge(persist=False) as other:
        copy = await other.import_session(await session.export())
        await other.delete_session(copy.id, purge=True)
    await say(session, "next")
    assert prompts_known(fake) == ["shared"]


async def test_a_purge_must_be_asked_for_with_a_boolean(bridge, session):
    with raises("invalid_argument", "True or False"):
        await bridge.delete_session(session.id, purge="no")


async def test_a_purge_that_cannot_find_a_home_deletes_nothing(fake, cwd):
    async with Bridge() as bridge:
        own = provider_for(Fake(fake.home, "fake-claude"), name="own")
        await say(await bridge.create_session(own, cwd=cwd, name="s"), "walrus")
    async with Bridge() as bridge:
        with raises("invalid_argument", "not defined here"):
            await bridge.delete_session("s", purge=True)
        assert len(await bridge.list_sessions()) == 1 and logs_with(fake, "walrus")
