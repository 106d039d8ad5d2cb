"""Any sequence of operations: every turn runs on the last acknowledged choice."""

import os
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anyio.from_thread
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from acp_bridge import Bridge, BridgeError
from fake_providers import Fake
from tests.support import provider_for, survivors, until

models = st.sampled_from(["fake-small", "fake-large"])
efforts = st.sampled_from(["low", "high"])
which = st.integers(0, 2)


@dataclass
class Expected:
    id: str
    agent: str
    model: str
    effort: str | None = None
    prompts: list = field(default_factory=list)
    pid: int | None = None


@seed(20260101)
class Sessions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.host = ExitStack(), ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.portal = self.stack.enter_context(anyio.from_thread.start_blocking_portal())
        self.fakes = {name: Fake(self.root / name) for name in ("modern", "plain")}
        self.fakes["plain"].script(without=["fork", "resume"])
        self.prompts = []
        self.reopen()
        first = self.call(self.bridge.create_session, "modern", cwd=self.root, model="fake-large")
        self.expected = [Expected(first.id, "modern", "fake-large")]

    def teardown(self):
        with self.stack:
            self.host.close()
            assert [survivors(fake) for fake in self.fakes.values()] == [[], []]

    def call(self, function, *args, **kwargs):
        return self.portal.call(partial(function, *args, **kwargs))

    def pick(self, n):
        expected = self.expected[n % len(self.expected)]
        return self.call(self.bridge.open_session, expected.id), expected

    @rule()
    def reopen(self):
        self.host.close()
        providers = [provider_for(f, name=name, identity=name) for name, f in self.fakes.items()]
        bridge = Bridge(state_dir=self.root / "state", providers=providers, max_live=2)
        self.bridge = self.host.enter_context(self.portal.wrap_async_context_manager(bridge))

    @rule(n=which, model=models, effort=efforts)
    def choose(self, n, model, effort):
        session, expected = self.pick(n)
        self.call(session.configure, model=model, config_options={"effort": effort})
        expected.model, expected.effort = model, effort

    @rule(n=which, model=models)
    def choose_badly_while_live(self, n, model):
        session, _ = self.pick(n)
        self.call(session.start)
        try:
            self.call(session.configure, model=model, config_options={"effort": "bogus"})
        except BridgeError as error:
            assert error.kind == "unknown_option"
        else:
            raise AssertionError("a bad option was acknowledged")

    @rule(n=which)
    def prompt(self, n):
        session, expected = self.pick(n)
        self.prompts.append(text := f"(prompt {len(self.prompts)})")
        self.call(session.prompt, text)
        turn = self.fakes[expected.agent].turns[-1]
        expected.prompts, expected.pid = [*expected.prompts, text], turn.pid
        assert (turn.model, turn.effort) == (expected.model, expected.effort or "low")
        known = " ".join([*turn.history, turn.text])
        assert [prompt for prompt in self.prompts if prompt in known] == expected.prompts

    @rule(n=which)
    def suspend(self, n):
        self.call(self.pick(n)[0].suspend)

    @rule(n=which)
    def crash(self, n):
        self.prompt(n)
        session, expected = self.pick(n)
        os.kill(expected.pid, signal.SIGKILL)
        self.call(until, lambda: not session.has_live_session)

    @precondition(lambda self: len(self.expected) < 3)
    @rule(n=which, model=models)
    def fork(self, n, model):
        session, expected = self.pick(n)
        fork = self.call(session.fork, model=model)
        self.expected.append(replace(expected, id=fork.id, model=model))

    @rule(n=which, agent=st.sampled_from(["modern", "plain"]), model=models)
    def switch(self, n, agent, model):
        session, expected = self.pick(n)
        self.call(session.switch_provider, agent, model=model)
        expected.agent, expected.model, expected.effort = agent, model, None

    @invariant()
    def the_store_has_what_was_acknowledged(self):
        stored = self.call(self.bridge.list_sessions)
        assert [(s.id, s.provider, s.model, s.config_options.get("effort")) for s in stored] == [
            (e.id, e.agent, e.model, e.effort) for e in self.expected
        ]


TestSessions = Sessions.TestCase
TestSessions.settings = settings(
    max_examples=10,
    stateful_step_count=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestSessions = pytest.mark.slow(TestSessions)
