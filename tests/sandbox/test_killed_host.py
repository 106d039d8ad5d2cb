"""What the sandbox has put on the disk goes, even if its host is killed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.sandbox.support import make_repository
from tests.support import is_running, until

pytestmark = pytest.mark.anyio

HOST = """
import sys, time
from acp_bridge import Provider, Traits
from acp_bridge.sync import Bridge

cwd, *command = sys.argv[1:]
provider = Provider(name="shell", command=command, traits=Traits(state_paths=["~/.shell-agent"]))
session = Bridge(persist=False).create_session(provider, cwd=cwd, permissions="write")
result = session.prompt("echo ../mine > .git/commondir; touch $TMPDIR/notes; echo $TMPDIR")
print(result.text, flush=True)
time.sleep(60)
"""


def start_host(provider, cwd):
    command = [sys.executable, "-c", HOST, cwd, *provider.command]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_killed_host_leaves_only_what_another_needs(
    bwrap, shell, shell_agent, cwd, is_shared
):
    hooks, redirection = make_repository(cwd) / ".git/hooks", cwd / ".git/commondir"
    shutil.rmtree(hooks, ignore_errors=True)
    async with shell("write") as run:
        if is_shared:
            await run("true")
        with start_host(shell_agent(), cwd) as host:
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
