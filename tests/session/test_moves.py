"""A session goes from host to host, by way of PostgreSQL, with the provider's own conversation."""

from contextlib import asynccontextmanager

import anyio
import pytest

from acp_bridge import Bridge, BridgeError, Limits
from acp_bridge._session.conversation_copy import ConversationCopy
from acp_bridge._store.sql import SqlStore
from acp_bridge.events import HistoryHandedOver
from fake_providers import Fake
from tests.postgres import execute
from tests.support import provider_for, raises

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]

KEY = "a-key-that-must-stay-home"


class Host:
    """A machine with a home and a directory of its own."""

    def __init__(self, root, url, profile):
        self.fake, self.cwd, self.url = Fake(root / "home", profile), root / "project", url
        self.cwd.mkdir()

    @asynccontextmanager
    async def bridge(self, key=KEY, **settings):
        provider = provider_for(self.fake, env={"SOME_API_KEY": key})
        async with Bridge(store=self.url, providers=[provider], **settings) as bridge:
            yield bridge

    async def begin(self, text, **arguments):
        async with self.bridge() as bridge:
            profile = self.fake.profile
            session = await bridge.create_session(profile, cwd=self.cwd, name="s", **arguments)
            await session.prompt(text)

    async def say(self, text, **settings):
        """The turn's notices, and whether it was given the transcript."""
        async with self.bridge(**settings) as bridge:
            session = await bridge.open_session("s", cwd=self.cwd)
            async with session.stream(text) as turn:
                events = [event async for event in turn]
        notices = " ".join(notice.text for notice in turn.result.notices)
        return notices, any(isinstance(event, HistoryHandedOver) for event in events)

    @property
    def prompts(self):
        """The earlier ones that the agent had in its own conversation, at its last turn."""
        return self.fake.turns[-1].history[::2]

    @property
    def log(self):
        [log] = self.fake.home.glob("conversations/*.jsonl")
        return log


@pytest.fixture
def hosts(tmp_path, postgres_url):
    def hosts(profile="fake-claude"):
        return [Host(tmp_path / name, postgres_url, profile) for name in "ab"]

    return hosts


@pytest.fixture
def written(monkeypatch):
    """The appends to files. With `.refuse` set, they and the index fail to be written."""

    class Written(list):
        refuse = False

    async def save(store, before, update, lease):
        if update.files and seen.refuse:
            raise BridgeError("store_failed", "The disk is full.")
        parts = update.files.parts if update.files else {}
        seen.extend(part for name, part in parts.items() if name.endswith(".jsonl"))
        return await real(store, before, update, lease)

    seen, real = Written(), SqlStore.save
    monkeypatch.setattr(SqlStore, "save", save)
    return seen


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_conversation_goes_there_and_back_and_each_byte_is_saved_once(hosts, written):
    a, b = hosts()
    await a.begin("one", model="haiku")
    assert await b.say("two") == ("", False)
    assert await a.say("three") == ("", False)
    assert (b.prompts, a.prompts) == (["one"], ["one", "two"])
    assert {turn.model for turn in a.fake.turns + b.fake.turns} == {"claude-haiku-5-5"}
    assert b"".join(append.data for append in written) == a.log.read_bytes()
    assert b.log.stat().st_mode & 0o777 == 0o600


async def test_a_key_reaches_no_other_host_even_once_it_has_been_replaced(hosts, written):
    a, b = hosts()
    await a.begin(f"it is {KEY}")
    await a.say("two", key="the-key-that-came-next")
    await b.say("three")
    assert b.prompts == [f"it is {'*' * len(KEY)}", "two"]
    await a.say("four")
    assert a.prompts == [f"it is {KEY}", "two", "three"]
    assert written and not any(KEY.encode() in append.data for append in written)


async def test_without_a_transcript_nothing_travels(hosts, written):
    a, b = hosts()
    await a.begin("one", keep_transcript=False)
    with raises("conversation_lost"):
        await b.say("two")
    assert not written


async def test_what_is_written_after_the_turn_is_saved_when_the_process_ends(hosts):
    a, b = hosts()
    async with a.bridge() as bridge:
        session = await bridge.create_session("fake-claude", cwd=a.cwd, name="s")
        await session.prompt("one")
        a.log.write_text(a.log.read_text() + '{"role": "user", "text": "late"}\n{"half": ')
    await b.say("two")
    assert b.prompts == ["one", "late"]
    assert "half" not in b.log.read_text()


async def test_a_copy_that_lacks_a_turn_is_not_resumed_elsewhere(hosts, written):
    a, b = hosts()
    await a.begin("one")
    written.refuse = True
    assert "was not saved" in (await a.say("two"))[0]
    written.refuse = False
    notices, handed_over = await b.say("three")
    assert "cannot bring back the whole conversation" in notices and handed_over
    assert b.prompts == [] and "two" in b.fake.turns[-1].text


@pytest.mark.parametrize("profile", ["fake", "fake-claude"])
async def test_a_conversation_whose_files_were_never_saved_goes_on_elsewhere(
    hosts, monkeypatch, profile
):
    async def save(store, before, update, lease):
        if update.files and refusals:
            raise refusals.pop()
        return await real(store, before, update, lease)

    a, b = hosts(profile)
    real = SqlStore.save
    refusals = [BridgeError("store_failed", "The disk is full.")] * 2  # at its start and its end
    monkeypatch.setattr(SqlStore, "save", save)
    monkeypatch.setattr(ConversationCopy, "after_exit", lambda *_: anyio.lowlevel.checkpoint())
    await a.begin("one")
    notices, handed_over = await b.say("two")
    assert "after the move" in notices and handed_over


async def test_the_home_that_has_the_unsaved_turn_goes_on_and_saves_it(hosts, written):
    a, b = hosts()
    await a.begin("one")
    written.refuse = True
    await a.say("two")
    written.refuse = False
    assert await a.say("three") == await b.say("four") == ("", False)
    assert b.prompts == ["one", "two", "three"]


async def test_a_file_that_went_its_own_way_is_set_aside(hosts):
    a, b = hosts()
    await a.begin("one")
    a.log.write_text(own := a.log.read_text() + '{"role": "user", "text": "unsaved"}\n')
    await b.say("two")
    await a.say("three")
    assert a.prompts == ["one", "two"]
    assert [path.read_text() for path in a.log.parent.glob("*.set-aside")] == [own]


async def test_a_copy_with_a_piece_missing_is_not_resumed(hosts, postgres_url):
    a, b = hosts()
    await a.begin("one")
    await a.say("two")
    execute(postgres_url, "DELETE FROM acp_bridge_files WHERE name LIKE '%.jsonl' AND start = 0")
    notices, handed_over = await b.say("three")
    assert "cannot bring back the whole conversation" in notices and handed_over


async def test_files_over_the_limit_stay_home_and_a_notice_says_so(hosts):
    a, _ = hosts()
    await a.begin("one")
    notices, _ = await a.say("two", limits=Limits(conversation_bytes=10))
    assert "Limits.conversation_bytes" in notices and a.prompts == ["one"]


async def test_a_fork_is_native_on_a_host_that_never_ran_its_source_and_moves_on(hosts):
    a, b = hosts()
    await a.begin("one")
    async with b.bridge() as bridge:
        await (await bridge.open_session("s", cwd=b.cwd)).fork(name="fork")
    await a.say("only the source's")
    async with a.bridge() as bridge:
        await bridge.delete_session("s")
        await (await bridge.open_session("fork", cwd=a.cwd)).prompt("two")
    assert a.prompts == ["one"]


async def test_a_side_question_has_the_conversation_on_a_host_that_never_ran_it(hosts):
    a, b = hosts()
    await a.begin("one")
    b.fake.script(without=["delete"])  # or the copy's history would be gone
    async with b.bridge() as bridge:
        await (await bridge.open_session("s", cwd=b.cwd)).ask("what was that?")
    assert b.prompts == ["one"]


async def test_replacing_the_record_keeps_the_conversation(hosts):
    a, b = hosts()
    await a.begin("one")
    await b.say("two")
    async with a.bridge() as bridge:
        await bridge.restore_session((await bridge.list_sessions())[0], replace=True)
    await a.say("three")
    assert a.prompts == ["one", "two"]


async def test_another_agent_goes_on_from_the_transcript_after_a_move_and_only_then(hosts):
    a, b = hosts("fake")
    await a.begin("one")
    async with b.bridge() as bridge:  # a start alone does not use the move up
        await (await bridge.open_session("s", cwd=b.cwd)).start()
    notices, handed_over = await b.say("two")
    assert "after the move" in notices and handed_over and "one" in b.fake.turns[-1].text
    assert await b.say("three") == ("", False)
    for path in b.fake.home.glob("sessions/*.json"):
        path.unlink()
    with raises("conversation_lost"):
        await b.say("four")
