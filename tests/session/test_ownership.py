"""A record knows which agent it belongs to."""

import json
import sqlite3
from contextlib import closing

import pytest

from acp_bridge import Bridge, McpServer, Provider
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio
AGENT = {
    "name": "agent",
    "command": ["/opt/a/agent", "--config=/etc/a.toml", "--api-key", "sk-one"],
}


async def saved_under(provider, cwd):
    async with Bridge() as bridge:
        return (await bridge.create_session(provider, cwd=cwd)).snapshot()


@pytest.mark.parametrize(
    "difference",
    [
        {"command": ["other-agent"]},
        {"command": [*AGENT["command"], "--yolo"]},
        {"base": "claude"},
        {"system_prompt": "Be someone else."},
        {"mcp_servers": [McpServer(name="db", command="db")]},
        {"identity": "tenant-b"},
    ],
)
async def test_another_provider_of_the_same_name_is_refused_before_any_write(cwd, difference):
    snapshot = await saved_under(Provider(**AGENT), cwd)
    async with Bridge(providers=[Provider(**AGENT | difference)]) as bridge:
        with raises("owner_mismatch", "rebind=True"):
            await bridge.open_session(snapshot.id)
        with raises("owner_mismatch"):
            await bridge.open_session(snapshot.id, provider="agent", cwd=cwd.parent)
        with raises("owner_mismatch"):
            await bridge.restore_session(snapshot, fork=True)
        assert await bridge.list_sessions() == [snapshot]


@pytest.mark.parametrize(
    "difference",
    [
        {"env": {"API_KEY": "rotated"}},
        {"command": ["/usr/bin/agent", "--config=/home/a.toml", "--api-key", "sk-two"]},
        {"name": "renamed", "timeouts": {"start": 5}},
    ],
)
async def test_keys_places_and_deadlines_do_not_count(cwd, difference):
    snapshot = await saved_under(Provider(**AGENT), cwd)
    async with Bridge() as bridge:
        session = await bridge.open_session(snapshot.id, provider=Provider(**AGENT | difference))
        assert session.snapshot() == snapshot


async def test_an_open_session_is_not_handed_to_the_wrong_provider(bridge, session, fake):
    with raises("owner_mismatch"):
        await bridge.open_session(session.id, provider=provider_for(fake, identity="other"))
    assert fake.starts == []


async def test_a_rotated_key_is_used_from_the_next_start(bridge, session, fake):
    await session.prompt("one")
    await bridge.open_session(session.id, provider=provider_for(fake, env={"NEW_KEY": "rotated"}))
    await session.suspend()
    await session.prompt("two")
    assert ["NEW_KEY" in start.env for start in fake.starts] == [False, True]


async def test_rebind_moves_a_session_and_tells_the_agent_its_new_instructions(bridge, fake, cwd):
    session = await bridge.create_session(provider_for(fake, system_prompt="Old."), cwd=cwd)
    await session.prompt("one")
    owner, new = session.snapshot().owner, provider_for(fake, system_prompt="New.")
    await bridge.open_session(session.id, provider=new, rebind=True)
    await session.prompt("two")
    assert session.snapshot().owner != owner
    assert "New." in fake.turns[1].prompt[0]["text"] and fake.turns[1].history


@pytest.mark.parametrize(
    "strip", ["json_remove(record, '$.owner')", "json_set(record, '$.owner', '')"]
)
async def test_a_stripped_digest_is_refused_even_with_rebind(cwd, tmp_path, strip):
    snapshot = await saved_under("fake", cwd)
    with closing(sqlite3.connect(tmp_path / "state/sessions.db")) as db, db:
        db.execute(f"UPDATE acp_bridge_sessions SET record = {strip}")
    stripped = json.loads(snapshot.model_dump_json(exclude={"owner"}))
    async with Bridge() as bridge:
        with raises("record_damaged", "no owner digest"):
            await bridge.open_session(snapshot.id, rebind=True)
        for form in (stripped, type(snapshot).model_validate(stripped)):
            with raises("record_damaged"):
                await bridge.restore_session(form, fork=True, rebind=True)


async def test_saving_again_launders_nothing(bridge, session, fake, tmp_path):
    with closing(sqlite3.connect(tmp_path / "state/sessions.db")) as db:
        with db:
            db.execute(
                "UPDATE acp_bridge_sessions SET record = json_set(record, '$.owner', 'theirs')"
            )
        for call in (session.set_model("fake-large"), session.prompt("hi"), session.fork()):
            with raises("owner_mismatch"):
                await call
    assert [(s.owner, s.model) for s in await bridge.list_sessions()] == [("theirs", None)]
    assert fake.starts == []


async def test_no_key_or_system_prompt_reaches_the_store_a_snapshot_or_a_repr(fake, cwd, tmp_path):
    server = McpServer(
        name="db", url="http://localhost/mcp", headers={"Authorization": "Bearer SECRET-2"}
    )
    provider = provider_for(
        fake, env={"API_KEY": "SECRET-1"}, system_prompt="SECRET-3", mcp_servers=[server]
    )
    async with Bridge() as bridge:
        session = await bridge.create_session(provider, cwd=cwd)
        await session.prompt("my key is SECRET-1 and my token SECRET-2")
        fork = await session.fork()
        files = [path for path in (tmp_path / "state").rglob("*") if path.is_file()]
        written = b"".join(path.read_bytes() for path in files)
    assert b"my key is" in written and b"SECRET" not in written
    assert "SECRET" not in f"{fork.snapshot().model_dump_json()} {provider!r} {session!r}"


@pytest.mark.parametrize(
    "argument",
    [
        "Authorization: Bearer {}",
        "https://user:{}@host/x",
        "https://host/x?token={}",
        "--token={}",
        "API_KEY={}",
    ],
)
async def test_a_key_inside_an_argument_can_be_rotated(cwd, argument):
    old, new = (Provider(name="a", command=["a", argument.format(key)]) for key in ("k+1", "k+2"))
    snapshot = await saved_under(old, cwd)
    async with Bridge(providers=[new]) as bridge:
        assert (await bridge.open_session(snapshot.id)).snapshot() == snapshot
