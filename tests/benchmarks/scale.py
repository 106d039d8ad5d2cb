"""Memory for each session, a large store, and many sessions through few slots."""

import re
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial
from statistics import median

import anyio
import psutil

from acp_bridge import Bridge, Provider
from fake_providers import Fake
from tests.benchmarks.clients import PROVIDER
from tests.benchmarks.measure import ratio, rounds

LIVE = 200


async def memory(report):
    for measure, prompt, target in [
        ("at 50 chunks a second", "paced 250", 150),
        ("flooded", "small 5000", 1024),
    ]:
        run = await anyio.run_process([sys.executable, "-m", __name__, prompt], stderr=None)
        report.row(
            f"host memory, {LIVE} sessions {measure}", float(run.stdout), "KiB each", at_most=target
        )


async def peak_kib_per_session(prompt, url=None):
    """Run in a fresh process: the growth of its peak resident size over one warm session's."""

    async def stream(session):
        async with session.stream(prompt) as turn:
            async for _ in turn:
                pass

    provider = Provider(**PROVIDER)
    async with Bridge(store=url, persist=bool(url)) as bridge:
        await (await bridge.create_session(provider, cwd=".")).prompt("small 1")
        before = psutil.Process().memory_info().rss / 1024
        sessions = [await bridge.create_session(provider, cwd=".") for _ in range(LIVE)]
        await anyio.gather(*(session.start() for session in sessions))
        await anyio.gather(*map(stream, sessions))
        assert all(session.has_live_session for session in sessions)
        status = await anyio.Path("/proc/self/status").read_text()
        return (int(re.search(r"VmHWM:\s*(\d+)", status)[1]) - before) / LIVE


async def store(report):
    async def open_and_choose(directory, count):
        async with Bridge(state_dir=directory) as bridge:
            for number in range(50):
                session = await bridge.open_session(f"session-{number * 199 % count}")
                await session.set_model(f"model-{time.monotonic_ns()}")
                await session.close()

    with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
        for directory, count in [(few, 10), (many, 10_000)]:
            async with Bridge(state_dir=directory) as bridge:
                for number in range(count):
                    await bridge.create_session("fake", cwd=".", name=f"session-{number}")
        took = await rounds(
            9, few=partial(open_and_choose, few, 10), many=partial(open_and_choose, many, 10_000)
        )
    note = f"{median(took['many']) / 50 * 1000:.1f} ms"
    slower = ratio(took["many"], took["few"])
    report.row("open and set_model among 10,000", slower, "x among 10", at_most=2, note=note)


async def slots(report):
    running = peak = 0

    @asynccontextmanager
    async def count(launch):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        yield launch
        running -= 1

    with tempfile.TemporaryDirectory() as root:
        fake, began = Fake(f"{root}/fake"), time.perf_counter()
        provider = Provider(name="fake", env=fake.env, around_process=count)
        async with Bridge(state_dir=root, max_live=16) as bridge:
            models = ["fake-small", "fake-large"] * 500
            sessions = [await bridge.create_session(provider, cwd=root, model=m) for m in models]
            for _ in range(2):
                await anyio.gather(*(session.prompt(session.model) for session in sessions))
        turns = fake.turns
        assert len(turns) == 2000 and all(turn.model == turn.text for turn in turns)
        assert sum(bool(turn.history) for turn in turns) == 1000
        note = f"2,000 turns, {len(fake.starts):,} starts, {time.perf_counter() - began:.0f} s"
    report.row("1,000 sessions, two turns each", peak, "processes", at_most=16, note=note)


if __name__ == "__main__":
    print(anyio.run(peak_kib_per_session, *sys.argv[1:]))
