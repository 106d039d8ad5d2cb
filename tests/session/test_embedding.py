"""What a host application needs to learn of an agent, and to pass through to it."""

import json
from contextlib import asynccontextmanager

import pytest

from acp_bridge import Bridge, McpServer, Provider, sync
from fake_providers import Fake
from tests.rpc.test_serve import connected
from tests.support import ROOT, provider_for, raises, survivors

pytestmark = pytest.mark.anyio

REMOTE = {"name": "remote", "url": "http://127.0.0.1:1/mcp"}


async def test_the_agent_is_known_from_its_first_start_until_a_switch(fake, cwd):
    async with Bridge() as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        assert session.agent is None
        await session.start()
        agent = session.agent
    assert (agent.name, agent.title, agent.version) == ("fake", "Fake agent", "1.0.0")
    assert agent.capabilities["loadSession"] is True
    async with Bridge() as bridge:
        session = await bridge.open_session(session.id)
        assert (session.agent, len(fake.starts)) == (agent, 1)
        await session.switch_provider("fake")
        assert session.agent is None


async def test_an_odd_introduction_can_still_be_stored(session, fake):
    deep = json.loads('{"a":' * 300 + "1" + "}" * 300)
    reply = {"protocolVersion": 1, "agentInfo": {"name": 7}, "agentCapabilities": deep}
    fake.script({"on": "initialize", "steps": [{"result": reply}]})
    await session.prompt("hi")
    assert (session.agent.name, list(session.agent.capabilities)) == (None, ["a"])


async def test_a_providers_conversations_are_listed_whole_and_can_be_adopted(fake, cwd, tmp_path):
    async with Bridge(max_live=1) as bridge:
        for number, place in enumerate([cwd, cwd, cwd, tmp_path]):
            session = await bridge.create_session("fake", cwd=place)
            await session.prompt(f"prompt {number}")
        await session.close()
        assert len(await bridge.provider_sessions("fake")) == 4
        found = await bridge.provider_sessions("fake", cwd=cwd)
        assert [each.title for each in found] == ["prompt 2", "prompt 1", "prompt 0"]
        assert (found[0].cwd, found[0].updated_at.tzname()) == (str(cwd), "UTC")
        assert survivors(fake) == []
        await (await bridge.create_session("fake", cwd=cwd, adopt=found[1].id)).prompt("again")
    assert fake.turns[-1].history[0] == "prompt 1"


async def test_a_list_that_is_malformed_or_endless_gives_what_can_be_read(bridge, fake):
    entries = [{"sessionId": "a", "updatedAt": "lately", "title": 3}, {"cwd": "/"}, None]
    page = {"sessions": entries, "nextCursor": "again"}
    fake.script({"on": "session/list", "steps": [{"result": page}]})
    [found] = await bridge.provider_sessions("fake")
    assert (found.id, found.title, found.updated_at) == ("a", None, None)


async def test_an_agent_without_a_list_says_so(bridge, fake):
    fake.script(without=["list"])
    with raises("unsupported", "cannot list"):
        await bridge.provider_sessions("fake")
    assert survivors(fake) == []


async def test_additional_dirs_go_with_every_opening(bridge, fake, cwd, tmp_path):
    kept, gone = tmp_path / "kept", tmp_path / "gone"
    kept.mkdir(), gone.mkdir()
    session = await bridge.create_session("fake", cwd=cwd, additional_dirs=[kept, gone, kept])
    await session.prompt("one")
    await session.fork()
    await session.suspend()
    gone.rmdir()
    [notice] = (await session.prompt("two")).notices
    sent = [fake.requests(f"session/{verb}")[-1] for verb in ("new", "fork", "resume")]
    both = [str(kept), str(gone)]
    assert [each["additionalDirectories"] for each in sent] == [both, both, [str(kept)]]
    assert f"{gone} is gone" in notice.text


async def test_additional_dirs_are_refused_where_they_cannot_work(bridge, fake, cwd):
    with raises("invalid_argument", "a list"):
        await bridge.create_session("fake", cwd=cwd, additional_dirs=str(cwd))
    with raises("invalid_argument", "additional directory .* is not a directory"):
        await bridge.create_session("fake", cwd=cwd, additional_dirs=[cwd / "none"])
    fake.script(without=["additionalDirectories"])
    session = await bridge.create_session("fake", cwd=cwd, additional_dirs=[cwd])
    with raises("unsupported", "no additional directories"):
        await session.prompt("hi")
    assert fake.turns == []


async def test_session_meta_goes_under_what_the_bridge_sends(bridge, tmp_path, cwd):
    fake = Fake(tmp_path / "claude", "fake-claude")
    options = {"disallowedTools": ["WebSearch"], "title": "mine"}
    meta = {"claudeCode": {"options": options}, "api_key": "hush-hush-1"}
    provider = provider_for(fake, name="claude", base="claude", session_meta=meta)
    session = await bridge.create_session(provider, cwd=cwd)
    await session.prompt("my key is hush-hush-1")
    await session.suspend()
    await session.prompt("two")
    for [request] in (fake.requests("session/new"), fake.requests("session/resume")):
        sent = request["_meta"]["claudeCode"]["options"]
        assert (sent["disallowedTools"], sent["title"]) == (["WebSearch"], "acp-bridge")
    assert (await session.transcript())[0].text == "my key is [masked]"


@pytest.mark.parametrize("meta", [[], {"a": object()}, {"a": float("nan")}, {"a": "\ud800"}])
def test_session_meta_must_be_json(meta):
    with raises("invalid_argument", "session_meta"):
        Provider(name="claude", session_meta=meta)


@pytest.mark.parametrize(("without", "names"), [([], ["remote", "local"]), (["http"], ["local"])])
async def test_an_optional_server_is_left_out_if_unreachable(bridge, fake, cwd, without, names):
    fake.script(without=without)
    servers = [McpServer(**REMOTE, optional=True), McpServer(name="local", command="true")]
    session = await bridge.create_session(provider_for(fake, mcp_servers=servers), cwd=cwd)
    notices = (await session.prompt("hi")).notices
    assert [server["name"] for server in fake.requests("session/new")[0]["mcpServers"]] == names
    assert ['server "remote"' in notice.text for notice in notices] == [True] * len(without)


async def test_an_optional_server_does_not_need_geminis_trust(bridge, tmp_path, cwd):
    fake = Fake(tmp_path / "gemini", "fake-gemini")
    (cwd / ".gemini").mkdir()
    (cwd / ".gemini" / ".env").write_text("A=1\n")
    servers = [McpServer(**REMOTE, optional=True)]
    provider = provider_for(
        fake, name="gemini", base="gemini", home=tmp_path / "home", mcp_servers=servers
    )
    result = await (await bridge.create_session(provider, cwd=cwd)).prompt("hi")
    assert fake.requests("session/new")[0]["mcpServers"] == []
    assert any('server "remote"' in notice.text for notice in result.notices)


@pytest.mark.parametrize("tenant", ["ours", None])
async def test_same_identity_moves_a_session_only_within_its_tenant(bridge, fake, cwd, tenant):
    session = await bridge.create_session(provider_for(fake, identity=tenant), cwd=cwd)
    before, theirs = session.snapshot(), provider_for(fake, identity="theirs")
    with raises("owner_mismatch", "identity differs"):
        await bridge.open_session(session.id, provider=theirs, rebind="same_identity")
    with raises("owner_mismatch", "identity differs"):
        await bridge.restore_session(before, provider=theirs, rebind="same_identity", fork=True)
    with raises("invalid_argument", "same_identity"):
        await bridge.open_session(session.id, provider=theirs, rebind="same-identity")
    assert session.snapshot() == before
    changed = provider_for(fake, identity=tenant, system_prompt="Be brief.")
    await bridge.open_session(session.id, provider=changed, rebind="same_identity")
    assert session.snapshot().owner != before.owner
    await session.switch_provider(theirs)
    with raises("owner_mismatch"):
        await bridge.open_session(session.id, provider=changed, rebind="same_identity")
    assert "theirs" not in session.snapshot().model_dump_json()


async def test_a_format_1_record_learns_its_identity_from_its_own_provider(bridge, fake, cwd):
    old = (ROOT / "tests/formats/1/snapshot.json").read_text()
    changed = provider_for(fake, system_prompt="Be brief.")
    session = await bridge.restore_session(old, cwd=cwd)
    with raises("owner_mismatch", "no trace"):
        await bridge.open_session(session.id, provider=changed, rebind="same_identity")
    await bridge.open_session(session.id, rebind="same_identity")
    await bridge.open_session(session.id, provider=changed, rebind="same_identity")


async def test_a_launch_names_its_session(bridge, fake, cwd):
    seen = []

    @asynccontextmanager
    async def note(launch):
        seen.append(launch.session_id)
        yield launch

    session = await bridge.create_session(provider_for(fake, around_process=note), cwd=cwd)
    await session.prompt("hi")
    assert seen == [session.id]


def test_the_blocking_face_has_them(fake, cwd):
    with sync.Bridge() as bridge:
        session = bridge.create_session("fake", cwd=cwd, additional_dirs=[cwd])
        session.prompt("hi")
        assert session.agent.name == "fake"
        assert [found.title for found in bridge.provider_sessions("fake", cwd=cwd)] == ["hi"]


async def test_json_rpc_has_them(bridge, fake, cwd):
    provider = {"name": "fake", "session_meta": {"a": 1}}
    async with connected(bridge) as client:
        given = {"provider": provider, "cwd": str(cwd), "additional_dirs": [str(cwd)]}
        assert (await client.call("create_session", name="s", **given))["agent"] is None
        await client.call("prompt", session_id="s", content="hi")
        state = await client.call("open_session", session_id="s", rebind="same_identity")
        [found] = await client.call("provider_sessions", provider="fake", cwd=str(cwd))
    [sent] = fake.requests("session/new")
    assert (state["agent"]["version"], found["title"]) == ("1.0.0", "hi")
    assert (sent["_meta"], sent["additionalDirectories"]) == ({"a": 1}, [str(cwd)])
