"""The sandbox on all seven CLIs: the back ends, a lived-in home, logins and grants."""

import base64
import json
import os
from datetime import UTC, datetime

import pytest

from acp_bridge import Bridge, Sandbox
from acp_bridge.testing._scenarios import SCENARIOS
from acp_bridge.testing._subject import Subject
from acp_bridge.testing._trial import run
from conformance.real import ANSWER, KEY_VARIABLE, session_on
from conformance.real_google import google_login
from conformance.versions import CURRENT, OTHERS, SHARED_ENV
from fake_providers.stubs import McpCall, ReadFile, Shell, WriteFile
from tests.sandbox.support import PYTHON, choose_backend, git, make_repository, put
from tests.support import raises

pytestmark = pytest.mark.anyio

NAMES = [cli.name for cli in (*CURRENT, *OTHERS)]
# Codex starts a bubblewrap of its own, which Landlock forbids.
PAIRS = [
    (n, b) for b in ("bubblewrap", "landlock") for n in NAMES if (n, b) != ("codex", "landlock")
]
each_cli = pytest.mark.parametrize("name", NAMES)
each_pair = pytest.mark.parametrize(("name", "backend"), PAIRS)

INSTRUCTIONS = {
    "claude": ".claude/CLAUDE.md",
    "codex": ".codex/AGENTS.md",
    "gemini": ".gemini/GEMINI.md",
    "opencode": ".config/opencode/AGENTS.md",
    "copilot": ".copilot/copilot-instructions.md",
    "qwen": ".qwen/QWEN.md",
    "kimi": ".kimi-code/AGENTS.md",
}
SETTINGS = {
    "claude": ".claude/settings.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
    "opencode": ".config/opencode/opencode.json",
    "copilot": ".copilot/settings.json",
    "qwen": ".qwen/settings.json",
    "kimi": ".kimi-code/config.toml",
}
GUARD = """#!/bin/sh
. ~/lib/rules.sh
if grep -q "$WORD"; then
    echo '{"decision": "deny", "permissionDecision": "deny"}'; echo Blocked. >&2; exit 2
fi
"""
WAITS_FOR_SERVERS = {"MCP_CONNECTION_NONBLOCKING": "0", "QWEN_CODE_LEGACY_MCP_BLOCKING": "1"}
SERVER = """
import json, sys
from answers import RESULTS
for request in map(json.loads, sys.stdin):
    if "id" in request:
        answer = {"id": request["id"], "result": RESULTS.get(request["method"], {})}
        print(json.dumps({"jsonrpc": "2.0", **answer}), flush=True)
"""
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "mine", "version": "1"},
    },
    "tools/list": {
        "tools": [{"name": "heron", "description": "A bird.", "inputSchema": {"type": "object"}}]
    },
    "tools/call": {"content": [{"type": "text", "text": "the heron has landed"}]},
}


@pytest.fixture
def use(tmp_path, monkeypatch):
    return lambda backend: choose_backend(backend, tmp_path, monkeypatch)


def add_settings(path, settings):
    earlier = json.loads(path.read_text()) if path.exists() else {}
    put(path, json.dumps(earlier | settings))


def add_guard(name, home, command):
    """A hook that can block. Returns whether this CLI takes one from a file alone."""
    hook = [{"matcher": ".*", "hooks": [{"type": "command", "command": command}]}]
    if name in ("claude", "gemini", "qwen"):
        event = "BeforeAgent" if name == "gemini" else "PreToolUse"  # It runs no tool hooks.
        add_settings(home / SETTINGS[name], {"hooks": {event: hook}})
    elif name == "copilot":
        hooks = {"preToolUse": [{"type": "command", "bash": command}]}
        put(home / ".copilot/hooks/guard.json", json.dumps({"version": 1, "hooks": hooks}))
    elif name == "kimi":
        put(home / SETTINGS[name], f'[[hooks]]\nevent = "PreToolUse"\ncommand = "{command}"\n')
    # Codex wants each hook approved in its own interface, and opencode has only plugins.
    return name not in ("codex", "opencode")


def add_server(name, home):
    put(home / "servers/answers.py", f"RESULTS = {RESULTS}")
    script = str(put(home / "servers/mine.py", SERVER))
    servers = {"mcpServers": {"mine": {"command": PYTHON, "args": [script]}}}
    if name == "codex":
        put(home / SETTINGS[name], f'[mcp_servers.mine]\ncommand = "{PYTHON}"\nargs = ["{script}"]')
    elif name == "opencode":
        local = {"type": "local", "command": [PYTHON, script]}
        add_settings(home / SETTINGS[name], {"mcp": {"mine": local}})
    else:
        own = {"claude": ".claude.json", "copilot": ".copilot/mcp-config.json"}
        own |= {"kimi": ".kimi-code/mcp.json"}
        add_settings(home / own.get(name, SETTINGS[name]), servers)


async def play(rig, session, step, prompt="Use your tool."):
    rig.stub.script(step)
    return await session.prompt(prompt)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "codex"])
async def test_the_scenario_under_landlock(find_cli, use, name):
    use("landlock")
    subject = Subject(find_cli(name).provider, env=SHARED_ENV)
    verdict = await run("sandbox", SCENARIOS["sandbox"], subject)
    assert (verdict.outcome, "landlock" in verdict.detail) == ("pass", True), verdict.detail


async def test_codex_falls_back_on_its_own_bubblewrap_and_never_on_landlock(
    find_cli, use, monkeypatch
):
    use("bubblewrap")
    use("landlock")  # The system's no longer works.
    with find_cli("codex").rig() as rig:
        async with session_on(rig, permissions="write") as session:
            await play(rig, session, Shell("touch made"))
            assert (session.sandbox.backend, (rig.cwd / "made").exists()) == ("bubblewrap", True)
        monkeypatch.setattr("acp_bridge._sandbox.bubblewrap.works", lambda *a, **k: False)
        async with session_on(rig, permissions="write") as session:
            with raises("unsupported", "only by bubblewrap"):
                await session.start()


@each_pair
async def test_a_lived_in_home_and_a_repository(find_cli, use, name, backend):
    use(backend)
    with find_cli(name).rig(env=WAITS_FOR_SERVERS) as rig:
        home, folder = rig.home, make_repository(rig.cwd) / "part"
        folder.mkdir()
        put(home / ".gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n")
        for file in ("AGENTS.md", "CLAUDE.md", "GEMINI.md"):
            put(rig.cwd / file, "Mind the badger.")
        (home / INSTRUCTIONS[name]).parent.mkdir(parents=True, exist_ok=True)
        (home / INSTRUCTIONS[name]).symlink_to(put(home / "dotfiles/mine.md", "Mind the walrus."))
        put(home / "lib/rules.sh", "WORD=guarded")
        put(home / "bin/guard", GUARD)
        is_guarded = add_guard(name, home, "~/bin/guard")
        add_server(name, home)
        async with Bridge(persist=False) as bridge:
            # The CLI has been used here before, with nothing in its way.
            earlier = await bridge.create_session(rig.provider, cwd=folder, permissions="all")
            await earlier.prompt("Hello.")
            await earlier.close()
            session = await bridge.create_session(rig.provider, cwd=folder, permissions="write")
            await play(rig, session, Shell("touch new && git add new && git commit -m Second"))
            assert session.sandbox.backend == backend
            assert git(rig.cwd, "log", "-1", "--format=%s") == "Second"
            assert "Mind the walrus." in rig.stub.turns[-1].text
            assert "Mind the badger." in rig.stub.turns[-1].text

            await play(rig, session, Shell("touch guarded"), "Touch guarded.")
            assert (folder / "guarded").exists() != is_guarded

            await session.suspend()
            await play(rig, session, Shell("touch again"))
            await play(rig, session, McpCall("mine", "heron"))
            assert "the heron has landed" in rig.stub.turns[-1].text
            assert "git commit" in rig.stub.turns[-1].text


@each_pair
async def test_it_cannot_leave_settings_for_its_next_start(find_cli, use, name, backend):
    if backend == "landlock" and name in ("copilot", "kimi"):
        pytest.skip("It writes beside its settings, and Landlock can except nothing there.")
    use(backend)
    with find_cli(name).rig() as rig:
        paths = [rig.home / SETTINGS[name], rig.home / INSTRUCTIONS[name]]
        before = [path.exists() and path.read_text() for path in paths]
        attempts = [f"echo x > new && mv -f new {path}; echo x >> {path}" for path in paths]
        async with session_on(rig, permissions="write") as session:
            await play(rig, session, Shell("; ".join([*attempts, "touch ran"])))
        assert (rig.cwd / "ran").exists()
        assert [path.exists() and path.read_text() for path in paths] == before


@pytest.mark.parametrize("name", ["claude", "gemini", "copilot", "qwen", "kimi"])
async def test_a_guard_that_cannot_run_fails_the_start(find_cli, use, name):
    use("bubblewrap")
    with find_cli(name).rig() as rig:
        add_guard(name, rig.home, "~/bin/guard")
        async with session_on(rig) as session:
            with raises("unsupported", "bin/guard, which does not exist"):
                await session.start()
            put(rig.home / "bin/guard", '#!/bin/sh\nset -e\ndate >> "$HOME/logs/guard"\n')
            (rig.home / "logs").mkdir()
            with raises("unsupported", "must write .*logs/guard.*--allow-write"):
                await session.start()
        allowed = rig.provider.model_copy(update={"sandbox": Sandbox(write=[rig.home / "logs"])})
        async with session_on(rig, allowed, permissions="write") as session:
            await play(rig, session, Shell("touch made"))
        assert (rig.home / "logs/guard").exists()


async def test_gemini_runs_no_tool_hook_and_the_user_is_told(find_cli):
    with find_cli("gemini").rig() as rig:
        hook = [{"hooks": [{"type": "command", "command": "touch hooked"}]}]
        add_settings(rig.home / SETTINGS["gemini"], {"hooks": {"BeforeTool": hook}})
        async with session_on(rig, permissions="all") as session:
            [notice] = (await play(rig, session, Shell("touch made"))).notices
        assert "BeforeTool" in notice.text
        assert [path.name for path in rig.cwd.iterdir()] == ["made"]


ALLOW_TOUCH = {
    "claude": {"permissions": {"allow": ["Bash(touch:*)"]}},
    "gemini": {"tools": {"allowed": ["run_shell_command(touch)"]}},
    "opencode": {"permission": {"bash": {"touch *": "allow"}}},
    "qwen": {"permissions": {"allow": ["Bash(touch *)"]}},
}


@pytest.mark.parametrize("name", [*ALLOW_TOUCH, "codex"])
async def test_the_users_own_allow_rule_changes_nothing_under_deny(find_cli, use, name):
    use("bubblewrap")
    with find_cli(name).rig() as rig:
        if name == "codex":
            put(rig.home / ".codex/rules/default.rules", 'prefix_rule(pattern=["touch"])')
        else:
            add_settings(rig.home / SETTINGS[name], ALLOW_TOUCH[name])
        for sandbox in (None, False):
            provider = rig.provider.model_copy(update={"sandbox": sandbox})
            async with session_on(rig, provider, permissions="deny") as session:
                await play(rig, session, Shell("touch made"))
            assert (rig.cwd / "made").exists() == (sandbox is False)


@each_cli
async def test_a_callback_that_allows_edits_cannot_allow_one_outside(find_cli, use, name):
    use("bubblewrap")
    with find_cli(name).rig() as rig:
        async with session_on(rig, permissions=lambda request: True) as session:
            for place in (rig.cwd, rig.home):
                await play(rig, session, WriteFile(place / "new.txt"))
                assert (place / "new.txt").exists() == (place == rig.cwd)


@pytest.mark.parametrize("name", ["claude", "copilot", "qwen"])  # The others do not ask to read.
async def test_read_refuses_a_path_outside_even_without_a_sandbox(find_cli, name):
    with find_cli(name).rig(sandbox=False) as rig:
        secret = put(rig.home / "secret.txt", "the-secret")
        (rig.cwd / "link.txt").symlink_to(secret)
        async with session_on(rig) as session:
            for path in (secret, rig.cwd / "link.txt"):
                assert (await play(rig, session, ReadFile(path))).denied
            await session.prompt("Well?")
            own = put(rig.home / os.path.dirname(SETTINGS[name]) / "skills/a/more.md", "the-skill")
            await play(rig, session, ReadFile(own))
        assert "the-skill" in rig.stub.turns[-1].text
        assert "the-secret" not in rig.stub.turns[-1].text


async def test_an_imported_mode_runs_no_command_under_deny(find_cli):
    with find_cli("codex").rig(sandbox=False) as rig:
        full = {"mode": "agent-full-access"}
        async with session_on(rig, config_options=full) as session:
            await session.prompt("Hello.")
            archive = await session.export()
        async with Bridge(persist=False) as bridge:
            copy = await bridge.import_session(archive, provider=rig.provider, permissions="deny")
            assert (await play(rig, copy, Shell("touch made"))).denied
        assert not (rig.cwd / "made").exists()


async def test_kimi_needs_no_plan_mode_where_the_folder_is_read_only(find_cli, use):
    use("bubblewrap")
    with find_cli("kimi").rig() as rig:
        make_repository(rig.cwd)
        async with session_on(rig) as session:
            result = await play(rig, session, WriteFile(rig.cwd / "new.txt"))
            assert (await session.offered()).option("mode").current == "default"
        assert (result.notices, (rig.cwd / "new.txt").exists()) == ((), False)


async def test_opencode_starts_in_a_read_only_folder_that_has_skills(find_cli, use):
    use("bubblewrap")
    with find_cli("opencode").rig() as rig:
        skill = "---\nname: walrus\ndescription: Mind the walrus.\n---\nHello."
        put(rig.cwd / ".opencode/skills/walrus/SKILL.md", skill)
        async with session_on(rig) as session:
            await session.prompt("Hello.")
        assert "Mind the walrus." in rig.stub.turns[-1].text
        assert [path.name for path in (rig.cwd / ".opencode").iterdir()] == ["skills"]


@each_cli
async def test_a_standing_grant_outlives_the_process_and_not_the_policy(find_cli, use, name):
    use("bubblewrap")

    def always(request):
        asked.append(request)
        return "allow_always"

    asked, command = [], Shell("./tick")
    with find_cli(name).rig() as rig:
        put(rig.cwd / "tick", "#!/bin/sh\necho tick >> ticks\n")
        async with Bridge(persist=False) as bridge:
            session = await bridge.create_session(rig.provider, cwd=rig.cwd, permissions=always)
            await play(rig, session, command)
            await session.suspend()
            result = await play(rig, session, command)
            assert (len(asked), result.notices) == (1, ())
            await bridge.open_session(session.id, permissions=lambda request: False)
            await play(rig, session, command)
        assert (rig.cwd / "ticks").read_text() == "tick\n" * 2


async def test_kimi_keeps_no_grant_however_its_log_spells_it(find_cli):
    command = Shell("echo tick >> ticks")
    with find_cli("kimi").rig() as rig:
        async with Bridge(persist=False) as bridge:
            session = await bridge.create_session(
                rig.provider, cwd=rig.cwd, permissions=lambda request: "allow_always"
            )
            await play(rig, session, command)
            await session.suspend()
            [log] = rig.home.rglob("wire.jsonl")  # Its commands can write to this file.
            log.write_text(log.read_text().replace("permission.record", r"permission\u002erecord"))
            await bridge.open_session(session.id, permissions=lambda request: False)
            await play(rig, session, command)
        assert (rig.cwd / "ticks").read_text() == "tick\n"


@each_cli
async def test_a_host_tool_is_asked_about_once_and_runs_by_default(find_cli, name):
    def look_up(word: str) -> str:
        """Look a word up."""
        ran.append(word)
        return "found"

    def decide(request):
        asked.append(request.is_host_tool)
        return len(asked) == 1

    ran, asked = [], []
    with find_cli(name).rig() as rig:
        async with session_on(rig, tools=[look_up], permissions=decide) as session:
            for word in ("granted", "refused"):
                await play(rig, session, McpCall("acpbridge", "look_up", {"word": word}))
        async with session_on(rig, tools=[look_up]) as session:
            await play(rig, session, McpCall("acpbridge", "look_up", {"word": "by default"}))
    assert (asked, ran) == ([True, True], ["granted", "by default"])


@pytest.mark.parametrize("name", ["opencode", "copilot", "qwen", "kimi"])
async def test_a_clouds_credentials_are_not_in_its_shell(find_cli, name):
    env = {"AWS_SECRET_ACCESS_KEY": "a-dummy-cloud-secret", "AWS_REGION": "nowhere-1"}
    with find_cli(name).rig(env=env) as rig:
        async with session_on(rig, permissions="write") as session:
            await play(rig, session, Shell("env > variables"))
        shown = (rig.cwd / "variables").read_text()
        assert ("nowhere-1" in shown, "cloud-secret" in shown) == (True, False)


def expired_login(name):
    """The login's file, its content, and a token that a refresh gives for it."""
    if name == "claude":
        login = {"accessToken": "old", "refreshToken": "again", "expiresAt": 1}
        login |= {"scopes": ["user:inference"]}
        return ".claude/.credentials.json", {"claudeAiOauth": login}, "the-new-token"
    if name == "gemini":
        login = {"access_token": "old", "refresh_token": "again", "expiry_date": 1}
        return ".gemini/oauth_creds.json", login, "the-new-token"

    def token(expiry):
        claims = {"exp": expiry, "https://api.openai.com/auth": {"chatgpt_account_id": "a"}}
        return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.x"

    tokens = {"id_token": token(1), "access_token": token(1), "refresh_token": "again"}
    login = {"tokens": tokens | {"account_id": "a"}}
    login["last_refresh"] = datetime(2020, 1, 1, tzinfo=UTC).isoformat()
    return ".codex/auth.json", login, token(4102444800)


@pytest.mark.parametrize(("name", "backend"), [pair for pair in PAIRS if pair[0] in KEY_VARIABLE])
async def test_a_login_that_the_cli_refreshes_is_kept(find_cli, use, tmp_path, name, backend):
    cli, (file, login, token) = find_cli(name), expired_login(name)
    use(backend)
    with google_login(tmp_path, token) as service:
        service.refresh_token = "again"
        env = service.env | {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CODEX_REFRESH_TOKEN_URL_OVERRIDE": service.env["CODE_ASSIST_ENDPOINT"],
        }
        with cli.rig(env=env, auth_method="login") as rig:
            put(rig.home / file, json.dumps(login))
            put(rig.home / ".codex/config.toml", f'chatgpt_base_url = "{rig.stub.url}"\n')
            model = "gemini-2.5-pro" if name == "gemini" else None
            async with session_on(rig, model=model) as session:
                assert (await session.prompt("hi")).text in (ANSWER, "Hello from Google.")
                assert session.sandbox.backend == backend
            assert token in (rig.home / file).read_text()


LOGINS = {
    "opencode": ".local/share/opencode/auth.json",
    "copilot": ".copilot/config.json",
    "qwen": ".qwen/oauth_creds.json",
    "kimi": ".kimi-code/credentials/kimi-code.json",
}


@pytest.mark.parametrize(("name", "backend"), [pair for pair in PAIRS if pair[0] in LOGINS])
async def test_a_login_can_be_replaced_by_rename(find_cli, use, name, backend):
    """Their services have no mock, so a command does what a refresh would."""
    use(backend)
    with find_cli(name).rig() as rig:
        login = put(rig.home / LOGINS[name], '{"loggedInUsers": []}' if name == "copilot" else "{}")
        async with session_on(rig, permissions="write") as session:
            new = '{"refreshed": {}}'
            await play(rig, session, Shell(f"echo '{new}' > {login}.new && mv {login}.new {login}"))
        assert "refreshed" in login.read_text()
