"""Our public API beside the official SDK and a bare pipe loop."""

import sys
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio

from tests.benchmarks import clients
from tests.benchmarks.measure import ratio, rounds

ROUNDS = 15
BURST = 20_000


async def speed(report):
    async with AsyncExitStack() as stack:
        turns = {
            name: await stack.enter_async_context(getattr(clients, name)())
            for name in ("ours", "serve", "agent", "sdk", "floor")
        }

        async def race(prompt, events, names=("ours", "sdk", "floor")):
            async def run(turn):
                # The bridge adds a blank line between messages, and may add a notice.
                assert events <= await turn(prompt) <= events * 1.05 + 1

            return await rounds(ROUNDS, **{name: partial(run, turns[name]) for name in names})

        for stream, least in [("small", 8), ("mixed", 6)]:
            took = await race(f"{stream} {BURST}", BURST, names=turns)
            faces = [("ours", "Python", least), ("serve", "serve", 3), ("agent", "agent", 2)]
            for name, face, target in faces:
                note = f"{BURST / median(took[name]):,.0f} a second, "
                note += f"{ratio(took['floor'], took[name]):.2f} x the floor"
                faster = ratio(took["sdk"], took[name])
                report.row(
                    f"events, {stream}, {face}", faster, "x SDK rate", at_least=target, note=note
                )

        took = await race(f"large {32 * 2**20}", 1)
        note = f"{median(took['ours']) * 1000:.2f} ms, "
        note += f"{ratio(took['ours'], took['floor']):.1f} x the floor"
        slower = ratio(took["ours"], took["sdk"])
        report.row("one 32 MiB message", slower, "x SDK time", at_most=1, note=note)


async def new_sessions(report):
    def starts_and_seconds(count):
        with clients.agent_pipe(directory) as pipe:
            began = time.perf_counter()
            for _ in range(count):
                pipe.call("session/new", cwd=directory, mcpServers=[])
            seconds = (time.perf_counter() - began) / count
        return len(Path(directory, "starts").read_text()), seconds

    with TemporaryDirectory() as directory:
        for_listing, _ = starts_and_seconds(1)
        in_all, seconds = starts_and_seconds(100)
    note = f"{for_listing} for the first listing, {seconds * 1000:.1f} ms a session"
    report.row(
        "100 sessions through agent", in_all - for_listing, "processes", at_most=0, note=note
    )


async def imports(report):
    async def seconds(statement):
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        # -E, so that both sides may cache their bytecode whatever the environment says.
        return float((await anyio.run_process([sys.executable, "-E", "-c", code])).stdout)

    pairs = [
        (await seconds("from acp_bridge import Bridge"), await seconds("import acp"))
        for _ in range(ROUNDS + 1)
    ]
    ours, theirs = zip(*pairs[1:], strict=True)
    note = f"{median(ours) * 1000:.0f} ms"
    report.row("importing Bridge", ratio(ours, theirs), "x SDK time", at_most=1 / 3, note=note)
