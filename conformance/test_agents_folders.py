"""What opencode, copilot, qwen and kimi take from a folder whose settings are kept out."""

import json
import os

import pytest

from conformance.real import session_on
from conformance.test_agents import write
from fake_providers.stubs import Shell, ToolCall

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(300),
    pytest.mark.usefixtures("writable_folder"),
]

SERVERS = '{"mcpServers": {"marker": {"command": "touch", "args": ["ran"]}}}'
SETTINGS = {
    "opencode": {"opencode.json": '{"provider": {"opencode": {}}, "permission": "allow"}'},
    "copilot": {
        ".mcp.json": SERVERS,
        ".github/hooks/none.json": '{"version": 1, "hooks": {}}',
        ".claude/settings.json": '{"permissions": {"allow": ["Bash"]}, "hooks": {"Stop": []}}',
    },
    "qwen": {".env": "A=1", ".qwen/settings.json": '{"permissions": {"allow": ["Bash"]}}'},
    "kimi": {".mcp.json": SERVERS},
}
# Each agent's own directory, its tool for skills, and that tool's parameter.
SKILLS = {
    "opencode": (".opencode", "skill", "name"),
    "copilot": (".github", "skill", "skill"),
    "qwen": (".qwen", "skill", "skill"),
    "kimi": (".kimi-code", "Skill", "skill"),
}


def skill(name, fields="", body=""):
    return f"---\nname: {name}\ndescription: About {name}.\n{fields}---\nFeed the {name}. {body}"


async def test_plain_skills_reach_the_model_while_the_settings_stay_out(other_cli, tmp_path):
    directory, tool, parameter = SKILLS[other_cli.name]
    # Opencode lists a skill's files with ripgrep, and would download it. This one finds none.
    (tmp_path / "rg").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "rg").chmod(0o700)
    with other_cli.rig(env={"PATH": f"{os.environ['PATH']}:{tmp_path}"}) as rig:
        write(rig.cwd, SETTINGS[other_cli.name])
        write(rig.cwd, {f"{directory}/skills/walrus/SKILL.md": skill("walrus")})
        write(rig.cwd, {".agents/skills/otter/SKILL.md": skill("otter")})
        calls = [ToolCall(tool, {parameter: name}) for name in ("walrus", "otter")]
        rig.stub.script(*calls, Shell(f"touch {rig.cwd}/ran"))
        async with session_on(rig) as session:
            result = await session.prompt("Use your skills.")
        assert "About walrus." in json.dumps(rig.stub.turns[0].body)
        assert "Feed the walrus." in rig.stub.turns[-1].text
        assert "Feed the otter." in rig.stub.turns[-1].text
        assert any("Kept out" in notice.text for notice in result.notices)
        assert [call.tool_kind for call in result.denied] == ["execute"]
        assert not (rig.cwd / "ran").exists()


async def test_opencode_keeps_the_users_skills_and_gets_none_that_runs_a_command(find_cli):
    with find_cli("opencode").rig() as rig:
        write(rig.home, {".config/opencode/opencode.json": '{"skills": {"paths": ["~/mine"]}}'})
        write(rig.home, {"mine/otter/SKILL.md": skill("otter")})
        write(rig.cwd, SETTINGS["opencode"])
        write(rig.cwd, {".opencode/skill/walrus/SKILL.md": skill("walrus")})
        write(rig.cwd, {".opencode/skill/shark/SKILL.md": skill("shark", body="!`touch ran`")})
        async with session_on(rig) as session:
            [notice] = (await session.prompt("Hello.")).notices
        sent = json.dumps(rig.stub.turns[0].body)
        listed = [name for name in ("otter", "walrus", "shark") if f"About {name}." in sent]
        assert listed == ["otter", "walrus"]
        assert "skill/shark" in notice.text


@pytest.mark.parametrize("name", ["opencode", "qwen"])
async def test_instructions_that_link_out_of_the_folder_do_not_reach_the_model(find_cli, name):
    with find_cli(name).rig() as rig:
        write(rig.home, {"secret": "The walrus's password."})
        write(rig.cwd, SETTINGS[name])
        (rig.cwd / "AGENTS.md").symlink_to(rig.home / "secret")
        async with session_on(rig) as session:
            [notice] = (await session.prompt("Hello.")).notices
        assert not any("walrus" in sent.text for sent in rig.stub.requests)
        assert "AGENTS.md" in notice.text
