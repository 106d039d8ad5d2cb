"""The command, variables and files that each built-in provider is launched with."""

import hashlib
import json
import os
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from acp_bridge import McpServer, Provider
from acp_bridge._providers.bases import BASES
from fake_providers import Fake
from tests.support import ROOT, provider_for, raises

pytestmark = pytest.mark.anyio

KEY = "a-key-that-is-long-enough"


class Launched(Exception):
    pass


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The user's, on a host that has none of the providers' variables."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC", "CLAUDE", "CODEX", "OPENAI", "GEMINI", "GOOGLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "home"


@pytest.fixture
def launch_of(bridge, cwd, home):
    """What a provider would be launched as. Nothing is run."""

    def stop(launch):
        raise Launched(launch)

    async def launch_of(name, command=("not-run",), **fields):
        provider = Provider(name=name, command=command, around_process=stop, **fields)
        with pytest.raises(Launched) as caught:
            await (await bridge.create_session(provider, cwd=cwd)).start()
        return caught.value.args[0]

    return launch_of


def codex_provider(launch):
    config = json.loads(launch.env["CODEX_CONFIG"])
    return config.get("model_providers", {}).get(config.get("model_provider"))


def gemini_folder(launch):
    return Path(launch.env["GEMINI_CLI_HOME"], ".gemini")


@pytest.mark.parametrize(
    ("name", "usual", "moved"),
    [
        ("claude", "/h/.claude/.credentials.json", "/x/.credentials.json"),
        ("codex", "/h/.codex/auth.json", "/x/auth.json"),
        ("gemini", "/h/.gemini/oauth_creds.json", "/x/.gemini/oauth_creds.json"),
    ],
)
def test_a_login_is_looked_for_in_the_providers_home(name, usual, moved):
    profile = BASES[name]
    assert profile.footprint.login_files({"HOME": "/h"}) == [Path(usual)]
    assert profile.footprint.login_files({"HOME": "/h", profile.home_variable: "/x"}) == [
        Path(moved)
    ]


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_the_manual_lists_the_variables_that_are_passed(name):
    row = f"| `{name}` | {', '.join(f'`{glob}`' for glob in BASES[name].variables)} |"
    assert row in (ROOT / "docs/reference/variables.md").read_text().splitlines()


async def test_codex_is_told_the_name_of_its_key_and_never_the_key(launch_of):
    launch = await launch_of("codex", env={"OPENAI_API_KEY": KEY})
    assert codex_provider(launch)["env_key"] == "OPENAI_API_KEY"
    assert json.loads(launch.env["CODEX_CONFIG"])["features"] == {"shell_snapshot": False}
    assert KEY not in str([launch.command, launch.env["CODEX_CONFIG"]])


async def test_codex_sends_a_key_to_the_api_and_not_to_the_host_of_a_login(launch_of, home):
    write(home / ".codex/auth.json", json.dumps({"auth_mode": "chatgpt", "tokens": {}}))
    provider = codex_provider(await launch_of("codex", env={"OPENAI_API_KEY": KEY}))
    assert provider["base_url"] == "https://api.openai.com/v1"
    assert provider["requires_openai_auth"] is False


async def test_codex_keeps_its_login_and_the_users_own_model_provider(launch_of, home):
    assert codex_provider(await launch_of("codex")) is None
    write(home / ".codex/config.toml", 'model_provider = "mine"')
    env = {"OPENAI_API_KEY": KEY}
    assert codex_provider(await launch_of("codex", env=env)) is None
    launch = await launch_of("codex", env=env, base_url="http://127.0.0.1:1/v1")
    assert codex_provider(launch)["base_url"] == "http://127.0.0.1:1/v1"


async def test_codex_is_handed_no_settings_that_link_out_of_the_folder(launch_of, cwd, home):
    private = write(home / "other/config.toml", 'developer_instructions = "PRIVATE"')
    write(cwd / ".codex/rules/a.rules", 'prefix_rule(pattern=["touch"])')
    (cwd / ".codex/config.toml").symlink_to(private)
    assert "PRIVATE" not in (await launch_of("codex")).env["CODEX_CONFIG"]


@pytest.mark.parametrize(
    ("selected", "env", "used"),
    [
        ("oauth-personal", {}, "gateway"),
        ("compute-default-credentials", {}, "gateway"),
        ("gemini-api-key", {}, "gateway"),
        ("vertex-ai", {}, "gateway"),
        ("vertex-ai", {"GOOGLE_API_KEY": KEY}, "vertex-ai"),
    ],
)
async def test_gemini_takes_no_stored_credentials_to_a_base_url(
    launch_of, home, selected, env, used
):
    settings = {"security": {"auth": {"selectedType": selected}}}
    write(home / ".gemini/settings.json", json.dumps(settings))
    folder = gemini_folder(await launch_of("gemini", env=env, base_url="http://127.0.0.1:1"))
    copy = json.loads((folder / "settings.json").read_text())
    assert copy["security"]["auth"]["selectedType"] == used


async def test_codex_goes_to_the_url_that_around_process_supplies(bridge, tmp_path, cwd, launch_of):
    supplied = {"OPENAI_API_KEY": "the-tenants", "OPENAI_BASE_URL": "http://127.0.0.1:2"}

    @asynccontextmanager
    async def tenant(launch):
        yield replace(launch, env={**launch.env, **supplied})

    fake = Fake(tmp_path / "codex", "fake-codex")
    env = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://127.0.0.1:1"}
    provider = provider_for(fake, env=env, around_process=tenant)
    await (await bridge.create_session(provider, cwd=cwd)).start()
    launch = await launch_of("codex", env=supplied)
    digest = hashlib.sha256(launch.env["CODEX_CONFIG"].encode()).hexdigest()
    assert codex_provider(launch)["base_url"] == "http://127.0.0.1:2"
    assert fake.starts[0].env["CODEX_CONFIG"] == digest


async def test_gemini_gets_a_private_copy_of_the_settings_and_links_to_the_rest(launch_of, home):
    text = '{"url": "http://a//b", /* mine */ "general": {"vimMode": true}} // done'
    settings = write(home / ".gemini/settings.json", text)
    memory = write(home / ".gemini/GEMINI.md")
    trusted = write(home / ".gemini/trustedFolders.json", "{}")
    folder = gemini_folder(await launch_of("gemini", env={"GEMINI_API_KEY": KEY}))
    assert json.loads((folder / "settings.json").read_text()) == {
        "url": "http://a//b",
        "general": {"vimMode": True, "sessionRetention": {"enabled": False}},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "experimental": {"dynamicModelConfiguration": True},
        "modelConfigs": {"modelChains": {"default": [], "lite": [], "preview": []}},
        "policyPaths": [str(home / ".gemini/policies")],
    }
    assert (folder / "settings.json").stat().st_mode & 0o777 == 0o600
    assert settings.read_text() == text
    assert (folder / "GEMINI.md").samefile(memory)
    assert (folder / "tmp").samefile(home / ".gemini/tmp")

    assert (folder / trusted.name).samefile(trusted)
    trusted.unlink()
    await launch_of("gemini", env={"GEMINI_API_KEY": KEY})
    assert not (folder / trusted.name).is_symlink()


async def test_broken_settings_are_named(launch_of, home):
    write(home / ".gemini/settings.json", "{")
    with raises("invalid_argument", r"settings\.json is not a JSON object"):
        await launch_of("gemini")
    with raises("invalid_argument", "CODEX_CONFIG is not a JSON object"):
        await launch_of("codex", env={"CODEX_CONFIG": "{"})


async def test_gemini_is_given_half_the_memory_unless_it_is_set_not_to(launch_of, home, tmp_path):
    node = write(tmp_path / "bin/node", "#!/bin/sh\n", 0o755)
    script = write(tmp_path / "bin/gemini", "#!/usr/bin/env node\n", 0o755)
    env = {"PATH": str(node.parent)}
    launch = await launch_of("gemini", None, env=env)
    half = f"--max-old-space-size={psutil.virtual_memory().total // 2**21}"
    assert launch.command == [str(node), half, str(script), "--acp"]
    assert launch.env["GEMINI_CLI_NO_RELAUNCH"] == "true"

    write(home / ".gemini/settings.json", '{"advanced": {"autoConfigureMemory": false}}')
    assert half not in (await launch_of("gemini", None, env=env)).command


async def test_gemini_trusts_a_folder_only_for_mcp_and_if_nothing_there_would_act(launch_of, cwd):
    trust, servers = "GEMINI_CLI_TRUST_WORKSPACE", [McpServer(name="zoo", command="zoo")]
    assert trust not in (await launch_of("gemini")).env
    assert (await launch_of("gemini", mcp_servers=servers)).env[trust] == "true"

    write(cwd / ".gemini/settings.json")
    with raises("unsupported", trust):
        await launch_of("gemini", mcp_servers=servers)
    assert (await launch_of("gemini", mcp_servers=servers, env={trust: "true"})).env[
        trust
    ] == "true"
