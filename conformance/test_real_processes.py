"""How the CLIs are launched, and that nothing of them outlives a session or its host."""

import json
import os
import signal
import subprocess
import sys

import anyio
import psutil
import pytest

from acp_bridge import Timeouts
from acp_bridge.testing._trial import read_until
from conformance.real import processes_in, session_on
from fake_providers.stubs import Shell, Stall
from tests.support import is_running, raises, until

pytestmark = pytest.mark.anyio

SLEEP = Shell("echo Waiting; sleep 90")  # claude refuses a command that begins with a long sleep
HOST = """
import json, sys
import anyio
from acp_bridge import Bridge, Provider

async def main(provider, cwd):
    async with Bridge(persist=False) as bridge:
        session = await bridge.create_session(Provider(**provider), cwd=cwd, permissions="all")
        await session.prompt("Wait.")

anyio.run(main, *json.load(sys.stdin))
"""


def tool_runs(rig):
    return any(p.info["name"] == "sleep" for p in processes_in(rig))


async def until_nothing_is_left(rig):
    with anyio.move_on_after(5):
        await until(lambda: not processes_in(rig))
    assert processes_in(rig) == []


@pytest.mark.parametrize("ending", ["close", "cancelled task"])
async def test_a_running_tool_ends_with_its_session(current_cli, ending):
    with current_cli.rig() as rig:
        rig.stub.script(SLEEP, Stall())
        with anyio.CancelScope() as task:
            async with (
                session_on(rig, permissions="all") as session,
                session.stream("Wait.") as turn,
            ):
                assert await read_until(turn, lambda: tool_runs(rig))
                if ending == "close":
                    await session.close()
                    await until_nothing_is_left(rig)
                task.cancel()
                await anyio.sleep_forever()
        await until_nothing_is_left(rig)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
async def test_a_running_tool_ends_with_its_host(current_cli, ending):
    with current_cli.rig() as rig:
        rig.stub.script(SLEEP, Stall())
        provider = rig.provider.model_dump(mode="json", include={"name", "command", "env"})
        command = [sys.executable, "-c", HOST]
        async with await anyio.open_process(command, stdout=None, stderr=None) as host:
            try:
                await host.stdin.send(json.dumps([provider, str(rig.cwd)]).encode())
                await host.stdin.aclose()
                await until(lambda: tool_runs(rig), seconds=60)
                descendants = psutil.Process(host.pid).children(recursive=True)
            finally:
                host.send_signal(ending)
            await until_nothing_is_left(rig)
        assert len(descendants) > 2
        await until(lambda: not any(is_running(p.pid) for p in descendants), seconds=5)


async def test_a_stalled_api_is_a_timeout_that_leaves_no_process(current_cli):
    with current_cli.rig(timeouts=Timeouts(silence=2)) as rig:
        rig.stub.script(Stall())
        async with session_on(rig) as session:
            await session.start()
            assert processes_in(rig)
            with raises("timeout", "silent for 2 s"):
                await session.prompt("hi")
            assert processes_in(rig) == []


async def test_a_node_too_old_for_claude_is_named(find_cli, tmp_path):
    node = tmp_path / "node"
    node.write_text("#!/bin/sh\necho v20.1.0\n")
    node.chmod(0o755)
    with find_cli("claude").rig(env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as rig:
        async with session_on(rig) as session:
            with raises("provider_not_installed", f"Node.js 22 or later, and {node} is .* 20.1.0"):
                await session.prompt("hi")


@pytest.mark.parametrize("automatic", [True, False])
async def test_gemini_is_one_process_with_the_heap_that_it_would_give_itself(
    find_cli, tmp_path, automatic
):
    probe, limits = tmp_path / "probe.cjs", tmp_path / "limits"
    limit = "require('v8').getHeapStatistics().heap_size_limit"
    probe.write_text(f"require('fs').appendFileSync({json.dumps(str(limits))}, {limit} + ' ')")
    cli = find_cli("gemini")
    with cli.rig(sandbox=False, env={"NODE_OPTIONS": f"--require {probe}"}) as rig:
        settings = json.loads((rig.home / ".gemini/settings.json").read_text())
        settings["advanced"] = {"autoConfigureMemory": automatic}
        (rig.home / ".gemini/settings.json").write_text(json.dumps(settings))
        async with session_on(rig) as session:
            await session.start()
            assert len(processes_in(rig)) == 1

        env = {name: value for name, value in rig.provider.env.items() if value is not None}
        await anyio.run_process(
            [cli.executable, "--acp"],
            env=env | {"PATH": os.environ["PATH"]},
            cwd=rig.cwd,
            stdin=subprocess.DEVNULL,
        )
    ours, its_launchers, its_own = limits.read_text().split()
    assert ours == its_own
    assert automatic or ours == its_launchers
