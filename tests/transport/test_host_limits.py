"""A host that runs out of descriptors, forks, or cannot write to its home."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from acp_bridge import Bridge
from tests.cli_support import cli, environment
from tests.support import ROOT, is_running, survivors, until

on_both = pytest.mark.parametrize("backend", ["asyncio", "trio"])

PRELUDE = """
import anyio, os, resource, sys, time
from acp_bridge import Bridge, BridgeError, Provider, Timeouts
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
taken = []

def take_every_descriptor():
    while True:
        try:
            taken.append(os.dup(0))
        except OSError:
            return
"""


def host(main, backend="asyncio"):
    program = f"{PRELUDE}{main}\nanyio.run(main, backend={backend!r})"
    return [sys.executable, "-c", program]


def output_of(command):
    done = subprocess.run(command, cwd=ROOT, input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@on_both
def test_a_process_is_ended_with_no_descriptor_free(fake, backend):
    fake.script({"steps": [{"spawn": "detached"}]}, ignore=["eof", "sigterm"])
    main = """
async def main():
    async with Bridge(providers=[Provider(name="fake", timeouts=Timeouts(stop=0.05))]) as bridge:
        session = await bridge.create_session("fake", cwd=".")
        await session.prompt("hi")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))  # what it closes is no use either
        await session.suspend()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(session.has_live_session, flush=True)
        os._exit(0)
"""
    assert output_of(host(main, backend)) == ["False"]
    assert (len(fake.children), survivors(fake)) == (1, [])


@pytest.mark.anyio
async def test_a_killed_hosts_fork_keeps_neither_the_lease_nor_the_agents_input(fake):
    main = """
import psutil
async def main():
    async with Bridge() as bridge:
        await (await bridge.create_session("fake", cwd=".", name="work")).prompt("one")
        for child in psutil.Process().children():
            if "watchdog_main" in str(child.cmdline()):
                child.kill()  # so that only the end of its input can end the agent
        if not os.fork():
            print(os.getpid(), flush=True)
            time.sleep(60)
        os.kill(os.getpid(), 9)
"""
    with subprocess.Popen(host(main), cwd=ROOT, stdout=subprocess.PIPE) as killed:  # noqa: ASYNC220
        fork = int(killed.stdout.readline())
    try:
        await until(lambda: not survivors(fake))
        async with Bridge() as bridge:
            await (await bridge.open_session("work")).prompt("two")
        assert is_running(fork)
    finally:
        with suppress(ProcessLookupError):
            os.kill(fork, signal.SIGKILL)


def test_the_fake_runs_with_a_home_that_cannot_be_written(tmp_path):
    (home := tmp_path / "home").touch()  # unlike a mode, this stops root too
    env = environment(HOME=str(home), TMPDIR=str(tmp_path))
    for name in ("FAKE_PROVIDER_HOME", "ACP_BRIDGE_STATE_DIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        env.pop(name, None)
    assert "heard: hi" in cli("run", "fake", "hi", env=env).stdout
