"""Three hosts under seeded faults: python -m tests.chaos --help.

Three hosts, each with a home of its own, make random calls on three sessions of the fakes: prompts,
changes of model, suspends, and submissions under the same keys. Two of them also serve HTTP. Their
clients change a fourth session's policy, and close, delete and restore it, while its turns wait and
run.

The run kills a host that has a lease, stops one for less or more than its lease, and crashes the
database, alone and together. It also makes each of fourteen kinds of write fail, once or twice in a
row. The hosts' journal, triggers in the database and the agents' own records judge it. It fails if:

- a tool call is granted against the last policy acknowledged before it. A change that is still in
  flight, or whose outcome its caller could not learn, may count either way;
- an acknowledged change or a finished turn is lost, or an agent does not know an earlier turn;
- a turn is sent or saved twice, or runs on another model or without the lease;
- a write lands while another host has the lease, or a log is written without it;
- a dead or stopped host's session is not taken over within its lease plus 2 s;
- a call has no answer after 60 s, or ends in an error that no fault explains.

The fourth session is checked only for grants, writes, turns sent twice and its calls' outcomes. The
test suite runs three faults directly and three through PgBouncer, each run with failing writes.

The seed fixes the faults, their order and each host's calls. Timing is the machine's.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from acp_bridge import BridgeError, Provider, sync
from fake_providers import Fake
from tests.chaos import refusals, witness
from tests.chaos.host import MODELS, SERVED, SESSIONS, as_this_host
from tests.postgres import execute, running_pgbouncer, running_postgres
from tests.support import ROOT, survivors

FAULTS = ["kill", "freeze", "restart", "refuse", "pause", "kill and restart", "freeze and restart"]
SLACK_SECONDS = 2
STUCK_SECONDS = 60


def wait_for(condition, what, describe=str):
    deadline = time.monotonic() + STUCK_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {STUCK_SECONDS} s for {what}. {describe()}"
        time.sleep(0.05)
    return found


class Run:
    """`url` is the database itself. The hosts use `hosts_url`, which may be PgBouncer's."""

    def __init__(self, directory, postgres, url, hosts_url, seed, lease_seconds):
        self.directory, self.postgres, self.url, self.hosts_url = (
            directory,
            postgres,
            url,
            hosts_url,
        )
        self.chance, self.lease_seconds = random.Random(seed), lease_seconds
        # One for each of the three, and one for this process, which takes over when they do not.
        self.fakes = [Fake(directory / f"home-{number}") for number in range(4)]
        self.pids = {fake: [] for fake in self.fakes[:3]} | {self.fakes[3]: [str(os.getpid())]}
        pause = {"delay": witness.PAUSE_SECONDS}  # so that faults and changes land inside turns
        read, write = (
            {"permission": "Read", "kind": "read"},
            {"permission": "Write", "kind": "edit"},
        )
        asking = {"match": "(served)", "steps": [pause, read, pause, write]}
        for fake in self.fakes:
            fake.script(asking, {"steps": [pause]})
        self.hosts, self.takeovers = [], []
        (directory / "journal").touch()

    def play(self, count):
        """Returns a summary, and the problems found."""
        plan = [FAULTS[n % len(FAULTS)] for n in range(count)]
        self.chance.shuffle(plan)
        providers = [Provider(name=name, env=self.fakes[3].env) for name in MODELS]
        store = as_this_host(self.hosts_url)
        with sync.Bridge(store=store, providers=providers, suspend_after=0.1) as self.bridge:
            self.bridge.list_sessions()
            execute(self.url, witness.TRIGGERS)
            refusals.prepare(self.url)
            for name, provider in SESSIONS.items():
                model = MODELS[provider][0]
                self.bridge.create_session(provider, cwd=self.directory, name=name, model=model)
            refusals.arm(self.url, self.chance)  # so that even the shortest run has some
            try:
                for number in range(3):
                    self.hosts.append(self.start_host(number))
                for fault in plan:
                    self.wait_for_turns()
                    self.deal(fault)
                self.wait_for_turns()
                closing_at = time.time()
                for host in self.hosts:
                    host.communicate(timeout=STUCK_SECONDS)
                    assert host.returncode == 0, (self.directory / "log").read_text()
            finally:
                for host in self.hosts:
                    with host:
                        host.kill()
            wait_for(lambda: not any(map(survivors, self.fakes)), "the agents to end")
            return self.judge(plan, closing_at)

    def start_host(self, number):
        arguments = [self.hosts_url, self.lease_seconds, self.directory, self.chance.random()]
        backend = "trio" if number == 0 else "asyncio"
        with (self.directory / "log").open("ab") as log:
            host = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.host", *map(str, arguments), backend],
                cwd=ROOT,
                env=os.environ | self.fakes[number].env,
                stdin=subprocess.PIPE,
                stderr=log,
            )
        self.pids[self.fakes[number]].append(str(host.pid))
        return host

    def wait_for_turns(self):
        """Until every session has finished one more."""
        began = time.time()

        def have_answered():
            statuses = [host.poll() for host in self.hosts]
            assert statuses == [None] * 3, (self.directory / "log").read_text()
            calls = [call for call in witness.calls_in(self.directory) if call["time"] > began]
            turns = [call for call in calls if call["method"] in ("prompt", "result")]
            done = {call["session"] for call in turns if call["outcome"] == "ok"}
            return done == {*SESSIONS, SERVED}

        def last_calls():
            calls = witness.calls_in(self.directory)
            last = {(call["session"], call["pid"], call["method"]): call for call in calls}
            return "\n".join(["The last calls:", *(str(last[key]) for key in sorted(last))])

        wait_for(have_answered, "a turn of each session", last_calls)
        time.sleep(self.chance.uniform(0, 0.3))

    def held_by(self, host):
        query = "SELECT name FROM acp_bridge_sessions WHERE expires > now() AND holder LIKE %s"
        return [name.decode() for (name,) in execute(self.url, query, f"% {host.pid}")]

    def deal(self, fault):
        order, seconds = self.chance.sample(range(3), 3), self.chance.random()
        if fault == "restart":
            self.restart(seconds)
            return
        if fault == "refuse":
            refusals.arm(self.url, self.chance)
            return
        number, *_ = wait_for(lambda: [n for n in order if self.held_by(self.hosts[n])], "a lease")
        victim, began = self.hosts[number], time.time()
        victim.send_signal(signal.SIGKILL if fault.startswith("kill") else signal.SIGSTOP)
        if fault == "pause":  # it may wake just before its lease ends, or just after
            time.sleep(seconds * self.lease_seconds)
        else:
            if restarts := fault.endswith("restart"):
                self.restart(seconds)
            with ThreadPoolExecutor() as pool:
                held = [name for name in self.held_by(victim) if name != SERVED]
                taken_at = list(pool.map(partial(self.take_over, victim, began), held))
            self.takeovers += [] if restarts else [each - began for each in taken_at]
        if fault.startswith("kill"):
            victim.communicate()
            self.hosts[number] = self.start_host(number)
        if fault.startswith("freeze"):
            self.wait_for_turns()  # so that it wakes to sessions that have moved on
        victim.send_signal(signal.SIGCONT)

    def restart(self, seconds):
        self.postgres.stop()
        time.sleep(seconds)
        self.postgres.start()

    def take_over(self, victim, began, name):
        """When another host got the session's lease. This one keeps asking for it too."""
        query = (
            "SELECT min(time) FROM witness"
            " WHERE what = 'lease' AND session = %s AND time > %s AND holder != %s"
        )

        def taken_at():
            with suppress(BridgeError):
                self.bridge.open_session(name).start()
            return execute(self.url, query, name, began, str(victim.pid))[0][0]

        return wait_for(taken_at, f"session {name} to be taken over")

    def judge(self, plan, closing_at):
        calls, writes = witness.calls_in(self.directory), witness.writes_in(self.url)
        turns, slowest = witness.turns_in(self.pids), max(self.takeovers, default=0)
        # None: its host ended during the call.
        expected = {"ok", "session_busy", "store_failed", "turn_lost", None}
        # The last is for a turn that was submitted to the session before it was replaced.
        overtaken = {"session_closed", "session_not_found", "session_exists", "invalid_argument"}
        problems = [
            f"an unexpected error: {call}"
            for call in calls
            if call["outcome"] not in expected and call["ended"] < closing_at
            if not (call["session"] == SERVED and call["outcome"] in overtaken)
        ]
        problems += [f"a call hung: {call}" for call in witness.unanswered(calls, STUCK_SECONDS)]
        for name in SESSIONS:
            transcript = self.bridge.open_session(name).transcript()
            problems += witness.problems(
                [call for call in calls if call["session"] == name],
                [write for write in writes if write.session == name],
                [turn for turn in turns if turn.text.startswith(f"{name}-")],
                [message.text for message in transcript if message.role == "user"],
            )
        decisions = witness.decisions_in(self.fakes)
        problems += witness.served_problems(
            [call for call in calls if call["session"] == SERVED],
            [write for write in writes if write.session == SERVED],
            [turn for turn in turns if turn.text.startswith(f"{SERVED}-")],
            decisions,
        )
        if slowest > self.lease_seconds + SLACK_SECONDS:
            problems.append(f"a session was out of use for {slowest:.1f} s")
        summary = {
            "faults": dict(Counter(plan)),
            "calls": dict(Counter(f"{call['method']} {call['outcome']}" for call in calls)),
            "writes": dict(Counter(write.what for write in writes)),
            "writes refused": refusals.counted(self.postgres, self.url),
            "granted": dict(Counter(f"{each.title} {each.granted}" for each in decisions)),
            "leases lost": sum("lost its lease" in call.get("message", "") for call in calls),
            "slowest takeover": f"{slowest:.2f} s, with a lease of {self.lease_seconds:g} s",
        }
        return summary, problems


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--lease-seconds", type=float, default=2)
    parser.add_argument("--pgbouncer", action="store_true", help="in transaction mode")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(running_postgres())
        front = stack.enter_context(running_pgbouncer(postgres)) if options.pgbouncer else postgres
        run = Run(
            directory, postgres, postgres.url(), front.url(), options.seed, options.lease_seconds
        )
        summary, problems = run.play(options.faults)
    for name, value in summary.items():
        print(f"{name:<18}{value}")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
