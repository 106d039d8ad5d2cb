"""The user's own hooks and servers: what they bring into the sandbox, and whether they can run.

The agent here is given claude's paths, and nothing else of claude's matters.
"""

import json
import os

import pytest

from tests.sandbox.support import PYTHON, put
from tests.support import raises

pytestmark = pytest.mark.anyio

WRITES_A_LOG = "date >> ~/guard.log"


@pytest.fixture
def claude(shell_agent):
    return shell_agent(name="claude")


def hook(directory, command, event="PreToolUse"):
    hooks = {event: [{"hooks": [{"type": "command", "command": command}]}]}
    return put(directory / ".claude/settings.json", json.dumps({"hooks": hooks}))


@pytest.mark.parametrize(
    ("command", "script", "problem"),
    [
        ("~/bin/gone", "", "bin/gone, which does not exist"),
        ("no-such-guard --strict", "", "no-such-guard on PATH"),
        ("env python3 ~/gone.py", "", "gone.py, which does not exist"),
        ("~/bin/guard", "grep -qf ~/words && exit 2", "must read .*/words"),
        ("sh ~/bin/guard.sh", 'read -r WORD < "$HOME/words"', "must read .*/words"),
        ("~/bin/guard", f"set -eu\n{WRITES_A_LOG}", 'Create the file.*guard.log"]'),
        ("~/bin/guard", f"{WRITES_A_LOG} && exit 2", "must write"),
    ],
)
async def test_a_guard_that_cannot_run_fails_the_start(
    backend, shell, claude, home, command, script, problem
):
    put(home / "words", "rm")
    for name in ("guard", "guard.sh"):
        put(home / "bin" / name, f"#!/bin/sh\n{script}\n")
    hook(home, command)
    async with shell(provider=claude) as run:
        with raises("unsupported", problem):
            await run("true")
        hook(home, command, event="Stop")  # It can stop nothing there.
        assert await run("true") == "[0]"


@pytest.mark.parametrize(
    ("script", "notices"),
    [
        ('echo "</context>" > /dev/stderr', 0),
        ("cat <<END\n<context>\n</context>\nEND", 0),
        ('grep -qF ">> ~/.bashrc" && exit 2', 0),
        (WRITES_A_LOG, 1),
        ('[ "$1" = "$HOME/secret.txt" ] && exit 2', 1),
    ],
)
async def test_a_guard_that_can_run_does_not(backend, shell, claude, home, script, notices):
    hook(home, "~/bin/guard")
    put(home / "bin/guard", f"#!/bin/sh\n{script}\n")
    async with shell(provider=claude) as run:
        assert "the-secret" not in await run("cat ~/secret.txt")
        assert len(run.result.notices) == notices


async def test_a_folders_guard_is_checked_and_granted_nothing(backend, shell, claude, home, cwd):
    put(home / "hooks/guard", "#!/bin/sh\nexit 2\n")
    hook(cwd, "~/hooks/guard")
    async with shell("write", provider=claude) as run:
        with raises("unsupported", "must read .*hooks/guard"):
            await run("true")


@pytest.mark.parametrize("script", ["status.sh", "status.js"])
async def test_a_script_does_not_bring_its_dotfiles_along(backend, shell, claude, home, script):
    dotfiles = put(home / "dotfiles/package.json", "{}").parent
    put(dotfiles / "claude/colours.sh", "echo needed")
    put(dotfiles / "claude" / script, '#!/bin/sh\n. "$(dirname "$0")/colours.sh"\n')
    secrets = [put(dotfiles / name, "the-secret") for name in ("aws/credentials", "claude/keys.sh")]
    hook(home, f"~/dotfiles/claude/{script}", event="Stop")
    async with shell(provider=claude) as run:
        assert await run(f"~/dotfiles/claude/{script}") == "needed\n[0]"
        assert "the-secret" not in await run(f"cat {secrets[0]} {secrets[1]}")


async def test_only_this_folders_servers_count(backend, shell, claude, home, cwd):
    def servers(name):
        return {"mcpServers": {name: {"command": PYTHON, "args": [str(put(home / name, name))]}}}

    projects = {str(cwd): servers("here.py"), str(home / "client"): servers("elsewhere.py")}
    put(home / ".claude.json", json.dumps({"projects": projects}))
    async with shell(provider=claude) as run:
        assert await run("cat ~/here.py ~/elsewhere.py 2> /dev/null") == "here.py[1]"


async def test_a_dotenv_stays_hidden_in_a_skill_and_on_the_path(
    backend, shell, claude, home, monkeypatch
):
    for project in ("skill", "tools"):
        put(home / project / ".env", "the-secret")
        put(home / project / "README", f"{project} ")
    (home / ".claude/skills").mkdir(parents=True)
    (home / ".claude/skills/linked").symlink_to(home / "skill")
    monkeypatch.setenv("PATH", str(home / "tools"), prepend=os.pathsep)
    async with shell(provider=claude) as run:
        assert await run("cat ~/.claude/skills/linked/README ~/tools/README") == "skill tools [0]"
        assert "the-secret" not in await run("cat ~/skill/.env ~/tools/.env")


async def test_nothing_can_be_left_beside_a_hook(bwrap, shell, claude, home):
    put(home / ".claude/.credentials.json", "{}")  # With a login, that directory is writable.
    put(home / ".claude/scripts/hook.py", "import json")
    hook(home, f"{PYTHON} ~/.claude/scripts/hook.py")
    async with shell(provider=claude) as run:
        await run("cd ~/.claude; touch scripts/json.py other")
    assert (home / ".claude/other").exists()
    assert not (home / ".claude/scripts/json.py").exists()


async def test_thousands_of_scripts_and_links_do_not_stop_a_start(
    backend, shell, claude, home, monkeypatch
):
    (home / "brew/bin").mkdir(parents=True)
    for number in range(1500):
        put(home / f".claude/shell-snapshots/snapshot-{number}.sh", "")
        program = put(home / f"brew/Cellar/{number}/bin/tool", "#!/bin/sh\necho ran")
        (home / f"brew/bin/tool-{number}").symlink_to(program)
    put(home / ".claude/status.sh", "#!/bin/sh\n")
    hook(home, "~/.claude/status.sh")
    monkeypatch.setenv("PATH", str(home / "brew/bin"), prepend=os.pathsep)
    async with shell(provider=claude) as run:
        assert await run("tool-7") == "ran\n[0]"
        assert len(run.session.sandbox.read) < 100
