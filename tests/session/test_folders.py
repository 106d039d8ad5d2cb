"""What a start makes of a folder, and the choices that only a start can apply."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from acp_bridge import BridgeError
from acp_bridge._providers.dialect import Dialect
from acp_bridge._providers.parts import FolderRules, Launcher
from acp_bridge._providers.setup import Folder
from tests.session.quirky import play, sent, told
from tests.support import is_running, provider_for, raises

pytestmark = pytest.mark.anyio


class Judging(FolderRules):
    def judge(self, query):
        notes = query.cwd / "NOTES.md"
        kept_out = [*query.cwd.glob("*.json")] if query.trust == "none" else []
        return Folder(kept_out, notes.read_text() if notes.exists() else "")


class TellingTrust(Dialect):
    def session_fields(self, agent, launch, setup):
        return {"_meta": {"trust": setup.trust}}


@pytest.fixture(autouse=True)
def judging(monkeypatch):
    play(monkeypatch, folder=Judging(), dialect=TellingTrust())


def trusts(fake):
    opened = fake.requests("session/new") + fake.requests("session/resume")
    return [params["_meta"]["trust"] for params in opened]


@pytest.mark.parametrize(
    ("trust_folder", "permissions", "trust"),
    [
        (None, "read", "none"),
        (None, lambda request: True, "none"),
        (None, "all", "commands"),
        (False, "all", "none"),
        (True, "deny", "all"),
    ],
)
async def test_trust_follows_the_switch_and_the_policy(
    bridge, fake, cwd, trust_folder, permissions, trust
):
    provider = provider_for(fake, trust_folder=trust_folder)
    await (await bridge.create_session(provider, cwd=cwd, permissions=permissions)).start()
    assert trusts(fake) == [trust]


@pytest.mark.parametrize(
    ("fields", "trust"),
    [({}, "all"), ({"trust_folder": False}, "none"), ({"env": {"TRUST_ALL": None}}, "none")],
)
async def test_the_clis_own_switch_means_trust_unless_the_caller_says_otherwise(
    monkeypatch, bridge, fake, cwd, fields, trust
):
    play(monkeypatch, trust_variable="TRUST_ALL")
    monkeypatch.setenv("TRUST_ALL", "true")
    await (await bridge.create_session(provider_for(fake, **fields), cwd=cwd)).start()
    assert trusts(fake) == [trust]


async def test_a_process_with_more_trust_than_the_policy_gives_is_replaced(bridge, fake, cwd):
    session = await bridge.create_session("fake", cwd=cwd, permissions="all")
    await session.prompt("one")
    await bridge.open_session(session.id, permissions="deny")
    await session.prompt("two")
    assert (trusts(fake), fake.turns[1].history[0]) == (["commands", "none"], "one")
    assert not is_running(fake.turns[0].pid)

    await bridge.open_session(session.id, provider=provider_for(fake, trust_folder=True))
    await session.prompt("three")
    assert trusts(fake)[-1] == "all"


async def test_each_start_tells_what_it_kept_out(session, cwd):
    assert not (await session.prompt("one")).notices
    await session.suspend()
    (cwd / "hooks.json").touch()
    await session.start()
    notice = await anext(event async for event in session.events() if event.kind == "notice")
    assert all(word in notice.text for word in ("hooks.json", "trust_folder", "--trust-folder"))
    async with session.stream("two") as turn:
        assert notice in [event async for event in turn]
    assert turn.result.notices == (notice,)
    assert not (await session.prompt("three")).notices


async def test_instructions_ride_along_once_and_again_when_they_change(session, fake, cwd):
    for notes in ("Use tabs.", "Use tabs.", "Use spaces."):
        (cwd / "NOTES.md").write_text(notes)
        await session.prompt("hi")
        await session.suspend()
    first, second, third = map(sent, fake.turns)
    assert "Use tabs." in first[0] and second == ["hi"] and "Use spaces." in third[0]
    assert "Use" not in str(await session.transcript())


async def test_a_refused_folder_opens_no_session(monkeypatch, session, fake):
    class Refusing(Dialect):
        def session_fields(self, agent, launch, setup):
            raise BridgeError("unsupported", "This version has no way.")

    play(monkeypatch, dialect=Refusing())
    with raises("unsupported", "no way"):
        await session.prompt("hi")
    assert not fake.requests("session/new") and not is_running(fake.starts[0].pid)


async def test_what_lives_with_a_process_outlasts_it(monkeypatch, session, fake):
    was_running = []

    class Holding(Launcher):
        @contextmanager
        def lifetime(self, launch, setup):
            yield replace(launch, command=[*launch.command, "--held"])
            was_running.append(is_running(fake.starts[0].pid))

    play(monkeypatch, launch=Holding())
    await session.start()
    assert ("--held" in fake.starts[0].argv, was_running) == (True, [])
    await session.suspend()
    assert was_running == [False]


@pytest.mark.parametrize("keep_transcript", [True, False])
async def test_a_resume_that_would_lose_a_part_is_repaired_or_told(
    monkeypatch, bridge, fake, cwd, keep_transcript
):
    class Lossy(Launcher):
        def resumes_whole(self, launch, session_id):
            return False

    play(monkeypatch, launch=Lossy())
    provider = provider_for(fake, system_prompt="Be brief.")
    session = await bridge.create_session(provider, cwd=cwd, keep_transcript=keep_transcript)
    await session.prompt("one")
    await session.suspend()
    assert "whole conversation" in told(await session.prompt("two"))[0]
    first, second = fake.turns
    assert "Be brief." in sent(second)[0]
    assert ("<user>one</user>" in str(sent(second))) == keep_transcript
    assert (first.session_id != second.session_id) == keep_transcript
