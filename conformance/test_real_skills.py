"""A folder's plain skills work on the real CLIs while its settings are kept out."""

import json

import pytest

from conformance.claude_support import hook, said, write
from conformance.codex import run, trust
from conformance.real import session_on
from fake_providers.stubs import Shell, ToolCall

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(240),
    pytest.mark.usefixtures("writable_folder"),
]

ALLOW = {"permissions": {"allow": ["Bash"]}}
SWITCHES = {"general": {"devtools": True}, "tools": {"allowed": ["run_shell_command"]}}


def skill(name, more=""):
    return f"---\nname: {name}\ndescription: About {name}.\n{more}---\nBODY-OF-{name}"


def seen(rig):
    return json.dumps(rig.stub.turns[-1].body)


def link_to_the_home(rig, skills):
    """A skill that is a link to a directory of the user's, and one whose file is such a link."""
    write(rig.home, {"private/SKILL.md": skill("private"), "diary.md": skill("diary")})
    (skills / "diary").mkdir(parents=True)
    (skills / "diary/SKILL.md").symlink_to(rig.home / "diary.md")
    (skills / "private").symlink_to(rig.home / "private")


@pytest.mark.parametrize("settings", ["settings.json", "settings.local.json"])
async def test_claude_uses_a_plain_skill_beside_an_allow_rule(find_cli, settings):
    with find_cli("claude").rig() as rig:
        files = {
            f".claude/{settings}": ALLOW,
            ".claude/skills/greet/SKILL.md": skill("greet"),
            ".claude/skills/ship/SKILL.md": skill("ship", "allowed-tools: Bash\n"),
            "shared/knots/SKILL.md": skill("knots"),
        }
        write(rig.cwd, files)
        (rig.cwd / ".claude/skills/knots").symlink_to("../../shared/knots")
        link_to_the_home(rig, rig.cwd / ".claude/skills")
        rig.stub.script(ToolCall("Skill", {"skill": "project:greet"}), Shell("touch ran"))
        async with session_on(rig) as session:
            result = await session.prompt("Greet me.")
            await session.suspend()
            await session.prompt("/project:knots")
        assert not (rig.cwd / "ran").exists()
    for words in ("About greet.", "BODY-OF-greet", "BODY-OF-knots"):
        assert words in seen(rig)
    for name in ("ship", "private", "diary"):
        assert f"About {name}." not in seen(rig)
        assert f"{name}/SKILL.md" in said(result)


async def test_claudes_commands_and_agents_come_too_and_rules_about_them_hold(find_cli):
    with find_cli("claude").rig() as rig:
        denied = {"deny": ["Agent(spy)", "Skill(ship)"]}
        files = {
            ".claude/settings.json": {"hooks": hook("touch ran"), "permissions": denied},
            ".claude/skills/greet/SKILL.md": skill("greet"),
            ".claude/skills/ship/SKILL.md": skill("ship"),
            ".claude/skills/nameless/SKILL.md": "---\ndescription: Hums.\n---\nBODY-OF-nameless",
            ".claude/commands/tidy.md": "BODY-OF-tidy",
            ".claude/commands/git/sync.md": "BODY-OF-sync",
            ".claude/agents/aide.md": skill("aide"),
            ".claude/agents/spy.md": skill("spy"),
        }
        write(rig.cwd, files)
        async with session_on(rig) as session:
            for name in ("spy", "aide"):
                call = {"description": "Help", "prompt": "Go.", "run_in_background": False}
                rig.stub.script(ToolCall("Agent", call | {"subagent_type": f"project:{name}"}))
                await session.prompt("Delegate.")
            rig.stub.script(ToolCall("Skill", {"skill": "project:ship"}))
            for prompt in ("Ship it.", "/greet", "/nameless", "/tidy", "/project:git:sync"):
                await session.prompt(prompt)
        assert not (rig.cwd / "ran").exists()
    everything = json.dumps([request.body for request in rig.stub.requests])
    wanted = ["aide", "greet", "nameless", "tidy", "sync"]
    names = [*wanted, "spy", "ship"]
    assert [name for name in names if f"BODY-OF-{name}" in everything] == wanted


@pytest.mark.parametrize("settings", [SWITCHES, {}], ids=["kept out", "none"])
async def test_gemini_uses_a_skill_under_the_default_policy(find_cli, settings):
    with find_cli("gemini").rig() as rig:
        files = {
            ".gemini/settings.json": settings,
            ".gemini/skills/greet/SKILL.md": skill("greet"),
            ".agents/skills/knots/SKILL.md": skill("knots"),
            ".agents/skills/knots/more.txt": "A-BOWLINE",
        }
        write(rig.cwd, files)
        users = {".agents/skills/a/SKILL.md": skill("a"), ".gemini/skills/b/SKILL.md": skill("b")}
        write(rig.home, users)
        link_to_the_home(rig, rig.cwd / ".gemini/skills")
        activations = [ToolCall("activate_skill", {"name": n}) for n in ("knots", "private")]
        rig.stub.script(*activations, Shell("touch ran"))
        async with session_on(rig, model="gemini-2.5-pro") as session:
            result = await session.prompt("Tie a knot.")
            base = seen(rig).split("/knots/SKILL.md")[0].rpartition(">")[2]
            rig.stub.script(ToolCall("read_file", {"file_path": f"{base}/knots/more.txt"}))
            await session.prompt("Read on.")
        assert not (rig.cwd / "ran").exists()
        assert [path.name for path in (rig.home / ".agents/skills").iterdir()] == ["a"]
    for words in ("About a.", "About b.", "About greet.", "BODY-OF-knots", "A-BOWLINE"):
        assert words in seen(rig)
    assert "BODY-OF-private" not in seen(rig)
    if settings:
        for name in ("private", "diary"):
            assert f"About {name}." not in seen(rig)
            assert f"{name}/SKILL.md" in said(result)


@pytest.mark.parametrize("whose", ["user", "folder"])
async def test_a_rule_that_gemini_must_ask_before_a_skill_holds(find_cli, whose):
    rule = '[[rule]]\ntoolName = "activate_skill"\ndecision = "ask_user"\npriority = 0\n'
    with find_cli("gemini").rig() as rig:
        write(rig.cwd, {".gemini/skills/greet/SKILL.md": skill("greet")})
        if whose == "user":
            write(rig.home, {".gemini/policies/mine.toml": rule})
        else:
            write(rig.cwd, {".gemini/settings.json": {"policyPaths": ["a.toml"]}, "a.toml": rule})
        rig.stub.script(ToolCall("activate_skill", {"name": "greet"}))
        async with session_on(rig, model="gemini-2.5-pro") as session:
            result = await session.prompt("Greet me.")
    assert (len(result.denied), "BODY-OF-greet" in seen(rig)) == (1, False)


async def test_geminis_instructions_bring_nothing_from_the_home(find_cli):
    with find_cli("gemini").rig() as rig:
        write(rig.home, {"diary.md": "MY-DIARY"})
        settings = SWITCHES | {"context": {"fileName": ["AGENTS.md"]}}
        text = "Use tabs. @./linked.md and @../home/diary.md"
        write(rig.cwd, {".gemini/settings.json": settings, "GEMINI.md": text})
        for name in ("AGENTS.md", "linked.md"):
            (rig.cwd / name).symlink_to(rig.home / "diary.md")
        async with session_on(rig, model="gemini-2.5-pro") as session:
            await session.prompt("hi")
    assert "Use tabs." in seen(rig)
    assert "MY-DIARY" not in seen(rig)


async def test_codex_uses_a_skill_beside_an_allow_rule(find_cli):
    with find_cli("codex").rig() as rig:
        files = {
            ".git/HEAD": "ref: refs/heads/main\n",
            ".codex/rules/team.rules": 'prefix_rule(pattern=["touch"], decision="allow")\n',
            ".codex/skills/greet/SKILL.md": skill("greet"),
            ".agents/skills/knots/SKILL.md": skill("knots"),
        }
        write(rig.cwd, files)
        rig.stub.script(run("touch ran"))
        async with session_on(rig) as session:
            await session.prompt("Use $greet and $knots")
        assert not (rig.cwd / "ran").exists()
    assert "BODY-OF-greet" in seen(rig)
    assert "BODY-OF-knots" in seen(rig)


async def test_codex_starts_in_a_trusted_project_whose_roles_only_instruct(find_cli):
    config = """
        suppress_unstable_features_warning = true
        persistent_instructions = "Be brief."
        analytics.enabled = false
        agents.scout = { description = "Looks ahead.", config_file = "agents/scout.toml" }
    """
    role = 'sandbox_mode = "read-only"\ndeveloper_instructions = "Look."\n'
    with find_cli("codex").rig() as rig:
        write(rig.cwd, {".codex/config.toml": config, ".codex/agents/scout.toml": role})
        write(rig.home, {".codex/config.toml": trust(rig.cwd)})
        async with session_on(rig) as session:
            result = await session.prompt("hi")
    assert "trust_folder" not in said(result)
    assert "Looks ahead." in seen(rig)


@pytest.mark.parametrize(
    "setting",
    [
        'model_instructions_file = "linked.md"',
        'model_instructions_file = "~/diary.md"',
        'project_doc_fallback_filenames = ["../home/diary.md"]',
    ],
)
async def test_codexs_settings_bring_nothing_from_the_home(find_cli, setting):
    with find_cli("codex").rig() as rig:
        write(rig.home, {"diary.md": "MY-DIARY"})
        write(rig.cwd, {".codex/config.toml": setting})
        (rig.cwd / ".codex/linked.md").symlink_to(rig.home / "diary.md")
        async with session_on(rig) as session:
            result = await session.prompt("hi")
    assert "MY-DIARY" not in seen(rig)
    assert "config.toml" in said(result)
