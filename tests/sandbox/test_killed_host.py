"""What the sandbox has put on the disk goes, even if its host is killed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.sandbox.support import choose_backend, make_repository, put
from tests.support import is_running, until

pytestmark = pytest.mark.anyio

HOST = """
import sys
from acp_bridge import Provider, Traits
from acp_bridge.sync import Bridge

cwd, script, *command = sys.argv[1:]
provider = Provider(name="shell", command=command, traits=Traits(state_paths=["~/.shell-agent"]))
with Bridge(persist=False) as bridge:
    session = bridge.create_session(provider, cwd=cwd, permissions="write")
    print(session.prompt(script).text, flush=True)
    sys.stdin.read()
"""


def start_host(provider, cwd, script):
    command = [sys.executable, "-c", HOST, cwd, script, *provider.command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_killed_host_leaves_only_what_another_needs(
    bwrap, shell, shell_agent, cwd, is_shared
):
    hooks, redirection = make_repository(cwd) / ".git/hooks", cwd / ".git/commondir"
    shutil.rmtree(hooks, ignore_errors=True)
    async with shell("write") as run:
        if is_shared:
            await run("true")
        script = "echo ../mine > .git/commondir; touch $TMPDIR/notes; echo $TMPDIR"
        with start_host(shell_agent(), cwd, script) as host:
            try:
                temporary = Path(host.stdout.readline().decode().strip())
                assert (temporary / "notes").exists() and hooks.exists() and redirection.exists()
                children = psutil.Process(host.pid).children()  # The watchdog is one of them.
            finally:
                host.kill()
        await until(lambda: not any(is_running(child.pid) for child in children), seconds=20)
        assert not any(map(os.path.exists, [temporary, redirection]))
        assert hooks.exists() == is_shared
    assert not hooks.exists()


@pytest.mark.parametrize("is_killed", [False, True])
async def test_nothing_is_removed_behind_a_link_that_the_agent_made(
    shell_agent, cwd, tmp_path, monkeypatch, is_killed
):
    choose_backend("landlock", tmp_path, monkeypatch)  # Bubblewrap would not let `.git` be moved.
    make_repository(cwd)
    users = tmp_path / "other/.git/worktrees/feature/commondir"
    put(users, "../..")
    script = f"mv .git moved && ln -s {users.parent} .git; echo done"
    with start_host(shell_agent(), cwd, script) as host:
        try:
            assert host.stdout.readline() == b"done\n" and (cwd / ".git").is_symlink()
            children = psutil.Process(host.pid).children()
            if not is_killed:
                host.stdin.close()
                assert host.wait(20) == 0
        finally:
            host.kill()
    await until(lambda: not any(is_running(child.pid) for child in children), seconds=20)
    assert users.exists()
