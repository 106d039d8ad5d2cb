"""What format 2 put on users' disks. `tests/formats/make.py` tells the story of each session."""

import shutil

import pytest

from acp_bridge import Bridge, Message
from acp_bridge.entries import TurnEnded
from tests.asgi.support import served
from tests.formats.make import CUSTOM
from tests.postgres import execute
from tests.store.support import KINDS
from tests.support import ROOT, raises

pytestmark = pytest.mark.anyio
FORMAT_2 = ROOT / "tests" / "formats" / "2"
both_stores = pytest.mark.parametrize("kind", KINDS[1:3])


@pytest.fixture
async def bridge(url, db_path):
    if url:
        execute(url, (FORMAT_2 / "postgres.sql").read_text(encoding="utf-8"))
    else:
        db_path.parent.mkdir()
        shutil.copy(FORMAT_2 / "sessions.db", db_path)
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


@both_stores
async def test_records_transcripts_and_totals_open_whole(bridge, fake):
    names = [each.name for each in await bridge.list_sessions()]
    assert names == ["custom", "review", "fork", "files", "served", "lost"]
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


@both_stores
async def test_logs_and_submitted_turns_open_whole(bridge, fake):
    review, lost = await bridge.open_session("review"), await bridge.open_session("lost")
    result = await review.result(await review.submit("not sent", key="asked"))
    assert (result.text, result.tool_calls[0].title) == ("fake-large heard: write", "Write notes")
    kinds = await log_of(review, 1)
    assert kinds[0] == "turn_started" and {"question", "question_ended", "text"} < set(kinds)
    with raises("rate_limited"):
        await lost.result(await lost.submit("not sent", key="failed"))
    with raises("turn_lost") as caught:
        await lost.result(await lost.submit("not sent", key="unfinished"))
    assert (caught.value.partial.text, fake.starts) == ("half", [])
    assert (await log_of(lost, 2)).count("turn_started") == 2


@both_stores
async def test_a_served_session_keeps_its_policy(bridge, fake):
    fake.script({"steps": [{"permission": "Write", "kind": "edit"}]})
    async with served(bridge, "/", allow_writes=True) as client:
        await client.call("prompt", "served", content="write")
    assert [entry["granted"] for entry in fake.entries("permission")] == [True]


@pytest.mark.parametrize("kind", KINDS[2:3])
async def test_a_stored_conversation_is_laid_into_an_empty_home(bridge, fake, cwd):
    await (await bridge.open_session("files", cwd=cwd)).prompt("again")
    assert fake.turns[0].history[0] == "remember"


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_the_snapshot_and_the_archive_open_whole(bridge, fake, cwd):
    async with Bridge(persist=False) as other:
        restored = await other.restore_session((FORMAT_2 / "snapshot.json").read_text())
        assert restored.snapshot() == (await bridge.open_session("review")).snapshot()
        imported = await other.import_session((FORMAT_2 / "session.zip").read_bytes(), cwd=cwd)
        assert (
            await imported.transcript() == await (await bridge.open_session("files")).transcript()
        )
        assert "opus" in (await imported.prompt("again")).model
    assert fake.turns[0].history[0] == "remember"
