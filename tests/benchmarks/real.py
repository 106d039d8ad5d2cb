"""The current real CLIs against their stubs, beside a raw JSON-RPC script."""

import json
import os
import socket
import subprocess
import time
from contextlib import asynccontextmanager, chdir, contextmanager, suppress
from dataclasses import replace
from statistics import median

import anyio
import psutil
from pytest import MonkeyPatch

from acp_bridge import Bridge, events
from conformance.versions import CURRENT, OTHERS
from tests.benchmarks.clients import Pipe
from tests.benchmarks.measure import ratio
from tests.sandbox.support import choose_backend

ROUNDS = 7
SPARE_TARGETS = {"claude": 0.8, "codex": 0.35, "gemini": 0.25}


def require_sealed():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not all(
        c.executable for c in CURRENT
    ):
        raise SystemExit("The real CLIs run only installed and sealed: use .ci/bench real.")


@contextmanager
def raw_session(launch):
    with Pipe(launch.command, env=launch.env, cwd=launch.cwd, stderr=subprocess.DEVNULL) as pipe:
        pipe.call("initialize", protocolVersion=1, clientCapabilities={})
        yield pipe, pipe.call("session/new", cwd=launch.cwd, mcpServers=[])[0]["sessionId"]


def raw_first_token(launch, warm):
    began = time.perf_counter()
    with raw_session(launch) as (pipe, session_id):
        began = time.perf_counter() if warm else began
        prompt = [{"type": "text", "text": "hi"}]
        pipe.send("session/prompt", {"sessionId": session_id, "prompt": prompt})
        next(line for line in pipe.process.stdout if b"Hello from the stub" in line)
        seconds = time.perf_counter() - began
        next(line for line in pipe.process.stdout if "id" in json.loads(line))
    return seconds


async def our_first_token(bridge, rig, warm):
    """The session, when the wait began and ended, and the memory of its tree."""
    session = await bridge.create_session(rig.provider, cwd=rig.cwd)
    if warm:
        await session.start()
    began = time.time()
    async with session.stream("hi") as turn:
        [first, *_] = [time.time() async for event in turn if isinstance(event, events.Text)]
    memory = await session.memory_usage()
    await session.close()
    return session.id, began, first, memory


def our_share(trace, session_id, began, first):
    """The part of a wait in which the provider had no request of ours to work on."""
    theirs, asked = 0, None
    for entry in map(json.loads, trace.read_text().splitlines()):
        message = entry.get("message", {})
        if entry["session_id"] != session_id:
            continue
        if entry["direction"] == "sent":
            asked = entry["time"]
        elif asked and ("result" in message or "Hello from the stub" in str(message)):
            theirs, asked = theirs + entry["time"] - asked, None
            if "result" not in message:
                break
    return 1 - theirs / (first - began)


def start_up_cost(launch):
    """The processor seconds and resident bytes of a tree that has just made a session."""
    with raw_session(launch) as (pipe, _):
        root, seconds, size = psutil.Process(pipe.process.pid), 0, 0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
                size += process.memory_info().rss
        return seconds, size


async def first_token(report):
    require_sealed()
    for cli in CURRENT:
        launches = []

        @asynccontextmanager
        async def remember(launch, launches=launches):
            launches.append(launch)
            yield launch

        with cli.rig(around_process=remember) as rig:
            trace, ours, raw = rig.home / "trace", {False: [], True: []}, {False: [], True: []}
            async with Bridge(state_dir=rig.home / "state", trace=trace) as bridge:
                await our_first_token(bridge, rig, warm=False)
                for warm in [False, True] * ROUNDS:
                    ours[warm].append(await our_first_token(bridge, rig, warm))
                    raw[warm].append(raw_first_token(launches[0], warm))
            for warm, when in [(False, "cold"), (True, "after start()")]:
                seconds = [first - began for _, began, first, _ in ours[warm]]
                note = f"{median(seconds):.2f} s; raw {median(raw[warm]):.2f} s"
                report.row(
                    f"{cli.id} first token, {when}", ratio(seconds, raw[warm]), "x raw", note=note
                )
            share = median(our_share(trace, *run[:3]) for run in ours[False])
            report.row(f"{cli.id} our share of a cold start", share * 100, "%", at_most=5)
            memory = median(run[3] for run in ours[False]) / 2**20
            report.row(f"{cli.id} tree after a turn", memory, "MiB")
            compare_launches(report, cli, launches[0])


def compare_launches(report, cli, launch):
    tuning = ("GEMINI_CLI_NO_RELAUNCH", "NODE_COMPILE_CACHE")
    env = {name: value for name, value in launch.env.items() if name not in tuning}
    plain = replace(launch, command=cli.provider.command, env=env)
    costs = [(*start_up_cost(launch), *start_up_cost(plain)) for _ in range(ROUNDS)]
    our_cpu, our_size, plain_cpu, plain_size = zip(*costs, strict=True)
    target = 0.65 if cli.name == "gemini" else None
    report.row(f"{cli.id} start-up CPU", ratio(our_cpu, plain_cpu), "x plain", at_most=target)
    report.row(f"{cli.id} start-up memory", ratio(our_size, plain_size), "x plain", at_most=target)


async def sandbox(report):
    """Each round starts the CLI bare, and behind the gateway in each back end, in turn."""
    require_sealed()
    for cli in (*CURRENT, *OTHERS):
        backends = ["none", "bubblewrap", "landlock"][: 2 if cli.name == "codex" else 3]
        seconds = {backend: [] for backend in backends}
        with cli.rig() as rig:
            neither = {"sandbox": False, "gateway": "off"}
            bare = replace(rig, provider=rig.provider.model_copy(update=neither))
            async with Bridge(state_dir=rig.home / "state") as bridge:
                for number in range(ROUNDS + 1):
                    shift = number % len(backends)
                    for backend in backends[shift:] + backends[:shift]:
                        with MonkeyPatch.context() as patch:
                            choose_backend(backend, rig.home, patch)
                            used = bare if backend == "none" else rig
                            _, began, first, _ = await our_first_token(bridge, used, warm=False)
                        seconds[backend].append(first - began)
        plain = seconds.pop("none")[1:]
        for backend, taken in seconds.items():
            note = f"{median(taken[1:]):.2f} s; bare {median(plain):.2f} s"
            measure = f"{cli.id} cold first token, gateway and {backend}"
            report.row(measure, ratio(taken[1:], plain), "x bare", at_most=1.10, note=note)


async def spares(report):
    """Each session is in a new plain folder, the host's own. Nothing else runs meanwhile."""
    require_sealed()
    for cli in CURRENT:
        with cli.rig() as rig:
            seconds = {0: [], 1: []}
            for number, count in enumerate([0, 1] * (ROUNDS + 1)):
                (cwd := rig.cwd / str(number)).mkdir()
                trace = rig.home / f"trace-{number}"
                settings = {"providers": [rig.provider], "spares": {cli.name: count}}
                async with Bridge(state_dir=rig.home / "state", trace=trace, **settings) as bridge:
                    if count:
                        with chdir(cwd):
                            await until_a_spare_rests(trace)
                    began = time.perf_counter()
                    await (await bridge.create_session(cli.name, cwd=cwd)).prompt("hi")
                    seconds[count].append(time.perf_counter() - began)
        cold, warm = seconds[0][1:], seconds[1][1:]
        report.row(
            f"{cli.id} first turn with a spare",
            ratio(warm, cold),
            "x cold",
            at_most=SPARE_TARGETS[cli.name],
            note=f"{median(warm):.2f} s; cold {median(cold):.2f} s",
        )


async def until_a_spare_rests(trace):
    """It has answered `initialize`, and has finished what it goes on to do by itself."""

    def processor_seconds():
        seconds = 0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
        return seconds

    with anyio.fail_after(60):
        while True:
            answered, before = (
                '"result"' in await anyio.Path(trace).read_text(),
                processor_seconds(),
            )
            await anyio.sleep(0.3)
            if answered and processor_seconds() - before < 0.02:
                return


async def burst(report):
    require_sealed()
    with CURRENT[0].rig() as rig:
        async with Bridge(persist=False) as bridge:
            sessions = [await bridge.create_session(rig.provider, cwd=rig.cwd) for _ in range(50)]
            began = time.perf_counter()
            await anyio.gather(*(session.start() for session in sessions))
            note = f"{time.perf_counter() - began:.0f} s on {os.cpu_count()} cores"
            live = sum(session.has_live_session for session in sessions)
    report.row(f"{CURRENT[0].id} burst of 50 starts", live, "live", at_least=50, note=note)
