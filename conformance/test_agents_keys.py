"""Where the credentials of opencode, copilot, qwen and kimi go."""

import json

import pytest

from acp_bridge._providers.bases import BASES
from acp_bridge.testing._rig import DUMMY_KEY
from conformance.real import ANSWER, session_on
from conformance.test_agents import kimi_settings, opencode_settings, qwen_settings, write
from fake_providers.stubs import Shell

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

SECRET = "dummy-secret-of-the-users"
CREDENTIALS = {
    "opencode": {
        "OPENCODE_AUTH_CONTENT": json.dumps({"groq": {"type": "api", "key": SECRET}}),
        "OPENCODE_SERVER_PASSWORD": SECRET,
        "GROQ_API_KEY": SECRET,
    },
    "copilot": {
        "COPILOT_PROVIDER_BEARER_TOKEN": DUMMY_KEY,
        **dict.fromkeys(("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"), f"gho_{SECRET}"),
    },
    "qwen": {"DASHSCOPE_API_KEY": SECRET},
    "kimi": {"KIMI_WEB_SEARCH_API_KEY": SECRET},
}


async def shell_variables(rig):
    rig.stub.script(Shell(f"env > {rig.cwd}/variables"))
    async with session_on(rig, permissions="all") as session:
        await session.prompt("Show your variables.")
    assert {sent.key for sent in rig.stub.requests} == {rig.key}
    return (rig.cwd / "variables").read_text()


async def test_its_shell_has_none_of_its_credentials(other_cli):
    env = {**CREDENTIALS[other_cli.name], "TOOL_TOKEN": "for-tools"}
    with other_cli.rig(gateway="off", env=env) as rig:
        variables = await shell_variables(rig)
    assert "TOOL_TOKEN=for-tools" in variables
    assert rig.key not in variables
    assert SECRET not in variables


async def test_its_shell_has_a_credential_that_the_caller_passed_on(other_cli):
    env = CREDENTIALS[other_cli.name]
    name = list(env)[-1]
    with other_cli.rig(gateway="off", env=env, inherit_env=[f"{name[:-1]}*"]) as rig:
        variables = await shell_variables(rig)
    assert [line for line in variables.splitlines() if SECRET in line] == [f"{name}={env[name]}"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("opencode", opencode_settings), ("qwen", qwen_settings), ("kimi", kimi_settings)],
)
async def test_its_shell_lacks_a_key_that_the_users_settings_name(find_cli, name, settings):
    profile = BASES[name]
    env = dict.fromkeys([profile.base_url_variable, *profile.key_variables, "OPENAI_MODEL"])
    if name != "qwen":  # Qwen's settings hold the variable's value as well.
        env["MINE"] = DUMMY_KEY
    with find_cli(name).rig(gateway="off", env=env) as rig:
        path, text = settings(rig.stub.url, "{env:MINE}" if name == "opencode" else rig.key)
        write(rig.home, {path: text.replace(f'api_key = "{rig.key}"', 'api_key_env = "MINE"')})
        assert rig.key not in await shell_variables(rig)


async def test_opencode_keeps_the_users_shell_and_hides_the_key_there(find_cli, tmp_path):
    shell = tmp_path / "sh"
    shell.write_text('#!/bin/sh\nMY_SHELL=ran exec /bin/sh "$@"\n')
    shell.chmod(0o700)
    with find_cli("opencode").rig(gateway="off") as rig:
        write(rig.home, {".config/opencode/opencode.json": json.dumps({"shell": str(shell)})})
        variables = await shell_variables(rig)
    assert "MY_SHELL=ran" in variables
    assert rig.key not in variables


QWEN_SETTINGS = {
    "$version": 4,
    "privacy": {"usageStatisticsEnabled": False},
    "security": {"auth": {"selectedType": "openai", "apiKey": SECRET}},
    "env": {"OPENAI_API_KEY": SECRET},
    "model": {"generationConfig": {"customHeaders": {"X-Api-Key": SECRET}}},
}
ELSEWHERE = "http://127.0.0.1:1/v1"
STORED = {
    "opencode": {
        ".local/share/opencode/auth.json": json.dumps(
            {vendor: {"type": "api", "key": SECRET} for vendor in ("opencode", "endpoint")}
        )
    },
    "copilot": {
        ".copilot/config.json": json.dumps(
            {
                "lastLoggedInUser": {"host": "https://github.com", "login": "someone"},
                "loggedInUsers": [{"host": "https://github.com", "login": "someone"}],
                "copilotTokens": {"https://github.com:someone": f"gho_{SECRET}"},
            }
        )
    },
    "qwen": {
        ".qwen/settings.json": json.dumps(QWEN_SETTINGS),
        ".qwen/.env": f"OPENAI_API_KEY={SECRET}",
    },
    "kimi": dict([kimi_settings(ELSEWHERE, SECRET)]),
}


@pytest.mark.parametrize("gateway", ["off", "observe"])
async def test_a_base_url_with_no_key_works_and_gets_no_stored_credential(other_cli, gateway):
    env = {**CREDENTIALS[other_cli.name], **dict.fromkeys(BASES[other_cli.name].key_variables)}
    env.pop("OPENCODE_AUTH_CONTENT", None)  # it would take the place of the stored logins
    with other_cli.rig(gateway=gateway, env=env) as rig:
        write(rig.home, STORED[other_cli.name])
        async with session_on(rig, model="stub-b") as session:
            assert (await session.prompt("Hello.")).text == ANSWER
        assert SECRET not in str([(dict(sent.headers), sent.body) for sent in rig.stub.requests])


async def test_qwen_sends_its_stored_key_to_a_base_url_when_told_to(find_cli):
    with find_cli("qwen").rig(auth_method="login") as rig:
        write(rig.home, STORED["qwen"])
        async with session_on(rig) as session:
            await session.prompt("Hello.")
        assert {sent.key for sent in rig.stub.requests} == {SECRET}
