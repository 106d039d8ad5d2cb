"""Many turns and restarts with seeded random faults: python -m tests.soak --help.

Four sessions play a seeded plan on the fake, with a random change of model before one turn in ten.
`--restarts` of the turns end their process: by a crash, a kill, a closed output, an error, an
oversized or too deep message, an ignored cancel or a suspend. A quarter of the rest have noise, a
flood, tools, unknown messages, a drifting model, a rate limit or a cancel.

The run fails if a turn takes 60 s or ends otherwise than its fault demands, if the fake's record
shows a turn on another model than the chosen one, if an error is logged, or if a process is left.
After each round it suspends the sessions and measures the host. From the first round to the last,
descriptors, tasks and children may not grow at all, memory by 8 MiB, objects by 2,000 and pooled
threads by 8.

tests/session/test_soak.py runs a short form on each event loop.
"""

import argparse
import gc
import json
import logging
import logging.handlers
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import anyio
import psutil

from acp_bridge import Bridge, BridgeError, Limits
from fake_providers import Fake
from tests.support import is_running, provider_for, until

SESSIONS = 4
HANG_SECONDS = 60
ALLOWED_GROWTH = {"memory_mib": 8, "objects": 2000, "descriptors": 0, "tasks": 0, "processes": 0}
ALLOWED_GROWTH["threads"] = 2 * SESSIONS  # idle workers stay in their pool for a while

HANG, STALL, START = {"do": "hang"}, {"do": "stall"}, {"think": "Hmm."}
# name: its steps, and how its turn must end
MILD = {
    "noise": ([{"raw": "log\n\x1b[0m"}, {"stderr": "x", "repeat": 100_000}], "end_turn"),
    "flood": ([{"think": "\ud83d", "count": 50}, {"think": "x", "count": 500}], "end_turn"),
    "tools": ([{"tool": "Run", "output": "x", "grow": 20}, {"permission": "Write"}], "end_turn"),
    "unknown": ([{"request": "x/y"}, {"update": {"sessionUpdate": "novel"}}], "end_turn"),
    "drift": ([{"do": "apply"}, {"set": {"model": "fake-small"}}], "end_turn"),
    "rate": ([{"error": {"code": -32000, "message": "Quota exceeded"}}], "rate_limited"),
    "cancel": ([START, STALL, {"error": {"code": -32603, "message": "Aborted"}}], "cancelled"),
}
FATAL = {
    "crash": ([{"spawn": "holding_pipes"}, {"say": "half"}, {"crash": 3}], "provider_crashed"),
    "killed": ([{"spawn": "orphaned"}, {"crash": -9}], "provider_crashed"),
    "mute": ([{"do": "close_stdout"}, HANG], "provider_crashed"),
    "error": ([{"error": {"code": -32603, "message": "Broken"}}], "provider_error"),
    "huge": ([{"think": "x", "repeat": 200_000}, HANG], "limit_exceeded"),
    "deep": ([{"nest": 2000}, HANG], "limit_exceeded"),
    "deaf": ([START, HANG], "cancelled"),
    "suspend": ([], "end_turn"),
}
FAULTS = {"none": ([], "end_turn"), **MILD, **FATAL}


class Soak:
    def __init__(self, directory, turns, restarts, seed):
        self.directory, self.random = directory, random.Random(seed)
        self.fake = Fake(directory / "fake")
        self.fake.script(*({"match": f"<{k}>", "steps": v[0]} for k, v in FAULTS.items() if v[0]))
        self.outcomes = Counter()
        rest = turns - restarts
        self.plan = self.random.choices([*FATAL], k=restarts)
        self.plan += self.random.choices([*MILD, "none"], [1] * len(MILD) + [21], k=rest)
        self.random.shuffle(self.plan)

    async def run(self, rounds):
        """Plays the plan in rounds, and measures the host after each."""
        provider = provider_for(self.fake, timeouts={"cancel": 0.3, "stop": 0.1})
        limits = Limits(message_bytes=150_000, queued_events=100)
        samples = []
        async with Bridge(state_dir=self.directory / "state", limits=limits) as bridge:
            sessions = [
                await bridge.create_session(provider, cwd=self.directory, model="fake-large")
                for _ in range(SESSIONS)
            ]
            for round_ in range(rounds):
                share = self.plan[round_::rounds]
                async with anyio.create_task_group() as tasks:
                    for index, session in enumerate(sessions):
                        own = random.Random(self.random.random())
                        tasks.start_soon(self._play, session, share[index::SESSIONS], own)
                for session in sessions:
                    await session.suspend()
                await anyio.wait_all_tasks_blocked()
                await until(_nothing_is_in_a_thread)
                samples.append(_measure())
        return samples

    async def _play(self, session, faults, own_random):
        for fault in faults:
            with anyio.fail_after(HANG_SECONDS):
                if own_random.random() < 0.1:
                    await session.set_model(own_random.choice(["fake-small", "fake-large"]))
                outcome = await _turn(session, fault)
                if fault == "suspend":
                    await session.suspend()
            assert outcome == FAULTS[fault][1], f"{fault} ended as {outcome}"
            self.outcomes[outcome] += 1

    def check_record(self):
        """The fake's own word on what ran. Returns how many processes it took."""
        turns = self.fake.turns
        assert len(turns) == len(self.plan), f"{len(turns)} of {len(self.plan)} turns arrived"
        wrong = [turn for turn in turns if not turn.text.endswith(f" {turn.model}")]
        assert not wrong, f"{len(wrong)} turns ran on the wrong model: {wrong[0]}"
        ours = [*(start.pid for start in self.fake.starts), *self.fake.children]
        left = [pid for pid in ours if is_running(pid) and _home_of(pid) == str(self.fake.home)]
        assert not left, f"still running: {left}"
        return len(self.fake.starts)


async def _turn(session, fault):
    prompt = f"<{fault}> {session.model}"
    try:
        async with session.stream(prompt) as turn:
            async for event in turn:
                if event.kind == "thought" and FAULTS[fault][1] == "cancelled":
                    await session.cancel()
    except BridgeError as error:
        return error.kind
    if turn.result.stop_reason == "end_turn":
        assert turn.result.text == f"{session.model} heard: {prompt}", turn.result
    return turn.result.stop_reason


def _home_of(pid):
    """Over a long run, the id of a process that has gone may be given to a stranger."""
    try:
        return psutil.Process(pid).environ().get("FAKE_PROVIDER_HOME")
    except psutil.Error:
        return None


def _nothing_is_in_a_thread():
    """The store polls, and each poll has a task for a moment."""
    return not any("off_loop" in task.name for task in anyio.get_running_tasks())


def _measure():
    gc.collect()
    host = psutil.Process()
    return {
        "memory_mib": round(host.memory_info().rss / 2**20, 1),
        "objects": len(gc.get_objects()),
        "descriptors": host.num_fds(),
        "threads": threading.active_count(),
        "tasks": len(anyio.get_running_tasks()),
        "processes": len(host.children(recursive=True)),
    }


async def soak(directory, *, turns, restarts, seed, rounds):
    """Raises `AssertionError` for a wrong turn or a leak, and `TimeoutError` for a hang."""
    began, run = time.monotonic(), Soak(directory, turns, restarts, seed)
    errors, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("acp_bridge")
    errors.setLevel(logging.ERROR)
    logger.addHandler(errors)
    try:
        samples = await run.run(rounds)
    finally:
        logger.removeHandler(errors)
    assert [record.getMessage() for record in errors.buffer] == []
    processes = run.check_record()
    assert processes >= restarts, f"only {processes} processes were started"
    series = {name: [sample[name] for sample in samples] for name in ALLOWED_GROWTH}
    for name, allowed in ALLOWED_GROWTH.items():  # the first round fills caches
        assert series[name][-1] - series[name][0] <= allowed, f"{name} grew: {series[name]}"
    seconds = round(time.monotonic() - began)
    return {"seconds": seconds, "starts": processes, "outcomes": run.outcomes, **series}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in {"turns": 10_000, "restarts": 500, "seed": 1, "rounds": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    arguments = vars(parser.parse_args())
    backend = arguments.pop("backend")
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        report = anyio.run(lambda: soak(Path(directory), **arguments), backend=backend)
    for name, value in report.items():
        print(f"{name:12}{json.dumps(value)}")


if __name__ == "__main__":
    main()
