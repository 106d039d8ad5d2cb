"""What formats 2 and 3 put on users' disks. `tests/formats/make.py` tells each session's story.

Add a folder for a new format, and never edit one.
"""

import anyio
import pytest

from acp_bridge import Bridge, Message
from acp_bridge.entries import TurnEnded
from tests.asgi.support import served
from tests.formats.make import CUSTOM
from tests.store.support import FORMATS, KINDS, both_databases, execute, load
from tests.support import raises, until_kind

pytestmark = pytest.mark.anyio
FULL = ["2/full", "3"]
full = pytest.mark.parametrize("folder", FULL)
"""For the sessions that the first fixtures of format 2 lack."""
WRITE = {"steps": [{"permission": "Write", "kind": "edit"}]}


@pytest.fixture(params=["2", *FULL])
def folder(request):
    return request.param


@pytest.fixture
async def bridge(folder, url, db_path):
    load(folder, url, db_path)
    async with Bridge(store=url, providers=[CUSTOM]) as bridge:
        yield bridge


async def log_of(session, turns):
    entries = []
    async for entry in session.follow():
        entries.append(entry)
        if sum(isinstance(each.event, TurnEnded) for each in entries) == turns:
            break
    assert [entry.seq for entry in entries] == list(range(1, len(entries) + 1))
    return [entry.event.kind for entry in entries]


@both_databases
async def test_records_transcripts_and_totals_open_whole(folder, bridge, fake):
    names = [each.name for each in await bridge.list_sessions()]
    assert names[:6] == ["custom", "review", "fork", "files", "served", "lost"]
    more = ["imported", "denied", "asking", "closed", "private", "trimmed"]
    assert names[6:] == (more if folder in FULL else [])
    custom, review, fork = [await bridge.open_session(name) for name in names[:3]]
    assert (custom.provider, custom.snapshot().keep_transcript) == ("custom", False)
    assert (review.model, review.snapshot().on_lost) == ("fake-large", "transcript")
    assert review.config_options == {"effort": "high", "verbose": True}
    assert (await review.transcript())[:2] == [
        Message(role="user", text="héllo\0"),
        Message(role="assistant", text="fake-large heard: héllo\0", model="fake-large"),
    ]
    assert fork.snapshot().forked_from == review.id
    assert await fork.transcript() == await review.transcript()
    assert (await review.offered()).models == ["fake-small", "fake-large"]
    assert (review.usage.cost, review.agent.version, fake.starts) == (0.5, "1.0.0", [])
    assert (await review.prompt("again")).model == "fake-large"


@both_databases
async def test_the_history_has_the_text_of_each_turn_and_can_be_rewound(bridge, fake):
    review = await bridge.open_session("review")
    first, second = await review.history()
    assert (first.prompt, first.result.text) == ("héllo\0", "fake-large heard: héllo\0")
    assert (second.prompt, second.result.model) == ("write", "fake-large")
    await review.rewind(first.id)
    await review.prompt("again")
    assert "héllo" in str(fake.turns[-1].prompt) and "heard: write" not in str(
        fake.turns[-1].prompt
    )
    lost = (await (await bridge.open_session("lost")).history())[-1]
    assert (lost.prompt, lost.error.kind, lost.error.partial.text) == ("hang", "turn_lost", "half")


@both_databases
async def test_logs_and_submitted_turns_open_whole(bridge, fake):
    review, lost = await bridge.open_session("review"), await bridge.open_session("lost")
    result = await review.result(await review.submit("write", key="asked"))
    assert (result.text, result.tool_calls[0].title) == ("fake-large heard: write", "Write notes")
    kinds = await log_of(review, 1)
    assert kinds[0] == "turn_started" and {"question", "question_ended", "text"} < set(kinds)
    with raises("rate_limited"):
        await lost.result(await lost.submit("fail", key="failed"))
    with raises("turn_lost") as caught:
        await lost.result(await lost.submit("hang", key="unfinished"))
    assert (caught.value.partial.text, fake.starts) == ("half", [])
    assert (await log_of(lost, 2)).count("turn_started") == 2


@both_databases
async def test_a_served_session_keeps_its_policy(bridge, fake):
    fake.script(WRITE)
    async with served(bridge, "/", allow_writes=True) as client:
        await client.call("prompt", "served", content="write")
    assert [entry["granted"] for entry in fake.entries("permission")] == [True]


@pytest.mark.parametrize("kind", KINDS[2:3])
async def test_a_stored_conversation_is_laid_into_an_empty_home(bridge, fake, cwd):
    await (await bridge.open_session("files", cwd=cwd)).prompt("again")
    assert fake.turns[0].history[0] == "remember"


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_the_snapshot_and_the_archive_open_whole(folder, bridge, fake, cwd):
    async with Bridge(persist=False) as other:
        restored = await other.restore_session((FORMATS / folder / "snapshot.json").read_text())
        assert restored.snapshot() == (await bridge.open_session("review")).snapshot()
        imported = await other.import_session(
            (FORMATS / folder / "session.zip").read_bytes(), cwd=cwd
        )
        assert (
            await imported.transcript() == await (await bridge.open_session("files")).transcript()
        )
        assert "opus" in (await imported.prompt("again")).model
    assert fake.turns[0].history[0] == "remember"


@full
@both_databases
async def test_a_turn_that_was_never_sent_is_lost_and_its_key_runs_it(bridge, fake):
    lost = await bridge.open_session("lost")
    reader = lost.follow()
    ends = [(await until_kind(reader, "turn_ended"))[-1] for _ in range(3)]
    errors = [(end.event.error.kind, end.event.error.prompt_sent) for end in ends[1:]]
    assert (errors, fake.starts) == ([("turn_lost", True), ("turn_lost", False)], [])
    await lost.switch_provider(
        "fake-codex", history=False
    )  # Its old conversation is in no fixture.
    assert await lost.submit("waiting", key="accepted") == ends[2].turn_id
    await lost.result(ends[2].turn_id)
    assert [turn.text for turn in fake.turns] == ["waiting"]


@full
@both_databases
async def test_trimmed_and_private_logs_go_on_from_their_numbers(bridge, fake):
    private, trimmed = await bridge.open_session("private"), await bridge.open_session("trimmed")
    with raises("turn_lost", "keep_transcript=False"):
        await private.result(await private.submit("a secret", key="private"))
    assert fake.starts == []
    for session, has_entries in [(private, False), (trimmed, True)]:
        with raises("limit_exceeded", "Entries 1 to") as caught:
            await anext(session.follow())
        gone, entries = caught.value.data["after"], []
        await session.switch_provider("fake-codex", history=False)
        turn_id = await session.submit("new")
        reader = session.follow(after=gone)
        while not entries or entries[-1].turn_id != turn_id:
            entries += await until_kind(reader, "turn_ended")
        assert [entry.seq - gone for entry in entries] == list(range(1, len(entries) + 1))
        assert (entries[0].turn_id != turn_id) == has_entries


@full
@both_databases
async def test_a_denial_a_close_and_the_asking_of_forms_hold(bridge, fake):
    read = {"permission": "Read", "kind": "read"}
    form = {"match": "form", "steps": [{"elicit": "Who?"}]}
    fake.script(form, {"steps": [read, *WRITE["steps"]]})
    async with served(bridge, "/", allow_writes=True) as client:
        await client.call("prompt", "denied", content="write")
        assert [entry["granted"] for entry in fake.entries("permission")] == [False, False]
        assert await client.kind("prompt", "closed", content="write") == "session_closed"
        await client.submit("form", "asking")
        assert "Who?" in str((await client.entries("asking", until="question"))[-1])


@full
@both_databases
async def test_an_imported_conversation_is_laid_into_an_empty_home(bridge, fake, cwd):
    await (await bridge.open_session("imported", cwd=cwd)).prompt("again")
    assert (fake.turns[0].history[0], fake.turns[0].text) == ("packed", "again")


@pytest.mark.parametrize("folder", ["3"])
@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("garbage", [b"", b"\xff{", b"[]"])
async def test_a_damaged_outcome_is_named_and_its_turn_is_not_run_again(
    bridge, fake, db_path, garbage
):
    review = await bridge.open_session("review")
    turn_id = await review.submit("write", key="asked")
    execute(db_path, "UPDATE acp_bridge_turns SET outcome = ? WHERE id = ?", garbage, turn_id)
    for call in (review.result(turn_id), review.submit("write", key="asked")):
        with raises("record_damaged", "outcome"), anyio.fail_after(20):
            await call
    assert fake.starts == []
