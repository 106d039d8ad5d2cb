"""Nothing of the user's set-up reaches an agent under test."""

import hashlib
from pathlib import Path

import pytest

from acp_bridge import Bridge, McpServer, Provider, Traits
from acp_bridge.testing import rig
from acp_bridge.testing._rig import API_OF_BASE
from acp_bridge.testing._subject import Subject
from fake_providers import Fake
from tests.support import raises

pytestmark = pytest.mark.anyio

HOSTS = "ANTHROPIC_AUTH_TOKEN CLAUDE_CONFIG_DIR CODEX_API_KEY CODEX_HOME GEMINI_CLI_HOME"
HOSTS += " GOOGLE_API_KEY HTTPS_PROXY XDG_CONFIG_HOME DBUS_SESSION_BUS_ADDRESS WANTED"


def digest(value):
    return hashlib.sha256(str(value).encode()).hexdigest()


@pytest.fixture
def users(request, tmp_path, monkeypatch):
    """A provider with all that a user may have, and the fake that stands in for its CLI."""
    for name in HOSTS.split():
        monkeypatch.setenv(name, "the-users-own")
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "user-cache"))
    fake = Fake(tmp_path / "fake", f"fake-{request.param}")
    # Through a script, so that it is taken for the real CLI.
    (tmp_path / "cli.py").write_text(
        f"import os, runpy; os.environ.update({fake.env}); "
        "runpy.run_module('fake_providers', run_name='__main__')"
    )
    return fake, Provider(
        name=request.param,
        command=[fake.command[0], tmp_path / "cli.py", fake.profile, "--token", "the-users-own"],
        traits=Traits(state_paths=[str(fake.home)]),
        env={"MINE": "the-users-own"},
        inherit_env=["WANTED"],
        home=tmp_path / "user-home",
        base_url="http://the-users-own.invalid",
        auth_method="login",
        system_prompt="the-users-own",
        mcp_servers=[McpServer(name="the-users-own", command="true")],
        around_process=lambda launch: pytest.fail("the user's hook ran"),
    )


async def check_isolated(fake, provider, home, tmp_path):
    provider = provider.model_copy(update={"gateway": "off"})  # It would replace the key.
    async with Bridge(persist=False) as bridge:
        await (await bridge.create_session(provider, cwd=home.parent / "project")).prompt("hi")
    [start] = fake.starts
    assert digest("the-users-own") not in start.env.values()
    assert "the-users-own" not in f"{start.argv} {fake.received}"
    assert digest(API_OF_BASE[provider.base].key) in start.env.values()
    assert start.env["HOME"] == digest(home) != digest(Path.home())
    assert not list(tmp_path.glob("user-*"))


@pytest.mark.parametrize("users", ["claude", "codex", "gemini"], indirect=True)
async def test_a_rig_leaves_the_users_set_up_behind(users, tmp_path):
    fake, provider = users
    with rig(provider) as rigged:
        await check_isolated(fake, rigged.provider, rigged.home, tmp_path)
        assert digest(rigged.stub.url) in fake.starts[0].env.values()
    assert not rigged.home.exists()


@pytest.mark.parametrize("users", ["codex"], indirect=True)
async def test_so_does_a_scenario_but_for_where_the_cli_is(users, tmp_path, monkeypatch):
    fake, provider = users
    monkeypatch.setenv("CODEX_PATH", "/opt/codex")
    for folder in ("home", "project", "tmp"):
        (tmp_path / folder).mkdir()
    with Subject(provider).staged(tmp_path) as (staged, _):
        await check_isolated(fake, staged, tmp_path / "home", tmp_path)
    assert fake.starts[0].env["CODEX_PATH"] == digest("/opt/codex")


def test_overrides_are_laid_over_the_rig():
    with rig("claude", name="mine", env={"ANTHROPIC_API_KEY": None, "A": "b"}) as rigged:
        provider = rigged.provider
    assert (provider.name, provider.base, provider.env["A"]) == ("mine", "claude", "b")
    assert provider.env["ANTHROPIC_API_KEY"] is None
    assert provider.env["ANTHROPIC_BASE_URL"] == rigged.stub.url


def test_a_provider_without_a_stub_is_refused():
    with raises("invalid_argument", "claude, codex, gemini"), rig("fake"):
        pass
