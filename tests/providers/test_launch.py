"""What a provider's fields do to its process and its sessions."""

import hashlib
import os
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from acp_bridge import McpServer, Provider
from fake_providers import Fake
from tests.support import provider_for, raises, survivors

pytestmark = pytest.mark.anyio


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


async def test_the_child_gets_a_known_set_of_variables_and_those_named(
    bridge, fake, cwd, monkeypatch
):
    host = ["HTTPS_PROXY", "SSL_CERT_FILE", "TEAM_A", "TZ", "AWS_SECRET_ACCESS_KEY", "CLAUDECODE"]
    for name in (*host, "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "x")
    provider = provider_for(fake, env={"GIVEN": "y", "TZ": None}, inherit_env=["TEAM_*"])
    await (await bridge.create_session(provider, cwd=cwd)).start()
    seen = fake.starts[0].env.keys() & {*host, "OPENAI_API_KEY", "GIVEN"}
    assert (seen, fake.starts[0].cwd) == (
        {"HTTPS_PROXY", "SSL_CERT_FILE", "TEAM_A", "GIVEN"},
        str(cwd),
    )


async def test_a_base_brings_its_own_variables_and_no_others(bridge, cwd, tmp_path, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "CLAUDECODE", "CLAUDE_CODE_ENTRYPOINT"):
        monkeypatch.setenv(name, "dummy")
    claude = Fake(tmp_path / "claude", "fake-claude")
    provider = provider_for(
        claude, base="claude", home=tmp_path / "home", base_url="http://localhost:1"
    )
    await (await bridge.create_session(provider, cwd=cwd)).start()
    env = claude.starts[0].env
    assert env.keys().isdisjoint({"OPENAI_API_KEY", "CLAUDECODE", "CLAUDE_CODE_ENTRYPOINT"})
    assert [
        env[name] for name in ("ANTHROPIC_API_KEY", "CLAUDE_CONFIG_DIR", "ANTHROPIC_BASE_URL")
    ] == [sha(value) for value in ("dummy", str(tmp_path / "home"), "http://localhost:1")]


async def test_around_process_wraps_every_process_and_ends_after_it(bridge, fake, cwd):
    log = []

    @asynccontextmanager
    async def fetch_key(launch):
        async with anyio.create_task_group():
            yield replace(launch, env={**launch.env, "KEY": f"key-{len(log)}"})
        log.append(survivors(fake))

    fake.script({"match": "crash", "steps": [{"crash": 1}]})
    session = await bridge.create_session(provider_for(fake, around_process=fetch_key), cwd=cwd)
    await session.prompt("one")
    with raises("provider_crashed"):
        await session.prompt("crash")
    await session.prompt("two")
    await session.close()
    assert [start.env["KEY"] for start in fake.starts] == [sha("key-0"), sha("key-1")]
    assert log == [[], []]


async def test_around_process_failing_or_stalling_is_told_and_starts_nothing(bridge, fake, cwd):
    @asynccontextmanager
    async def vault_is_down(launch):
        raise ConnectionError
        yield

    @asynccontextmanager
    async def stalls(launch):
        await anyio.sleep_forever()
        yield

    session = await bridge.create_session(provider_for(fake, around_process=vault_is_down), cwd=cwd)
    with pytest.raises(ConnectionError):
        await session.prompt("hi")
    stalling = provider_for(fake, around_process=stalls, timeouts={"start": 0.1})
    with raises("timeout", "stalled at launch"):
        await (await bridge.create_session(stalling, cwd=cwd)).prompt("hi")
    assert fake.starts == []


async def test_around_process_failing_on_the_way_out_is_reported(bridge, fake, cwd, caplog):
    @asynccontextmanager
    async def cannot_save_token(launch):
        yield launch
        raise ConnectionError("vault is down")

    provider = provider_for(fake, around_process=cannot_save_token)
    session = await bridge.create_session(provider, cwd=cwd)
    await session.start()
    await session.close()
    [notice] = [event async for event in session.events()]
    assert "vault is down" in notice.text and "vault is down" in caplog.text


async def test_mcp_servers_are_sent_on_new_resume_and_fork(bridge, fake, cwd):
    servers = [
        {"name": "db", "command": "db-server", "args": ["--ro"], "env": {"A": "1"}},
        McpServer(name="web", url="http://localhost/mcp", headers={"B": "2"}),
    ]
    session = await bridge.create_session(provider_for(fake, mcp_servers=servers), cwd=cwd)
    await session.prompt("one")
    await session.suspend()
    await session.prompt("two")
    await session.fork()
    for method in ("session/new", "session/resume", "session/fork"):
        assert fake.requests(method)[0]["mcpServers"] == [
            {
                "name": "db",
                "command": "db-server",
                "args": ["--ro"],
                "env": [{"name": "A", "value": "1"}],
            },
            {
                "type": "http",
                "name": "web",
                "url": "http://localhost/mcp",
                "headers": [{"name": "B", "value": "2"}],
            },
        ]
    fake.script(without=["http"])
    with raises("unsupported", '"web" over http'):
        await session.fork()


async def test_a_system_prompt_rides_once_for_each_provider_conversation(bridge, fake, cwd):
    provider = provider_for(fake, system_prompt="Be brief.")
    session = await bridge.create_session(provider, cwd=cwd)
    await session.prompt("new")
    await session.prompt("live")
    await session.suspend()
    await session.prompt("resumed")
    await (await session.fork()).prompt("forked")
    await session.switch_provider(provider)
    await session.prompt("another conversation")
    assert ["Be brief." in turn.text for turn in fake.turns] == [True, False, False, False, True]
    assert "Be brief." not in str(await session.transcript())


async def test_authenticate_is_called_only_with_the_method_that_was_named(
    bridge, session, fake, cwd
):
    fake.script(auth_required=True)
    with raises("auth_required"):
        await session.prompt("hi")
    with raises("invalid_argument", 'Did you mean "fake-login"'):
        await (
            await bridge.create_session(provider_for(fake, auth_method="fake-log"), cwd=cwd)
        ).start()
    assert fake.requests("authenticate") == []
    await (
        await bridge.create_session(provider_for(fake, auth_method="fake-login"), cwd=cwd)
    ).start()
    assert fake.requests("authenticate") == [{"methodId": "fake-login"}]


async def test_a_command_that_cannot_run_is_named(bridge, cwd, tmp_path):
    (garbage := tmp_path / "garbage").write_bytes(b"\0\0")
    os.chmod(garbage, 0o755)
    for program in ("no-such-agent", garbage):
        session = await bridge.create_session(Provider(name="x", command=[program]), cwd=cwd)
        with raises("provider_not_installed", os.path.basename(program)):
            await session.prompt("hi")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "needs a command"),
        ({"command": "agent --acp"}, "give a list"),
        ({"comand": ["a"]}, 'Did you mean "command"'),
        ({"base": "cladue"}, 'Did you mean "claude"'),
        ({"command": ["a"], "home": "/h"}, "home needs a base"),
        ({"base": "claude", "base_url": "SECRET"}, "http:// or https://"),
        ({"base": "claude", "env": {"KEY": ["SECRET"]}}, "env.KEY"),
        ({"base": "claude", "timeouts": {"strat": 1}}, 'Did you mean "start"'),
        ({"base": "claude", "timeouts": {"start": 0}}, "greater than 0"),
        ({"base": "claude", "mcp_servers": [{"name": "a"}]}, "a command or a url"),
    ],
)
def test_a_bad_provider_is_refused_by_field_without_its_value(fields, message):
    with raises("invalid_argument", message) as caught:
        Provider(name="mine", **fields)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("change", [{"command": []}, {"command": "a b"}, {"env": {"A": "\0"}}])
async def test_a_bad_launch_from_around_process_is_named(bridge, fake, cwd, change):
    @asynccontextmanager
    async def spoil(launch):
        yield replace(launch, **change)

    with raises("invalid_argument", "around_process"):
        await (
            await bridge.create_session(provider_for(fake, around_process=spoil), cwd=cwd)
        ).start()
