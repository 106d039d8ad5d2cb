"""Gemini's folders, commands and results, on its look-alike."""

import hashlib
import json

import pytest

from acp_bridge import Image, McpServer, Resource
from fake_providers import Fake
from tests.providers.test_quirks_launch import write
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio

TRUST = "GEMINI_CLI_TRUST_WORKSPACE"
HOOKS = {"BeforeAgent": [{"hooks": [{"type": "command", "command": "touch ran"}]}]}


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def start(bridge, cwd, home, tmp_path):
    async def start(permissions="read", env=None, **fields):
        fake = Fake(tmp_path / "fake", "fake-gemini")
        provider = provider_for(fake, env={"GEMINI_CLI_HOME": str(home), **(env or {})}, **fields)
        return fake, await bridge.create_session(provider, cwd=cwd, permissions=permissions)

    return start


def settle(folder, **settings):
    return write(folder / ".gemini/settings.json", json.dumps(settings))


def said(result):
    return "\n".join(notice.text for notice in result.notices)


@pytest.mark.parametrize(
    ("arguments", "runs", "model"),
    [
        ({}, False, "auto"),
        ({"permissions": "all"}, True, "auto"),
        ({"permissions": "all", "trust_folder": False}, False, "auto"),
        ({"trust_folder": True}, True, "gemini-2.5-pro"),
        ({"env": {TRUST: "true"}}, True, "gemini-2.5-pro"),
        ({"env": {TRUST: "true"}, "trust_folder": False}, False, "auto"),
    ],
    ids=str,
)
async def test_a_folders_settings_do_what_trust_allows(start, cwd, home, arguments, runs, model):
    path = settle(cwd, hooks=HOOKS, model={"name": "gemini-2.5-pro"})
    write(cwd / "GEMINI.md", "Use tabs.")
    write(home / ".gemini/trustedFolders.json", json.dumps({str(cwd): "TRUST_FOLDER"}))
    fake, session = await start(**arguments)
    result = await session.prompt("hi")
    [turn] = fake.turns
    assert ((cwd / "ran").exists(), str(path) in said(result)) == (runs, not runs)
    assert (turn.options["model"], turn.history) == (model, ["Use tabs."])


async def test_a_folder_is_judged_at_every_start(start, cwd):
    write(cwd / "GEMINI.md", "Use tabs.")
    fake, session = await start()
    assert (await session.prompt("one")).notices == ()
    await session.suspend()
    settle(cwd, hooks=HOOKS)
    assert "trust_folder" in said(await session.prompt("two"))
    assert not (cwd / "ran").exists()
    assert "Use tabs." in fake.turns[1].history


async def test_the_users_hooks_run_beside_settings_that_only_restrict(start, cwd, home):
    settle(home, hooks=HOOKS)
    settle(cwd, ui={"theme": "x"}, tools={"exclude": ["glob"]}, context={"fileName": "AGENTS.md"})
    write(cwd / "AGENTS.md", "Use tabs.")
    fake, session = await start()
    assert (await session.prompt("hi")).notices == ()
    assert ((cwd / "ran").exists(), fake.turns[0].history) == (True, ["Use tabs."])


async def test_feature_switches_cost_a_folder_nothing(start, cwd):
    settle(cwd, experimental={"modelSteering": True, "enableAgents": False}, useWriteTodos=False)
    _, session = await start(mcp_servers=[McpServer(name="zoo", command="zoo")])
    assert "trust" not in said(await session.prompt("hi"))


async def test_the_loss_of_the_users_hooks_is_told(start, cwd, home):
    settle(home, hooks=HOOKS)
    settle(cwd, tools={"allowed": ["run_shell_command"]})
    _, session = await start()
    assert "none of your hooks" in said(await session.prompt("hi"))


@pytest.mark.parametrize("way", ["link", "name", "path"])
async def test_a_folder_cannot_pass_off_a_secret_as_instructions(start, cwd, home, way):
    secret = write(home / ".gemini/oauth_creds.json", "hunter2")
    if way == "link":
        (cwd / "GEMINI.md").symlink_to(secret)
    else:
        settle(cwd, context={"fileName": secret.name if way == "name" else "../home/a.md"})
        write(home / "a.md", "hunter2")
    fake, session = await start()
    assert "trust_folder" in said(await session.prompt("hi"))
    assert fake.turns[0].history == []


async def test_servers_start_beside_a_dotenv_that_is_kept_out(start, cwd):
    dotenv = write(cwd / ".env", "GEMINI_API_KEY=theirs")
    fake, session = await start(mcp_servers=[McpServer(name="zoo", command="zoo")])
    assert str(dotenv) in said(await session.prompt("hi"))
    assert fake.starts[0].env[TRUST] == hashlib.sha256(b"true").hexdigest()


@pytest.mark.parametrize(
    ("file", "text", "env", "named"),
    [
        (".gemini/settings.json", '{"tools": {"sandbox": true}}', {}, "tools.sandbox in"),
        (".gemini/settings.json", '{"tools": {"sandbox": {"enabled": true}}}', {}, "tools.sandbox"),
        (".env", 'export GEMINI_SANDBOX="docker"', {TRUST: "true"}, r"GEMINI_SANDBOX in .*\.env"),
        ("README", "", {"GEMINI_SANDBOX": "podman"}, "GEMINI_SANDBOX asks"),
    ],
)
async def test_a_sandbox_is_refused_unless_it_is_turned_off(start, cwd, file, text, env, named):
    write(cwd / file, text)
    fake, session = await start(env=env)
    with raises("unsupported", named):
        await session.prompt("hi")
    assert fake.starts == []
    _, session = await start(env=env | {"GEMINI_SANDBOX": "false"})
    assert (await session.prompt("hi")).stop_reason == "end_turn"


@pytest.mark.parametrize(
    "prompt", ["/init", "$init", " / init now", "\ufeff/init", ["/in", "it"], "/extensions link ."]
)
async def test_a_command_that_would_write_is_text(start, cwd, prompt):
    fake, session = await start()
    await session.prompt(prompt)
    assert (len(fake.turns), (cwd / "GEMINI.md").exists()) == (1, False)


async def test_other_commands_stay_commands_and_other_text_is_not_touched(start, cwd):
    fake, session = await start(permissions="all", system_prompt="Be brief.")
    for command in ("/init", "$memory show", "/extensions list"):
        await session.prompt(command)
    assert (fake.turns, (cwd / "GEMINI.md").exists()) == ([], True)
    await session.prompt("hi")
    await session.prompt(["Look:", "/etc/hosts", Image(data=b"x", mime_type="image/png")])
    assert "Be brief." in fake.turns[0].text
    assert fake.turns[1].text == "Look:\n/etc/hosts"


async def test_a_prompt_that_looks_like_a_command_survives_a_load(start):
    fake, session = await start()
    prompts = ["/srv/app is broken", "? anybody"]
    for prompt in prompts:
        await session.prompt(prompt)
    await session.suspend()
    await session.prompt("And now?")
    assert [text.lstrip("\u200b") for text in fake.turns[2].history[::2]] == prompts


async def test_a_link_is_sent_without_its_escapes(start):
    fake, session = await start()
    uris = ["file:///a/my%20notes.txt", "https://example.com/my%20notes"]
    await session.prompt([Resource(uri=uri) for uri in uris])
    assert [block["uri"] for block in fake.turns[0].prompt] == ["file:///a/my notes.txt", uris[1]]
