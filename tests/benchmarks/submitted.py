"""Submitted turns: a logged burst, and many readers of many sessions over HTTP."""

import asyncio
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import accumulate
from pathlib import Path
from statistics import median, quantiles

import psutil
from anyio.to_thread import run_sync

from acp_bridge import Bridge, Provider
from tests.benchmarks import clients
from tests.benchmarks.measure import ratio, rounds
from tests.benchmarks.speed import BURST, ROUNDS

SESSIONS, READERS, EVENTS = 200, 5, 1000
TOKEN = "for-the-benchmark"


async def logged(report):
    async def run(turn, prompt):
        assert BURST <= await turn(prompt) <= BURST * 1.05 + 1  # with our blank lines and notice

    async with submitted() as ours, clients.sdk() as sdk:
        for stream in ("small", "mixed"):
            turns = {"ours": ours, "sdk": sdk}
            prompt = f"{stream} {BURST}"
            took = await rounds(ROUNDS, **{k: partial(run, v, prompt) for k, v in turns.items()})
            report.row(
                f"events, {stream}, submitted and logged",
                ratio(took["sdk"], took["ours"]),
                "x SDK rate",
                at_least=1,
                note=f"{BURST / median(took['ours']):,.0f} a second",
            )


@asynccontextmanager
async def submitted():
    """Returns once the turn is in SQLite, on disk. The log's own numbers count its events."""
    length = 0

    async def turn(prompt):
        nonlocal length
        await session.result(turn_id := await session.submit(prompt))
        before = length
        async for entry in session.follow(after=length + BURST):
            if (entry.turn_id, entry.event.kind) == (turn_id, "turn_ended"):
                length = entry.seq
                break
        return length - before - len(["turn_started", "turn_ended"])

    with tempfile.TemporaryDirectory() as directory:
        async with Bridge(state_dir=directory) as bridge:
            session = await bridge.create_session(Provider(**clients.PROVIDER), cwd=".")
            yield turn


async def readers(report):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    names = [f"s{number}" for number in range(SESSIONS)]
    with tempfile.TemporaryDirectory() as directory, server(Path(directory)) as (process, port):

        async def call(method, each):
            await run_sync(post, port, method, each)

        await call("create_session", [{"provider": "bench", "cwd": ".", "name": n} for n in names])
        idle = process.memory_info().rss
        await call("start", [{"session_id": name} for name in names])
        connect = partial(asyncio.get_running_loop().create_connection, host="127.0.0.1", port=port)
        everyone = [(await connect(partial(Reader, name)))[1] for name in names * READERS]
        await call("submit", [{"session_id": n, "content": f"stamped {EVENTS}"} for n in names])
        for reader in everyone:
            await reader.started.wait()
        await run_sync(Path(directory, "go").touch)
        began, spent = time.monotonic(), sum(process.cpu_times()[:2])
        for reader in everyone:
            await reader.ended.wait()
        seconds, spent = time.monotonic() - began, sum(process.cpu_times()[:2]) - spent
        status = await run_sync(Path(f"/proc/{process.pid}/status").read_text)
        peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    heard = [reader.events() for reader in everyone]
    wrong = sum([number for number, _ in events] != list(range(EVENTS)) for events in heard)
    percentiles = quantiles([delay for events in heard for _, delay in events], n=100)
    load = f"{SESSIONS} sessions x {READERS} readers"
    rate = f"{sum(map(len, heard)) / seconds:,.0f} events delivered a second, for {seconds:.0f} s"
    report.row(f"{load}: with a gap or repeat", wrong, "readers", at_most=0, note=rate)
    report.row(f"{load}: delay, p50", percentiles[49] * 1000, "ms")
    report.row(f"{load}: delay, p99", percentiles[98] * 1000, "ms")
    report.row(f"{load}: server's peak", peak, "MiB", note=f"{idle / 2**20:.0f} MiB before")
    report.row(f"{load}: server's CPU", spent / seconds, "cores")


class Reader(asyncio.Protocol):
    """Only notes what came when, so as to leave the processor to the server."""

    def __init__(self, session):
        self.started, self.ended = asyncio.Event(), asyncio.Event()
        self._session, self._pieces, self._times = session, [b""], [0]

    def connection_made(self, transport):
        self._transport = transport
        head = f"GET /sessions/{self._session}/events HTTP/1.1\r\nHost: localhost\r\n"
        transport.write(f"{head}Authorization: Bearer {TOKEN}\r\n\r\n".encode())

    def data_received(self, data):
        latest = self._pieces[-1][-16:] + data
        if not self.started.is_set() and b'"turn_started"' in latest:
            self.started.set()
        if b'"turn_ended"' in latest:
            self._transport.close()
        self._times.append(time.monotonic())
        self._pieces.append(data)

    def connection_lost(self, error):
        self.started.set()
        self.ended.set()

    def events(self):
        """Each chunk's number, and the seconds from its agent's write to its arrival here."""
        ends = list(accumulate(map(len, self._pieces)))
        found = re.finditer(rb'"text":"(\d+) ([\d.]+);"', b"".join(self._pieces))
        return [(int(m[1]), self._times[bisect_left(ends, m.end())] - float(m[2])) for m in found]


@contextmanager
def server(directory):
    (config := directory / "config.toml").write_text(
        f"[providers.bench]\ncommand = {json.dumps(clients.AGENT)}"
    )
    command = [sys.executable, "-m", "acp_bridge", "serve", "--http", "127.0.0.1:0"]
    command += ["--root", directory, "--state-dir", directory, "--config", config]
    env = os.environ | {"ACP_BRIDGE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield psutil.Process(process.pid), int(process.stderr.readline().rpartition(":")[2])
        finally:
            process.terminate()
            print(*process.stderr.readlines()[1:], sep="", end="", file=sys.stderr)


def post(port, method, each):
    batch = [{"jsonrpc": "2.0", "id": 1, "method": method, "params": params} for params in each]
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/rpc", json.dumps(batch), {"authorization": f"Bearer {TOKEN}"})
        errors = [reply for reply in json.load(connection.getresponse()) if "error" in reply]
    assert not errors, errors[0]
