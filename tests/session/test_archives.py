"""`export` and `import_session`."""

import io
import json
import random
import zipfile
import zlib
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from acp_bridge import Bridge, BridgeError, Limits
from fake_providers import Fake
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio

KEY = "a-key-that-must-stay-home"


@pytest.fixture
def here(tmp_path):
    return Fake(tmp_path / "here", "fake-claude")


@pytest.fixture
def there(tmp_path):
    return Fake(tmp_path / "there", "fake-claude")


def bridge_on(fake, limits=None, **fields):
    provider = provider_for(fake, env={"SOME_API_KEY": KEY}, **fields)
    return Bridge(persist=False, providers=[provider], limits=limits)


@pytest.fixture
async def archive(here, cwd):
    async with bridge_on(here) as bridge:
        session = await bridge.create_session("fake-claude", cwd=cwd, name="s", model="haiku")
        await session.prompt(f"one {KEY}")
        await session.suspend()
        return await session.export()


def members_of(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as file:
        return {name: file.read(name) for name in file.namelist()}


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return packed.getvalue()


def with_file(archive, name, data=b"{}"):
    """An archive that is whole in itself, and names one more file."""
    members = members_of(archive)
    contents = json.loads(members["contents.json"])
    contents["conversation"]["files"][name] = [len(data), zlib.crc32(data)]
    return zipped(members | {"contents.json": json.dumps(contents), f"files/{name}": data})


async def test_a_session_goes_there_and_back_whole_and_without_its_key(
    archive, here, there, tmp_path
):
    assert not any(KEY.encode() in data for data in members_of(archive).values())
    async with bridge_on(there) as bridge:
        session = await bridge.import_session(archive, cwd=tmp_path)
        assert (session.name, len(await session.transcript()), there.starts) == ("s", 2, [])
        assert session.usage.total_tokens
        assert len(members_of(await session.export())) == len(members_of(archive))
        assert not (await session.prompt("two")).notices
        await session.suspend()
        assert not (await session.prompt("three")).notices
        back = await session.export()  # while it is live
        with raises("session_exists"):
            await bridge.import_session(archive)
    async with bridge_on(here) as bridge:
        await bridge.import_session(archive)
        await (await bridge.import_session(back, replace=True)).prompt("four")
    assert there.turns[0].history[0] == f"one {'*' * len(KEY)}"
    assert here.turns[-1].history[::2] == [f"one {'*' * len(KEY)}", "two", "three"]
    assert {turn.model for turn in here.turns + there.turns} == {"claude-haiku-5-5"}


async def test_an_agent_whose_files_are_unknown_goes_on_from_the_transcript(
    session, tmp_path, caplog
):
    await session.prompt("one")
    async with bridge_on(there := Fake(tmp_path / "there")) as bridge:
        await (await bridge.import_session(await session.export())).prompt("two")
    assert "given the transcript" in caplog.text and "one" in there.turns[0].text


def words_known(turn):
    known = " ".join([*turn.history, turn.text])
    return [word for word in ("walrus", "heron", "badger", "otter") if word in known]


@pytest.mark.parametrize("name", ["fake", "fake-claude"], ids=["by transcript", "by files"])
async def test_an_import_shares_nothing_with_its_source_in_the_same_home(name, tmp_path, cwd):
    fake = Fake(tmp_path / "home", name)
    async with bridge_on(fake) as bridge, bridge_on(fake) as other:
        source = await bridge.create_session(name, cwd=cwd)
        await source.prompt("walrus")
        archive = await source.export()
        await (await other.import_session(archive)).prompt("badger")
        await source.suspend()
        await source.prompt("heron")
        earlier = await bridge.import_session(archive, replace=True)
        await earlier.prompt("otter")
        assert [message.text for message in await earlier.transcript()][::2] == ["walrus", "otter"]
    assert [words_known(turn) for turn in fake.turns[1:]] == [
        ["walrus", "badger"],
        ["walrus", "heron"],
        ["walrus", "otter"],
    ]


async def test_an_import_without_a_transcript_is_forked_by_the_provider(here, cwd):
    async with bridge_on(here) as bridge, bridge_on(here) as other:
        source = await bridge.create_session("fake-claude", cwd=cwd, keep_transcript=False)
        await source.prompt("walrus")
        await (await other.import_session(await source.export())).prompt("badger")
        await source.prompt("heron")
    assert list(map(words_known, here.turns[1:])) == [["walrus", "badger"], ["walrus", "heron"]]


async def test_without_a_transcript_an_archive_has_only_the_record(here, cwd):
    async with bridge_on(here) as bridge:
        session = await bridge.create_session("fake-claude", cwd=cwd, keep_transcript=False)
        await session.prompt("walrus")
        assert b"walrus" not in b"".join(members_of(await session.export()).values())


async def test_the_home_and_key_that_around_process_gives_count_too(here, there, cwd):
    @asynccontextmanager
    async def supply(launch):
        yield replace(launch, env={**launch.env, **there.env, "OTHER_KEY": "a-late-key"})

    async with bridge_on(here, around_process=supply) as bridge:
        session = await bridge.create_session("fake-claude", cwd=cwd)
        await session.prompt("a-late-key")
        await session.suspend()
        members = members_of(await session.export())
    assert any(b'"**********"' in data for name, data in members.items() if "files/" in name)


async def test_an_archive_names_no_file_but_its_conversations(archive, there):
    names = ("../x.jsonl", "/tmp/x.jsonl", "script.json", "conversations/../script.json")
    async with bridge_on(there) as bridge:
        for name in (*names, "conversations\\..\\x.jsonl", "sessions/fake.another.json"):
            with raises("record_damaged", "no file of this fake-claude conversation"):
                await bridge.import_session(with_file(archive, name))
        with raises("record_damaged", "no part of it"):
            await bridge.import_session(zipped(members_of(archive) | {"../x": b""}))
        assert await bridge.list_sessions() == []


async def test_nothing_is_written_through_a_link(archive, there, tmp_path):
    (there.home / "conversations" / "link.jsonl").symlink_to(outside := tmp_path / "outside")
    async with bridge_on(there) as bridge:
        session = await bridge.import_session(with_file(archive, "conversations/link.jsonl"))
        with raises("provider_error", "is a link"):
            await session.start()
    assert not outside.exists()


async def test_the_limit_is_on_what_an_archive_unpacks_to(archive, there):
    large = with_file(archive, "conversations/large.jsonl", b"\n" * 200_000)
    async with bridge_on(there, Limits(conversation_bytes=100_000)) as bridge:
        assert len(large) < 100_000
        with raises("limit_exceeded", "conversation_bytes"):
            await bridge.import_session(large)
        session = await bridge.import_session(archive)
        await session.prompt("x" * 100_000)
        with raises("limit_exceeded", "conversation_bytes"):
            await session.export()


async def test_damage_is_named_and_replaces_nothing(archive, there):
    members, chance = members_of(archive), random.Random(1)
    log = next(name for name in members if name.endswith(".jsonl"))
    spoiled = [b"", archive[:-30], zipped(members, zipfile.ZIP_LZMA), zipped(members | {log: b""})]
    spoiled += [zipped({n: d for n, d in members.items() if n != gone}) for gone in members]
    spoiled += [zipped(members | {name: b"[]"}) for name in ("snapshot.json", "contents.json")]
    async with bridge_on(there) as bridge:
        session = await bridge.import_session(archive)
        for data in spoiled:
            with raises("record_damaged"):
                await bridge.import_session(data, replace=True)
        with raises("invalid_argument", "read_bytes"):
            await bridge.import_session("session.zip")
        for _ in range(300):
            flipped = bytearray(archive)
            flipped[chance.randrange(len(archive))] ^= 1 << chance.randrange(8)
            with pytest.raises(BridgeError) as caught:
                await bridge.import_session(bytes(flipped))
            assert caught.value.kind in ("record_damaged", "limit_exceeded", "session_exists")
        assert len(await session.transcript()) == 2
