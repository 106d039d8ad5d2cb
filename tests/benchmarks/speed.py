"""Our public API beside the official SDK and a bare pipe loop."""

import sys
from contextlib import AsyncExitStack
from functools import partial
from statistics import median

import anyio

from tests.benchmarks import clients
from tests.benchmarks.measure import ratio, rounds

ROUNDS = 15
BURST = 20_000


async def speed(report):
    async with AsyncExitStack() as stack:
        turns = {
            name: await stack.enter_async_context(getattr(clients, name)())
            for name in ("ours", "serve", "sdk", "floor")
        }

        async def race(prompt, events, names=("ours", "sdk", "floor")):
            async def run(turn):
                # The bridge adds a blank line between messages, and may add a notice.
                assert events <= await turn(prompt) <= events * 1.05 + 1

            return await rounds(ROUNDS, **{name: partial(run, turns[name]) for name in names})

        for stream, least in [("small", 8), ("mixed", 6)]:
            took = await race(f"{stream} {BURST}", BURST, names=turns)
            for name, face, target in [("ours", "Python", least), ("serve", "serve", 3)]:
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
