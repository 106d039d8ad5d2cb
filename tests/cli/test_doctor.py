"""`doctor` on made-up installs, in an environment that has nothing of this machine's."""

import json

import pytest

from acp_bridge._providers.bases import BASES
from tests.cli_support import cli, config_file, json_lines

PINNED = BASES["claude"].package


@pytest.fixture
def env(tmp_path):
    (tmp_path / "bin").mkdir()
    config = str(tmp_path / "config")
    return {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path), "XDG_CONFIG_HOME": config}


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def install(tmp_path, *, node, version=None):
    """A Node that logs its arguments, and perhaps a claude that would run on it."""
    program(tmp_path / "bin/node", f'#!/bin/sh\necho "$@" >> {tmp_path}/ran\necho v{node}')
    program(tmp_path / "bin/npm", f"#!/bin/sh\necho npm >> {tmp_path}/ran")
    if version:
        program(script := tmp_path / "package/main.js", "#!/usr/bin/env node\n")
        manifest = {"name": PINNED.name, "version": version, "engines": {"node": ">=22"}}
        manifest["bin"] = {PINNED.executable: "main.js"}
        script.with_name("package.json").write_text(json.dumps(manifest))
        (tmp_path / "bin" / PINNED.executable).symlink_to(script)


def findings(*arguments, **options):
    return {line["check"]: line for line in json_lines("doctor", *arguments, **options)}


def test_a_bare_machine_gets_a_fix_for_each_problem(env):
    found = json_lines("doctor", env=env, status=5)
    assert [(line["provider"], line["check"], line["status"]) for line in found] == [
        (name, check, "problem")
        for name in ("claude", "codex", "gemini")
        for check in ("node", "cli", "login")
    ]
    assert "nodejs.org" in found[0]["fix"]
    assert f"npm install -g {PINNED.name}@{PINNED.version}" in found[1]["fix"]
    assert "ANTHROPIC_API_KEY" in found[2]["fix"]


def test_a_sound_install_passes_and_its_key_is_not_shown(env, tmp_path):
    install(tmp_path, node="24.1.0", version=PINNED.version)
    shown = cli("doctor", "claude", env=env | {"ANTHROPIC_API_KEY": "dummy-secret"}).stdout
    assert [line.split(maxsplit=2) for line in shown.splitlines()[-5:-1]] == [
        ["ok", "node", f"24.1.0 at {tmp_path}/bin/node"],
        ["ok", "cli", f"{tmp_path}/bin/{PINNED.executable}, on PATH"],
        ["ok", "version", f"{PINNED.version}, the pinned version"],
        ["ok", "login", "ANTHROPIC_API_KEY is set"],
    ]
    assert "dummy-secret" not in shown
    assert (tmp_path / "ran").read_text() == "--version\n"


def test_an_old_node_is_a_problem_and_another_version_a_warning(env, tmp_path):
    install(tmp_path, node="20.0.0", version="9.0.0")
    found = findings("claude", env=env, status=5)
    assert (found["node"]["status"], found["version"]["status"]) == ("problem", "warning")
    assert "22 or later" in found["node"]["detail"]
    assert found["version"]["detail"] == f"9.0.0; the pinned version is {PINNED.version}"


@pytest.mark.slow
def test_a_missing_cli_is_a_problem_only_if_it_cannot_be_installed(env, tmp_path):
    install(tmp_path, node="24.1.0")
    env["CLAUDE_CODE_OAUTH_TOKEN"] = "dummy"
    assert findings("claude", env=env)["cli"]["status"] == "warning"
    assert findings("claude", "--no-install", env=env, status=5)["cli"]["status"] == "problem"
    assert "npm" not in (tmp_path / "ran").read_text()


@pytest.mark.slow
def test_the_login_is_looked_for_where_and_how_the_config_says(env, tmp_path):
    install(tmp_path, node="24.1.0", version=PINNED.version)
    program(login := tmp_path / "work/.credentials.json", "{}")
    table = '[providers.work]\nbase = "claude"\nhome = "~/work"\n'
    config_file(tmp_path, table)
    assert findings("work", env=env)["login"]["detail"] == f"{login} exists"
    config_file(tmp_path, f'{table}auth_method = "api-key"')
    assert findings("work", env=env, status=5)["login"]["status"] == "problem"


def test_a_command_that_is_not_there_is_a_problem(env, tmp_path):
    config_file(tmp_path, '[providers.mine]\ncommand = ["absent", "--api-key=dummy-secret"]')
    shown = cli("doctor", "mine", env=env, status=5).stdout
    assert '"absent" was not found' in shown
    assert "dummy-secret" not in shown


@pytest.mark.slow
def test_run_tells_of_an_install_unless_that_is_forbidden(env, tmp_path):
    install(tmp_path, node="24.1.0")  # whose npm installs nothing
    assert "turned off" in cli("run", "claude", "hi", "--no-install", env=env, status=5).stderr
    assert not (tmp_path / "ran").exists()
    said = cli("run", "claude", "hi", env=env, status=5).stderr
    assert said.startswith(f"Installing {PINNED.name}@{PINNED.version}")
    assert "`acp-bridge doctor`" in said


@pytest.mark.slow
def test_providers_says_which_are_installed_and_logged_in(tmp_path):
    (tools := tmp_path / "bin").mkdir()
    (tools / "kimi").touch(0o755)
    config_file(tmp_path, '[providers.mine]\ncommand = ["nowhere"]')
    places = {"HOME": tmp_path, "PATH": tools, "ACP_BRIDGE_CACHE_DIR": tmp_path / "cache"}
    env = {name: str(path) for name, path in places.items()}
    env |= {"XDG_CONFIG_HOME": str(tmp_path / "config"), "KIMI_MODEL_API_KEY": "a-secret"}
    env["OPENAI_API_KEY"] = "a-secret"  # which qwen would take, if it were installed
    entries = json_lines("providers", "--all", env=env)
    listed = {entry["name"]: (entry["installed"], entry["logged_in"]) for entry in entries}
    assert (listed["kimi"], listed["qwen"]) == ((True, True), (False, None))
    assert (listed["fake"], listed["mine"]) == ((True, None), (False, None))
    table = cli("providers", env=env).stdout
    assert ["kimi", "kimi", "yes", "yes"] in map(str.split, table.splitlines())
    assert ["qwen", "qwen", "no", "-"] in map(str.split, table.splitlines())
    checked = {finding["provider"] for finding in json_lines("doctor", env=env, status=5)}
    assert checked == {"claude", "codex", "gemini", "kimi", "mine"}


def test_providers_lists_a_fake_only_if_asked_or_if_the_config_file_defines_it(env, tmp_path):
    def fakes(*flags):
        entries = json_lines("providers", *flags, env=env)
        return {entry["name"] for entry in entries if entry["base"].startswith("fake")}

    assert fakes() == set()
    config_file(tmp_path, '[providers.fake-codex]\n[providers.mine]\nbase = "fake"')
    assert fakes() == {"fake-codex", "mine"}
    assert fakes("--all") == {"fake", "fake-claude", "fake-codex", "fake-gemini", "mine"}
