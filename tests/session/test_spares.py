"""Processes that wait, started, for a session."""

import json
import os
import signal
import socket
import subprocess
from contextlib import asynccontextmanager

import anyio
import pytest

from acp_bridge import Bridge, BridgeError, McpServer, sync
from fake_providers import Fake
from tests.cli_support import cli, running, wait_for
from tests.support import both_backends, is_running, provider_for, raises, survivors, until

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def keeping(fake, count=1, provider=None, **settings):
    """A bridge whose spares have started. It must leave none behind."""
    provider = provider or provider_for(fake)
    async with Bridge(providers=[provider], spares={provider.name: count}, **settings) as bridge:
        await initialized(fake, count)
        yield bridge
    assert survivors(fake) == []


async def initialized(fake, count):
    await until(lambda: len(fake.requests("initialize")) >= count)


async def took_a_spare(fake, bridge, cwd, provider=None, **arguments):
    session = await bridge.create_session(provider or fake.profile, cwd=cwd, **arguments)
    await session.prompt("hi")
    await session.close()
    return next(s for s in fake.starts if s.pid == fake.turns[-1].pid).cwd != str(cwd)


@both_backends[1]
async def test_new_and_resumed_sessions_each_take_one_that_is_then_replaced(fake, cwd):
    async with keeping(fake) as bridge:
        assert fake.requests("session/new") == []
        session = await bridge.create_session("fake", cwd=cwd, model="fake-large")
        assert (await session.prompt("one")).model == "fake-large"
        await initialized(fake, 2)
        await session.suspend()
        await session.prompt("two")
        await initialized(fake, 3)
    assert [turn.pid for turn in fake.turns] == [start.pid for start in fake.starts[:2]]
    assert (fake.turns[1].model, fake.turns[1].history[0]) == ("fake-large", "one")
    assert [fake.requests(f"session/{verb}")[0]["cwd"] for verb in ("new", "resume")] == [
        str(cwd)
    ] * 2
    assert {start.cwd for start in fake.starts}.isdisjoint([str(cwd)])


async def test_sessions_that_start_together_never_share_one(fake, cwd):
    async with keeping(fake, 2) as bridge:
        sessions = [await bridge.create_session("fake", cwd=cwd) for _ in range(3)]
        await anyio.gather(*(session.prompt("hi") for session in sessions))
    pids = {turn.pid for turn in fake.turns}
    assert (len(pids), pids >= {start.pid for start in fake.starts[:2]}) == (3, True)


async def test_one_that_is_taken_is_the_sessions_own(fake, cwd, tmp_path):
    """Its questions, its lease, its secrets and its lines in the trace."""
    fake.script({"steps": [{"permission": "Edit"}]})
    server = McpServer(name="s", command="true", env={"API_KEY": "hush-hush-1"})
    asked, trace = [], tmp_path / "trace.jsonl"
    async with keeping(fake, trace=trace) as bridge:
        session = await bridge.create_session(
            provider_for(fake, mcp_servers=[server]),
            cwd=cwd,
            permissions=lambda request: asked.append(request.session_id) or True,
        )
        await session.prompt("hi")
        async with Bridge() as other:
            with raises("session_busy"):
                await other.delete_session(session.id)
            await session.suspend()
            await other.delete_session(session.id)
    assert (asked, fake.turns[0].pid) == ([session.id], fake.starts[0].pid)
    [line] = [line for line in trace.read_text().splitlines() if "session/new" in line]
    assert (session.id in json.loads(line).values(), "hush-hush-1" in line) == (True, False)


async def test_another_launch_or_tenant_gets_a_process_of_its_own(tmp_path, cwd):
    fake = Fake(tmp_path / "claude", "fake-claude")
    async with keeping(fake) as bridge:
        for arguments in (
            {"model": "claude-opus-4-5-20251101"},
            {"provider": provider_for(fake, env={"ANTHROPIC_API_KEY": "another-key"})},
            {"provider": provider_for(fake, identity="another")},
            {"on_elicitation": lambda form: None},
        ):
            assert not await took_a_spare(fake, bridge, cwd, **arguments), arguments
        assert await took_a_spare(fake, bridge, cwd, model="haiku")
        assert fake.turns[-1].pid == fake.starts[0].pid


async def test_codex_takes_one_for_a_listed_model_and_learns_which_are(tmp_path, cwd):
    fake = Fake(tmp_path / "codex", "fake-codex")
    async with keeping(fake) as bridge:
        assert not await took_a_spare(fake, bridge, cwd, model="gpt-unlisted")
        await initialized(fake, 3)
        assert await took_a_spare(fake, bridge, cwd, model="gpt-5.5")
    assert [turn.model for turn in fake.turns] == ["gpt-unlisted", "gpt-5.5"]


async def test_spares_follow_a_launch_that_is_wanted_twice_running(tmp_path, cwd):
    fake, model = Fake(tmp_path / "claude", "fake-claude"), "claude-opus-4-5-20251101"
    async with keeping(fake) as bridge:
        assert [await took_a_spare(fake, bridge, cwd, model=model) for _ in "12"] == [False] * 2
        await initialized(fake, 4)
        assert await took_a_spare(fake, bridge, cwd, model=model)
        assert (fake.turns[-1].model, is_running(fake.starts[0].pid)) == (model, False)


@pytest.mark.parametrize(
    ("profile", "file", "text", "takes"),
    [
        ("fake-claude", ".claude/settings.json", '{"apiKeyHelper": "true"}', True),
        ("fake-codex", ".codex/config.toml", '[mcp_servers.s]\ncommand = "true"', False),
        ("fake-gemini", ".gemini/.env", "A=1", False),
    ],
)
async def test_trust_is_judged_for_the_sessions_folder(tmp_path, cwd, profile, file, text, takes):
    fake = Fake(tmp_path / "agent", profile)
    (cwd / file).parent.mkdir()
    (cwd / file).write_text(text)
    async with keeping(fake) as bridge:
        result = await (await bridge.create_session(profile, cwd=cwd)).prompt("hi")
        assert str(cwd / file) in result.notices[0].text
        assert (fake.turns[0].pid == fake.starts[0].pid) == takes
        if not takes:
            (plain := tmp_path / "plain").mkdir()
            assert await took_a_spare(fake, bridge, plain)


async def test_the_last_slot_is_taken_with_its_spare_and_filled_again_once_free(fake, cwd):
    async with keeping(fake, max_live=1) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        await session.prompt("one")
        await session.prompt("two")
        assert ({turn.pid for turn in fake.turns}, len(fake.starts)) == ({fake.starts[0].pid}, 1)
        await session.suspend()
        await initialized(fake, 2)


async def test_a_spare_makes_room_before_an_idle_session_does(fake, cwd):
    async with keeping(fake, max_live=2) as bridge:
        other = provider_for(fake, name="other")
        sessions = [await bridge.create_session(other, cwd=cwd) for _ in range(2)]
        for session in sessions:
            await session.prompt("hi")
        assert [session.has_live_session for session in sessions] == [True, True]
        assert survivors(fake) == [turn.pid for turn in fake.turns]


async def test_sessions_with_tools_get_spares_behind_a_proxy_too(fake, cwd):
    def ping() -> None: ...

    with socket.create_server(("127.0.0.1", 0)) as unused:
        proxy = f"http://127.0.0.1:{unused.getsockname()[1]}"
        provider = provider_for(fake, env={"HTTPS_PROXY": proxy})
        async with keeping(fake, provider=provider) as bridge:
            for _ in range(2):
                assert not await took_a_spare(fake, bridge, cwd, tools=[ping])
            await initialized(fake, 4)
            assert await took_a_spare(fake, bridge, cwd, tools=[ping])


async def test_one_that_dies_is_replaced_only_after_the_next_start(fake, cwd, caplog):
    async with keeping(fake) as bridge:
        os.kill(fake.starts[0].pid, signal.SIGKILL)
        await until(lambda: "A spare fake" in caplog.text)
        assert len(fake.starts) == 1
        await (await bridge.create_session("fake", cwd=cwd)).prompt("hi")
        await initialized(fake, 3)


async def test_a_session_outlives_the_failure_of_the_spare_that_it_waited_for(fake, cwd):
    fake.script({"on": "initialize", "times": 1, "steps": [{"wait": "go"}, {"crash": 1}]})
    async with keeping(fake) as bridge, anyio.create_task_group() as tasks:
        session = await bridge.create_session("fake", cwd=cwd)
        tasks.start_soon(session.prompt, "hi")
        await until(lambda: not bridge._host.spares["fake"]._spares)
        fake.release("go")
    assert fake.turns[0].pid != fake.starts[0].pid


async def test_a_spare_that_never_answers_does_not_hold_up_the_close(fake):
    fake.script({"on": "initialize", "steps": [{"do": "stall"}]})
    async with keeping(fake):
        pass


async def test_a_provider_that_cannot_have_spares_still_runs(fake, cwd, caplog):
    @asynccontextmanager
    async def around(launch):
        yield launch

    providers = [
        provider_for(fake, around_process=around),
        provider_for(fake, name="missing", command=["no-such-agent"]),
    ]
    async with Bridge(providers=providers, spares={"fake": 1, "missing": 1}) as bridge:
        await until(lambda: len(caplog.records) == 2)
        for _ in range(3):
            assert not await took_a_spare(fake, bridge, cwd)
    assert ("gets none" in caplog.text, "no-such-agent" in caplog.text) == (True, True)
    assert len(fake.starts) == 3


@pytest.mark.parametrize("spares", [{"nobody": 1}, {"fake": -1}, {"fake": True}, ["fake"], 1])
def test_bad_spares_are_refused_at_once(spares):
    with pytest.raises(BridgeError, match=r"spares|no provider"):
        Bridge(spares=spares)


def test_the_blocking_face_keeps_them(fake, cwd):
    with sync.Bridge(spares={"fake": 1}) as bridge:
        wait_for(lambda: fake.requests("initialize"))
        bridge.create_session("fake", cwd=cwd).prompt("hi")
    assert (fake.turns[0].pid, survivors(fake)) == (fake.starts[0].pid, [])


@pytest.mark.slow
def test_serve_keeps_them(fake):
    with running("serve", "--spare", "fake=2", stdin=subprocess.PIPE) as server:
        wait_for(lambda: len(fake.requests("initialize")) == 2)
        server.communicate()
    assert (server.returncode, survivors(fake)) == (0, [])
    assert "PROVIDER=N" in cli("serve", "--spare", "fake=many", status=2).stderr
