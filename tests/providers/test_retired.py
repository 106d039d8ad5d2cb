"""A CLI that is too old is never used, and a session that was begun on one goes on."""

import json
import os
import shlex

import pytest

from acp_bridge import Bridge, Provider, Snapshot
from acp_bridge._providers.bases import BASES
from fake_providers import Fake
from tests.cli_support import config_file, json_lines
from tests.support import raises

pytestmark = pytest.mark.anyio

# What the last release of each retired adapter is called on npm, and what it says of itself.
RETIRED = {
    "claude": ("@agentclientprotocol/claude-agent-acp", "0.62.0"),
    "codex": ("@zed-industries/codex-acp", "0.16.0"),
}
each_retired = pytest.mark.parametrize("name", RETIRED)


def program(path, fake):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nFAKE_PROVIDER_HOME={fake.home} exec {shlex.join(fake.command)}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def retired(name, tmp_path, monkeypatch):
    """It is on PATH, as a wrapper script that does not show its version."""
    fake, (package, version) = Fake(tmp_path / "retired", f"fake-{name}"), RETIRED[name]
    said = {"agentInfo": {"name": package.removeprefix("@zed-industries/"), "version": version}}
    fake.script({"on": "initialize", "steps": [{"reply": said}]})
    program(tmp_path / "bin" / BASES[name].package.executable, fake)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    return fake


@pytest.fixture
def from_npm(name, retired, tmp_path):
    """It has a package.json, as after `npm install -g`."""
    package, version = RETIRED[name]
    executable = BASES[name].package.executable
    manifest = {"name": package, "version": version, "bin": {executable: executable}}
    (tmp_path / "bin/package.json").write_text(json.dumps(manifest))
    return tmp_path / "bin" / executable


@pytest.fixture
def pinned(name, tmp_path):
    """The bridge's own copy, in its cache."""
    fake, package = Fake(tmp_path / "pinned", f"fake-{name}"), BASES[name].package
    prefix = f"{package.name[1:].replace('/', '-')}-{package.version}"
    program(tmp_path / "cache/npm" / prefix / "node_modules/.bin" / package.executable, fake)
    return fake


async def first_turn(cwd, name, **fields):
    async with Bridge(install=False, persist=False) as bridge:
        provider = Provider(name=name, sandbox=False, **fields)
        return await (await bridge.create_session(provider, cwd=cwd)).prompt("hi")


@each_retired
async def test_one_on_path_is_passed_over_unstarted(name, retired, from_npm, pinned, cwd):
    [notice] = (await first_turn(cwd, name)).notices
    assert f"{from_npm} is version {RETIRED[name][1]}" in notice.text
    assert f"npm install -g {BASES[name].package.name}@" in notice.text
    assert (retired.starts, len(pinned.turns)) == ([], 1)


@each_retired
async def test_one_behind_a_wrapper_is_started_once_to_find_that_out(name, retired, pinned, cwd):
    for _ in range(2):
        [notice] = (await first_turn(cwd, name)).notices
        assert f"is version {RETIRED[name][1]}" in notice.text
    assert (len(retired.starts), retired.requests("session/new"), len(pinned.turns)) == (1, [], 2)


@pytest.mark.parametrize("name", ["codex"])
async def test_with_installing_turned_off_the_error_names_the_old_one(name, from_npm, cwd):
    with raises("provider_not_installed", "0.16.0.*npm uninstall -g @zed-industries/codex-acp &&"):
        await first_turn(cwd, name)


@each_retired
@pytest.mark.parametrize("has_manifest", [True, False])
async def test_one_given_as_the_command_is_unsupported(
    name, retired, from_npm, pinned, cwd, has_manifest
):
    if not has_manifest:
        from_npm.with_name("package.json").unlink()
    with raises("unsupported", f"needs {BASES[name].package.oldest} or later.*npm install -g"):
        await first_turn(cwd, name, command=[str(from_npm)])
    assert (retired.requests("session/new"), pinned.starts) == ([], [])
    assert len(retired.starts) == (0 if has_manifest else 1)


@pytest.mark.parametrize(
    ("said", "refusal"),
    [
        ({"name": "my-own-build", "version": "0.1.0"}, None),
        ({"name": "@agentclientprotocol/codex-acp", "version": "1.10.0"}, "NODE_OPTIONS"),
    ],
)
@pytest.mark.parametrize("name", ["codex"])
async def test_a_build_of_ones_own_runs_but_an_unmended_codex_does_not(
    name, retired, cwd, said, refusal
):
    retired.script({"on": "initialize", "steps": [{"reply": {"agentInfo": said}}]})
    if refusal:
        with raises("unsupported", refusal):
            await first_turn(cwd, name)
    else:
        await first_turn(cwd, name)
    assert len(retired.turns) == (0 if refusal else 1)


@pytest.mark.parametrize("name", ["claude"])
def test_doctor_and_providers_say_which_one_would_run(name, from_npm, tmp_path, request):
    env = {key: os.environ[key] for key in ("PATH", "HOME", "ACP_BRIDGE_CACHE_DIR")}
    env |= {"ANTHROPIC_API_KEY": "dummy", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    config_file(tmp_path, f'[providers.old]\nbase = "claude"\ncommand = ["{from_npm}"]\n')

    def installed():
        return {line["name"] for line in json_lines("providers", env=env) if line["installed"]}

    assert not installed() & {"claude", "old"}
    request.getfixturevalue("pinned")
    assert installed() & {"claude", "old"} == {"claude"}
    passed_over, used, *_ = json_lines("doctor", "claude", env=env)
    assert (passed_over["status"], "passed over" in passed_over["detail"]) == ("warning", True)
    assert used["detail"].endswith("in the cache")
    found = {line["check"]: line for line in json_lines("doctor", "old", env=env, status=5)}
    assert found["version"]["status"] == "problem"
    assert "npm install -g" in found["version"]["fix"]


@pytest.mark.parametrize(
    ("name", "model", "mode", "runs"),
    [
        ("claude", "sonnet[1m]", "plan", ("claude-sonnet-5-5", "plan")),
        ("codex", "gpt-5.5", "auto", ("gpt-5.5", "workspace-write")),
    ],
)
async def test_a_session_begun_on_one_goes_on(name, from_npm, pinned, cwd, model, mode, runs):
    """Nothing in its record is tied to that version but the ids of its choices."""
    provider = Provider(name=name, sandbox=False)
    async with Bridge(install=False, persist=False) as bridge:
        session = await bridge.create_session(provider, cwd=cwd)
        await session.prompt("Remember the walrus.")
        stored = session.snapshot().model_dump(mode="json")
    stored |= {"model": model, "config_options": {"mode": mode}}
    async with Bridge(install=False, persist=False) as bridge:
        session = await bridge.restore_session(Snapshot.model_validate(stored), provider=provider)
        await session.prompt("What was it?")
    first, second = pinned.turns
    assert (second.session_id, second.history[0]) == (first.session_id, "Remember the walrus.")
    assert (second.model, second.mode) == runs
