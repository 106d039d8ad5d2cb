"""What the gateway adds to a request, beside a direct connection to the same API.

The API and the caller run in processes of their own (`gateway_ends.py`), so that this process's
CPU time and memory are the gateway's.
"""

import json
import sys
import tempfile
import time
from statistics import median

import anyio
import psutil
from anyio.streams.buffered import BufferedByteReceiveStream

from acp_bridge import Bridge, Provider
from fake_providers import Fake

ENDS = [sys.executable, "-m", "tests.benchmarks.gateway_ends"]
ROUNDS = 200
EVENTS = 3000
MEGABYTES = 100


async def gateway(report):
    async with await anyio.open_process([*ENDS, "api"], stderr=None) as api:
        url = (await BufferedByteReceiveStream(api.stdout).receive_until(b"\n", 100)).decode()
        with tempfile.TemporaryDirectory() as home:
            fake = Fake(home, "fake-claude")
            env = fake.env | {"ANTHROPIC_API_KEY": "dummy"}
            provider = Provider(name="fake-claude", base_url=url, env=env, gateway="observe")
            async with Bridge(persist=False) as bridge:
                session = await bridge.create_session(provider, cwd=home)
                await session.prompt("Start the process, and so its gateway.")
                given = psutil.Process(fake.starts[0].pid).environ()
                await measure(report, url, given["ANTHROPIC_BASE_URL"], given["ANTHROPIC_API_KEY"])
        await api.stdin.aclose()


async def measure(report, direct, through, token):
    async def call(urls, *, rounds=1, events=1, size=100, pause=0):
        """For each URL, the seconds to the first event in each round."""
        order = json.dumps([urls, token, rounds, {"events": events, "size": size, "pause": pause}])
        return json.loads((await anyio.run_process([*ENDS, "call", order], stderr=None)).stdout)

    bare, ours = await call([direct, through], rounds=ROUNDS)
    added = median(b - a for a, b in zip(bare, ours, strict=True)) * 1000
    note = f"a 50 kB request; {median(bare) * 1000:.2f} ms direct"
    report.row("gateway, added to the first token", added, "ms", at_most=10, note=note)

    began = time.process_time()
    await call([through], events=EVENTS, pause=0.002)  # apart, so that each is read by itself
    each = (time.process_time() - began) / EVENTS * 1000
    report.row("gateway, CPU for each streamed event", each, "ms", at_most=0.5)

    memory = [psutil.Process().memory_info().rss]

    async def sample():
        while True:
            await anyio.sleep(0.01)
            memory.append(psutil.Process().memory_info().rss)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sample)
        await call([through], events=MEGABYTES * 1000, size=1000)
        tasks.cancel_scope.cancel()
    growth = (max(memory) - memory[0]) / 2**20
    report.row(f"gateway, memory growth over {MEGABYTES} MB", growth, "MiB", at_most=5)
