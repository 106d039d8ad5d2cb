"""No descendant outlives its session or the host, and nothing else is touched."""

import asyncio
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from acp_bridge import Bridge, Launch
from acp_bridge._transport.process import spawn
from acp_bridge._transport.watchdog import Watchdog
from tests.faults import assert_recovers, chosen_session
from tests.support import (
    ROOT,
    cancel_by_scope,
    cancel_natively,
    is_running,
    raises,
    survivors,
    until,
)

on_both = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
pytestmark = pytest.mark.anyio

QUICK = {"cancel": 0.05, "stop": 0.05}
SPAWN = [{"spawn": kind} for kind in ("detached", "holding_pipes", "orphaned")]
BUSY = [*SPAWN, {"say": "working"}, {"do": "hang"}]
BYSTANDER = """
import signal, sys
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda *_: print("signalled", flush=True))
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def bystander(private_directories, cwd):
    """Like a provider's child in its directory, environment and session, but none of theirs."""
    command = [sys.executable, "-IS", "-c", BYSTANDER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, start_new_session=True, **pipes) as process:
        yield
        assert (process.communicate()[0], process.returncode) == (b"", 0)


@pytest.fixture
def new_children(bystander):
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


@on_both
@pytest.mark.parametrize("ignore", [[], ["eof"], ["eof", "sigterm"]], ids=str)
async def test_a_close_ends_the_whole_tree_and_the_watchdog(
    bridge, fake, cwd, new_children, ignore
):
    fake.script({"steps": [*SPAWN, {"spawn": "without_env"}]}, ignore=ignore)
    session = await chosen_session(bridge, fake, cwd, timeouts=QUICK)
    await session.prompt("hi")
    assert (len(survivors(fake)), len(new_children())) == (5, 2)
    await session.close()
    assert (survivors(fake), new_children()) == ([], set())


@on_both
async def test_a_stopped_process_is_ended_too(bridge, fake, cwd):
    session = await chosen_session(bridge, fake, cwd, timeouts=QUICK)
    await session.start()
    psutil.Process(fake.starts[0].pid).suspend()
    await session.suspend()
    assert survivors(fake) == []


@on_both
async def test_a_crash_takes_its_own_tree_and_spares_other_sessions(
    bridge, fake, cwd, new_children
):
    fake.script({"match": "die", "steps": [*SPAWN, {"crash": -9}]}, {"steps": SPAWN})
    spared, doomed = [await chosen_session(bridge, fake, cwd) for _ in range(2)]
    await spared.prompt("live")
    theirs = survivors(fake)
    with raises("provider_crashed"):
        await doomed.prompt("die")
    assert (survivors(fake), len(theirs)) == (theirs, 4)
    await spared.suspend()
    assert (survivors(fake), new_children()) == ([], set())


async def by_repeated_task_cancel(work, ready):
    task = asyncio.ensure_future(work())
    await until(ready)
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    assert task.cancelled()


async def by_asyncio_timeout(work, ready):
    async def expire(scope):
        await until(ready)
        scope.reschedule(0)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            expiry = asyncio.ensure_future(expire(timeout))
            await work()
    await expiry


cancellations = pytest.mark.parametrize(
    ("anyio_backend", "cancel"),
    [
        ("trio", cancel_by_scope),
        ("asyncio", cancel_by_scope),
        ("asyncio", cancel_natively),
        ("asyncio", by_repeated_task_cancel),
        ("asyncio", by_asyncio_timeout),
    ],
)


@cancellations
@pytest.mark.parametrize("on", ["initialize", "session/prompt"])
async def test_cancelling_the_bridges_task_leaves_nothing(fake, cwd, new_children, cancel, on):
    async def host():
        async with Bridge() as bridge:
            await (await chosen_session(bridge, fake, cwd, timeouts=QUICK)).prompt("hi")

    fake.script({"on": on, "steps": BUSY}, ignore=["eof"])
    await cancel(host, lambda: len(fake.children) == len(SPAWN))
    await until(lambda: not survivors(fake) and not new_children(), seconds=5)


@cancellations
async def test_cancelling_a_prompts_task_leaves_a_usable_session(bridge, fake, cwd, cancel):
    fake.script({"steps": BUSY})
    session = await chosen_session(bridge, fake, cwd, timeouts=QUICK)
    await cancel(lambda: session.prompt("hi"), lambda: len(fake.children) == len(SPAWN))
    await until(lambda: not survivors(fake), seconds=5)
    await assert_recovers(session, fake)


def watchdogs(host):
    found = []
    for child in psutil.Process(host.pid).children():
        with suppress(psutil.Error):
            found += [child] * any("watchdog" in Path(part).name for part in child.cmdline())
    return found


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("backend", "death", "twist"),
    [
        ("asyncio", signal.SIGKILL, "stubborn"),
        ("trio", signal.SIGTERM, "stubborn"),
        ("asyncio", signal.SIGTERM, None),
        ("asyncio", signal.SIGINT, None),
        ("trio", signal.SIGKILL, "fork"),
        ("asyncio", signal.SIGKILL, "watchdog killed"),
        ("trio", signal.SIGKILL, "watchdog killed"),
    ],
)
@pytest.mark.slow
def test_nothing_outlives_the_host(fake, cwd, backend, death, twist):
    steps = [*BUSY[:-1], {"do": "stall"}]
    fake.script({"steps": steps}, ignore=["eof", "sigterm"] * (twist == "stubborn"))
    command = [sys.executable, "-m", "tests.host", backend, cwd, *["fork"] * (twist == "fork")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as host:
        try:
            fork = int(host.stdout.readline())
            [watchdog] = watchdogs(host)
            if twist == "watchdog killed":
                watchdog.kill()
                assert b"Started the watchdog" in host.stdout.readline()
                [watchdog] = watchdogs(host)
            assert len(survivors(fake)) == 4
            host.send_signal(death)
            wait_for(lambda: not survivors(fake) and not is_running(watchdog.pid), 5)
        finally:
            host.kill()
    if fork:
        assert is_running(fork)  # the host's own child, and so not for the bridge to end
        psutil.Process(fork).kill()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_child_that_has_exited_unnoticed_is_ended_cleanly(cwd):
    async with spawn(Launch([sys.executable, "-IS", "-c", ""], {}, str(cwd)), Watchdog()) as child:
        wait_for(lambda: not is_running(child.pid), 20)  # blocks, so that the loop cannot notice
        await child.end()
    assert child.exit_status == "exit status 0"


@on_both
async def test_the_watchdog_ends_a_tree_at_its_latest_deadline_and_no_other(cwd):
    launch, watchdog = Launch(["sh", "-c", "sleep 60 & echo $!; wait"], {}, str(cwd)), Watchdog()
    async with spawn(launch, watchdog) as due, spawn(launch, watchdog) as renewed:
        tools = [int(await child.stdout.receive()) for child in (due, renewed)]
        soon = time.monotonic() + 0.5
        renewed.end_at(soon)
        renewed.end_at(soon + 600)
        due.end_at(soon)
        wait_for(lambda: not is_running(due.pid) and not is_running(tools[0]), 20)  # frozen
        assert time.monotonic() >= soon
        assert is_running(renewed.pid) and is_running(tools[1])
