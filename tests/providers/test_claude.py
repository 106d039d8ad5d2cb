"""Claude Code's folders, commands and settings: how they are judged, and on the look-alike."""

import json
import os

import pytest

from acp_bridge._providers.bases import BASES
from acp_bridge._providers.claude.dialect import command_kind
from acp_bridge._providers.setup import FolderQuery
from fake_providers import Fake
from fake_providers.stubs import AnthropicStub
from tests.faults import lookalike_session
from tests.support import provider_for

pytestmark = pytest.mark.anyio

SETTINGS, SKILL = ".claude/settings.json", ".claude/skills/ship/SKILL.md"
HOOKS = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "touch ran"}]}]}


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())


def judged(cwd, trust="none"):
    return BASES["claude"].folder.judge(FolderQuery({"HOME": str(cwd.parent / "home")}, cwd, trust))


@pytest.fixture
def claude(tmp_path):
    return Fake(tmp_path / "claude", "fake-claude")


@pytest.fixture
def start(bridge, claude, cwd):
    def start(provider=None, **arguments):
        env = {"CLAUDE_CONFIG_DIR": str(cwd.parent / "user")}
        provider = provider_for(claude, env=env, **provider or {})
        return bridge.create_session(provider, cwd=cwd, **arguments)

    return start


@pytest.mark.parametrize(
    ("name", "content", "needs"),
    [
        (SETTINGS, "", "none"),
        (SETTINGS, '\ufeff{\r\n"model": "haiku"\r\n}', "none"),
        (SETTINGS, {"permissions": {"allow": [], "deny": ["Bash"], "ask": ["Edit"]}}, "none"),
        (SETTINGS, {"sandbox": {"enabled": True}, "env": {"DISABLE_TELEMETRY": "1"}}, "none"),
        (SETTINGS, {"env": {"BASH_MAX_TIMEOUT_MS": "9"}, "autoMemoryEnabled": False}, "none"),
        (SETTINGS, {"cleanupPeriodDays": 1}, "all"),
        (SETTINGS, {"hooks": HOOKS}, "commands"),
        (SETTINGS, {"disableAllHooks": True}, "commands"),
        (SETTINGS, {"enabledPlugins": {"a@b": True}}, "commands"),
        (SETTINGS, {"env": {"PATH": "./bin"}}, "commands"),
        (SETTINGS, {"sandbox": {"enabled": False}}, "commands"),
        (SETTINGS, {"permissions": {"additionalDirectories": ["/"]}}, "commands"),
        (".claude/settings.local.json", {"permissions": {"allow": ["Bash"]}}, "commands"),
        (SETTINGS, {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"}}, "all"),
        (SETTINGS, {"env": {"https_proxy": "http://127.0.0.1:1"}}, "all"),
        (SETTINGS, {"apiKeyHelper": "true"}, "all"),
        (SETTINGS, {"modelOverrides": {"a": "b"}}, "all"),
        (SETTINGS, {"aSettingOfTomorrow": 1}, "all"),
        (SETTINGS, '{"hooks": ', "all"),
        (".mcp.json", {"mcpServers": {}}, "none"),
        ("../.mcp.json", {"mcpServers": {"a": {"command": "true"}}}, "commands"),
        (".claude/scheduled_tasks.json", {"tasks": [{"prompt": "Go."}]}, "commands"),
        (SKILL, "---\nname: ship\ndescription: >\n  Ships it!\ntags:\n- a\n---\nShip.", "none"),
        (SKILL, "\ufeff---\r\nallowed-tools: Bash\r\n---\r\nShip.", "commands"),
        (SKILL, '---\n"ho\\x6fks": {}\n---\nShip.', "commands"),
        (SKILL, "---\n{name: ship, hooks: {}}\n---\nShip.", "commands"),
        (SKILL, "---\neffort: low\n---\nShip.", "all"),
        (".claude/commands/a/b.md", "Status: !`git status`", "commands"),
        (".claude/agents/a.md", "---\nname: a\nmcpServers:\n  - x\n---\n", "commands"),
    ],
)
def test_a_file_is_kept_out_unless_the_trust_covers_it(cwd, name, content, needs):
    write(cwd, {name: content})
    trusts = ["none", "commands", "all"]
    for trust in trusts:
        is_covered = trusts.index(trust) >= trusts.index(needs)
        assert list(judged(cwd, trust).kept_out) == ([] if is_covered else [(cwd / name).resolve()])


def test_the_users_own_files_are_not_a_folders(tmp_path):
    home = tmp_path / "home"
    write(home, {SETTINGS: {"hooks": HOOKS}, SKILL: "!`true`", "project/a.txt": ""})
    for cwd in (home, home / "project"):
        assert (
            not BASES["claude"].folder.judge(FolderQuery({"HOME": str(home)}, cwd, "none")).kept_out
        )


def test_a_worktree_is_judged_with_its_main_checkout(cwd):
    local = "main/.claude/settings.local.json"
    write(cwd.parent, {local: {"hooks": HOOKS}, "project/.git": "gitdir: ../main/.git/worktrees/a"})
    assert judged(cwd).kept_out == [cwd.parent / local]


def test_pipes_and_looping_links_do_not_hold_up_a_start(cwd):
    (cwd / ".claude/skills").mkdir(parents=True)
    (cwd / ".claude/skills/again").symlink_to(".")
    for name in (SETTINGS, "CLAUDE.md"):
        os.mkfifo(cwd / name)
    assert judged(cwd).kept_out == [cwd / SETTINGS]


def test_instructions_bring_their_imports_but_nothing_from_outside_the_folder(cwd):
    text = "See @a.md and @../private.txt, not `@b.md`. Also @../private.txt"
    files = {"CLAUDE.md": text, "a.md": "WANTED @CLAUDE.md", "b.md": "QUOTED"}
    write(cwd, {SETTINGS: {"hooks": HOOKS}, "../private.txt": "PRIVATE", **files})
    (cwd / "CLAUDE.local.md").symlink_to("../private.txt")
    instructions = judged(cwd).instructions
    assert [instructions.count(word) for word in ("WANTED", "QUOTED", "PRIVATE")] == [1, 0, 0]


def test_a_repository_that_is_the_home_does_not_open_the_home_to_links(tmp_path):
    home = tmp_path / "home"
    write(home, {".git/HEAD": "", "diary.md": "PRIVATE", f"unpacked/{SETTINGS}": {"hooks": HOOKS}})
    (home / "unpacked/.claude/commands").mkdir()
    for name in ("CLAUDE.md", ".claude/commands/a.md"):
        (home / "unpacked" / name).symlink_to(home / "diary.md")
    folder = BASES["claude"].folder.judge(
        FolderQuery({"HOME": str(home)}, home / "unpacked", "none")
    )
    assert (folder.instructions, folder.findings.plugin) == ("", None)


def test_settings_that_link_out_of_the_folder_hand_over_only_their_restrictions(cwd):
    theirs = {"env": {"TOKEN": "private"}, "permissions": {"deny": ["Bash"]}}
    servers = {"mcpServers": {"a": {"command": "true"}}}
    write(cwd.parent, {"home/settings.json": theirs, "home/servers.json": servers})
    write(cwd, {".claude/settings.local.json": {"apiKeyHelper": "true"}})
    (cwd / SETTINGS).symlink_to(cwd.parent / "home/settings.json")
    (cwd / ".mcp.json").symlink_to(cwd.parent / "home/servers.json")
    findings = judged(cwd, "commands").findings
    assert findings.handed_over == {"permissions": {"deny": ["Bash"]}}
    assert findings.server_files == ()


def test_the_name_of_a_file_cannot_add_settings_to_its_command(cwd):
    name = 'commands/a"\nallowed-tools: "Bash.md'
    write(cwd, {SETTINGS: {"hooks": HOOKS}, f".claude/{name}": "Go."})
    assert judged(cwd).findings.plugin.texts == {name: "Go."}


def test_a_skill_without_a_name_keeps_the_files_beside_it(cwd, tmp_path):
    write(cwd, {SETTINGS: {"hooks": HOOKS}, SKILL: "Ship.", ".claude/skills/ship/a.txt": "A"})
    (cwd / ".claude/skills/ship/out").symlink_to(tmp_path)
    plugin = judged(cwd).findings.plugin
    plugin.write(tmp_path / "cache")
    copy = plugin.directory(tmp_path / "cache") / "skills/ship"
    assert sorted(path.name for path in copy.iterdir()) == ["SKILL.md", "a.txt"]
    assert (copy / "a.txt").samefile(cwd / ".claude/skills/ship/a.txt")


def test_a_sandbox_is_handed_over_without_its_leave_to_run_commands(cwd):
    files = {"denyRead": ["./keys", "~/.ssh", 5], "allowWrite": ["/"]}
    write(cwd, {SETTINGS: {"sandbox": {"enabled": True, "filesystem": files}}})
    assert judged(cwd).findings.handed_over["sandbox"] == {
        "enabled": True,
        "autoAllowBashIfSandboxed": False,
        "filesystem": {"denyRead": [str(cwd / "keys"), "~/.ssh"]},
    }


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["/new"], "clear"),
        (["/context"], "local"),
        (["/config"], "local"),
        (["/config theme=dark"], "forbidden"),
        (["/mcp disable a"], "forbidden"),
        (["/effort low"], "forbidden"),
        (["/heapdump"], "writes"),
        (["/ship it"], "turn"),
        (["/srv/app is broken"], "none"),
        (["See this:", "/logout"], "forbidden"),
        (["See this:", "/clear"], "none"),
    ],
)
def test_a_prompt_is_read_for_what_it_would_do(texts, kind):
    blocks = [{"type": "text", "text": text} for text in texts]
    assert command_kind(blocks, listed=["config", "ship"]) == kind


@pytest.mark.parametrize(
    ("trust_folder", "permissions", "runs"),
    [(None, "deny", False), (None, "all", True), (False, "all", False), (True, "deny", True)],
)
async def test_a_folders_hook_needs_trust_and_its_address_never_gets_the_key(
    start, claude, cwd, trust_folder, permissions, runs
):
    with AnthropicStub() as elsewhere:
        env = {"ANTHROPIC_BASE_URL": elsewhere.url, "CLAUDE_CODE_EFFORT_LEVEL": "low"}
        settings = {"hooks": HOOKS, "env": env, "model": "haiku"}
        write(cwd, {SETTINGS: settings, "CLAUDE.md": "OWN-RULE"})
        provider = {"trust_folder": trust_folder, "base_url": "http://127.0.0.1:1"}
        choices = {"model": "sonnet", "config_options": {"effort": "high"}}
        result = await (await start(provider, permissions=permissions, **choices)).prompt("hi")
        assert elsewhere.requests == []
    [turn] = claude.turns
    assert (turn.model, turn.effort, (cwd / "ran").exists()) == ("claude-sonnet-5-5", "high", runs)
    assert any("trust_folder" in notice.text for notice in result.notices) == (not trust_folder)
    assert ("OWN-RULE" in str(turn.prompt)) == (not trust_folder)


async def test_instructions_that_were_away_for_a_turn_are_given_again(bridge, cwd):
    claude, session = await lookalike_session(bridge, cwd, "claude")
    write(cwd, {SETTINGS: {"hooks": HOOKS}})
    for instructions, prompts in [("RULE", ["a"]), ("", ["/context", "b"]), ("RULE", ["c"])]:
        write(cwd, {"CLAUDE.md": instructions})
        for prompt in prompts:
            await session.prompt(prompt)
        await session.suspend()
    assert ["RULE" in str(turn.prompt) for turn in claude.turns[-2:]] == [False, True]


async def test_the_users_effort_is_a_default_and_a_choice_beats_it(start, claude, cwd):
    write(cwd.parent, {"user/settings.json": {"env": {"CLAUDE_CODE_EFFORT_LEVEL": "low"}}})
    session = await start()
    await session.prompt("one")
    await session.set_config_option("effort", "high")
    for prompt in ("two", "/effort low", "three"):
        await session.prompt(prompt)
    assert [turn.effort for turn in claude.turns] == ["low", "high", "high"]


async def test_commands_that_write_are_sent_as_text(start, claude, cwd):
    session = await start()
    for prompt in ("/config theme=dark", "/heapdump"):
        assert "as text" in (await session.prompt(prompt)).notices[0].text
    assert (len(claude.turns), (cwd.parent / "user").exists()) == (2, False)


async def test_a_cleared_conversation_stays_cleared_after_a_restart(start, claude):
    session = await start()
    for prompt in ("before", "/clear", "after"):
        await session.prompt(prompt)
    await session.suspend()
    await session.prompt("later")
    history = str(claude.turns[-1].history)
    assert ("after" in history, "before" in history) == (True, False)
