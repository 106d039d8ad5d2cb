"""A login goes to no address of the caller's unasked, and a cloud's credentials to no tool."""

import base64
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from acp_bridge import BridgeError
from conformance.real import ANSWER, KEY_VARIABLE, session_on
from conformance.test_real_login import (
    FILES,
    NEVER,
    OFFLINE,
    TOKEN,
    changed,
    google,  # noqa: F401
    read,
    write,
)
from fake_providers.stubs import Shell

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(240)]


@pytest.fixture
def offline(google):  # noqa: F811
    """Variables that end whatever else a logged-in CLI would call at a mock."""
    return google.env | OFFLINE


def supplying(variables):
    @asynccontextmanager
    async def supply(launch):
        yield replace(launch, env={**variables, **launch.env})

    return supply


def sent(stub):
    return str([request.headers for request in stub.requests])


@pytest.mark.parametrize("gateway", ["off", "observe"])
async def test_a_keyless_server_works_and_never_sees_the_login(current_cli, offline, gateway):
    name = current_cli.name
    with current_cli.rig(env=offline | {KEY_VARIABLE[name]: None}, gateway=gateway) as rig:
        write(rig.home, FILES[name])
        async with session_on(rig, changed(rig.provider, base_url=rig.stub.url)) as session:
            assert (await session.prompt("Remember the walrus.")).text == ANSWER
            await session.suspend()
            await session.prompt("Which was it?")
        assert "walrus" in rig.stub.turns[-1].text
        assert TOKEN not in sent(rig.stub)
        assert read(rig.home, FILES[name]) == FILES[name]


async def test_the_login_goes_to_the_address_when_the_caller_says_so(current_cli, offline):
    name = current_cli.name
    with current_cli.rig(env=offline, auth_method="login") as rig:
        write(rig.home, FILES[name])
        url = offline["CODE_ASSIST_ENDPOINT"] if name == "gemini" else rig.stub.url
        provider = changed(rig.provider, {"CODE_ASSIST_ENDPOINT": rig.stub.url}, base_url=url)
        async with session_on(rig, provider) as session:
            text = (await session.prompt("hi")).text
        if name == "gemini":  # the mock answers only to the login's token
            assert text == "Hello from Google."
        else:
            assert [turn.key for turn in rig.stub.turns] == [TOKEN]


async def test_a_key_from_around_process_takes_the_place_of_none(current_cli, offline):
    variable = KEY_VARIABLE[current_cli.name]
    supply = supplying({variable: "a-key-that-came-late"})
    with current_cli.rig(env=offline | {variable: None}, around_process=supply) as rig:
        write(rig.home, FILES[current_cli.name])
        async with session_on(rig, changed(rig.provider, base_url=rig.stub.url)) as session:
            await session.prompt("hi")
        assert [turn.key for turn in rig.stub.turns] == ["a-key-that-came-late"]


@pytest.mark.parametrize(
    ("name", "variable"), [("claude", "ANTHROPIC_BASE_URL"), ("codex", "OPENAI_BASE_URL")]
)
async def test_an_address_from_around_process_gets_no_login(find_cli, offline, name, variable):
    with find_cli(name).rig(env=offline | {KEY_VARIABLE[name]: None, variable: None}) as rig:
        write(rig.home, FILES[name])
        provider = changed(rig.provider, around_process=supplying({variable: rig.stub.url}))
        async with session_on(rig, provider) as session:
            assert (await session.prompt("hi")).text == ANSWER
        assert TOKEN not in sent(rig.stub)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"env": {"CLAUDE_CODE_OAUTH_TOKEN": TOKEN, "ANTHROPIC_API_KEY": ""}}, None),
        ({"env": {"ANTHROPIC_API_KEY": "of-the-settings"}}, "of-the-settings"),
        ({"apiKeyHelper": "echo of-the-helper"}, "of-the-helper"),
    ],
)
async def test_claudes_own_key_still_goes_but_no_token_of_a_login(
    find_cli, offline, monkeypatch, settings, key
):
    with find_cli("claude").rig(env=offline | {"ANTHROPIC_API_KEY": None}) as rig:
        monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", TOKEN)
        write(rig.home, FILES["claude"] | {".claude/settings.json": json.dumps(settings)})
        async with session_on(rig) as session:
            assert (await session.prompt("hi")).text == ANSWER
        assert TOKEN not in sent(rig.stub)
        if key:
            assert rig.stub.turns[0].key == key


async def test_a_chatgpt_login_stays_at_home_and_its_conversation_goes_on(find_cli, offline):
    claims = {"exp": NEVER, "https://api.openai.com/auth": {"chatgpt_account_id": "account"}}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.x"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "r", "account_id": "a"}
    login = {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
    with find_cli("codex").rig(env=offline) as rig, type(rig.stub)() as local:
        config = f'chatgpt_base_url = "{rig.stub.url}"\n'
        write(rig.home, {".codex/auth.json": json.dumps(login), ".codex/config.toml": config})
        async with session_on(rig, changed(rig.provider, auth_method="login")) as session:
            await session.prompt("Remember the walrus.")
            its_id = session.snapshot().provider_session_id
        keyless = changed(rig.provider, {"OPENAI_API_KEY": None}, base_url=local.url)
        async with session_on(rig, keyless, adopt=its_id) as session:
            await session.prompt("Which was it?")
        assert "walrus" in local.turns[-1].text
        assert token in sent(rig.stub)
        assert token not in sent(local)


async def test_a_clouds_credentials_reach_the_shell_only_if_they_are_passed_on(
    current_cli, monkeypatch
):
    given = {
        "AWS_SECRET_ACCESS_KEY": "hidden-aws",
        "AZURE_CLIENT_SECRET": "hidden-azure",
        "GOOGLE_APPLICATION_CREDENTIALS": "hidden-google",
        "AWS_REGION": "a-region",
    }
    supply = supplying({"AWS_SESSION_TOKEN": "hidden-late"})
    monkeypatch.setenv("AZURE_STORAGE_KEY", "passed-on")
    with current_cli.rig(env=given, around_process=supply, inherit_env=["AZURE_STORAGE_*"]) as rig:
        rig.stub.script(Shell("env > env.txt"))
        async with session_on(rig, permissions="all") as session:
            await session.prompt("Look around.")
        shown = (rig.cwd / "env.txt").read_text()
    assert "hidden-" not in shown
    assert {"AZURE_STORAGE_KEY=passed-on", "AWS_REGION=a-region"} <= set(shown.splitlines())


async def test_claude_runs_the_callers_env_file_and_still_hides_the_key(find_cli, tmp_path):
    write(tmp_path, {"mine.sh": "export MINE=yes\n"})
    env = {"CLAUDE_ENV_FILE": str(tmp_path / "mine.sh"), "AWS_SESSION_TOKEN": "hidden-aws"}
    with find_cli("claude").rig(env=env) as rig:
        rig.stub.script(Shell("env > env.txt"))
        async with session_on(rig, permissions="all") as session:
            await session.prompt("Look around.")
        shown = (rig.cwd / "env.txt").read_text()
    assert "MINE=yes" in shown
    assert "hidden-" not in shown
    assert rig.key not in shown


async def test_claude_does_not_fall_back_on_its_login_when_its_helper_fails(find_cli, offline):
    with find_cli("claude").rig(env=offline | {"ANTHROPIC_API_KEY": None}) as rig:
        write(rig.home, FILES["claude"] | {".claude/settings.json": '{"apiKeyHelper": "false"}'})
        async with session_on(rig) as session:
            with suppress(BridgeError):
                await session.prompt("hi")
        assert rig.stub.requests
        assert TOKEN not in sent(rig.stub)
