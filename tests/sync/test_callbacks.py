"""The blocking API runs its user's functions in threads, and lets them call back."""

import hashlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import replace

import pytest

from acp_bridge.sync import Bridge
from tests.support import provider_for, raises, survivors

ASK = {"match": "ask", "steps": [{"permission": "Write"}]}
tenant = ContextVar("tenant", default=None)


@pytest.fixture
def bridge(fake):
    fake.script(ASK)
    with Bridge(providers=[provider_for(fake)]) as bridge:
        yield bridge


def granted(fake):
    return [entry["granted"] for entry in fake.entries("permission")]


def test_callbacks_run_off_the_loop_with_their_caller_s_context(bridge, fake, cwd):
    fake.script({"steps": [{"permission": "Write"}, {"elicit": "Name?"}]})
    seen = set()

    def noting(name, answer):
        def callback(_):
            bridge.list_sessions()  # refused on the loop
            seen.add((name, tenant.get()))
            return answer

        return callback

    answers = {"permissions": True, "on_change": None, "on_elicitation": {"name": "x"}}
    callbacks = {name: noting(name, answer) for name, answer in answers.items()}
    session = bridge.create_session("fake", cwd=cwd, **callbacks)
    seen.clear()
    with ThreadPoolExecutor(1, initializer=tenant.set, initargs=["acme"]) as pool:
        pool.submit(session.prompt, "hi").result()
    assert seen == {(name, "acme") for name in answers}
    assert granted(fake) == [True]
    assert fake.answers[-1]["result"] == {"action": "accept", "content": {"name": "x"}}


def test_more_callbacks_may_block_at_once_than_anyio_has_threads(bridge, cwd):
    together = threading.Barrier(50)

    def create(_):
        return bridge.create_session("fake", cwd=cwd, on_change=lambda _: together.wait(30)).id

    with ThreadPoolExecutor(50) as pool:
        assert len(set(pool.map(create, range(50)))) == 50


def test_a_callback_may_change_the_model_but_not_wait_for_its_own_turn(bridge, fake, cwd):
    def decide(request):
        assert session.set_model("fake-large").status == "deferred"
        for call in (
            session.fork,
            lambda: session.prompt("x"),
            lambda: session.switch_provider("fake"),
        ):
            with raises("session_busy"):
                call()
        return True

    session = bridge.create_session("fake", cwd=cwd, permissions=decide)
    session.prompt("ask")
    session.prompt("next")
    assert granted(fake) == [True]
    assert [turn.model for turn in fake.turns] == ["fake-small", "fake-large"]


@pytest.mark.parametrize(
    ("callback", "raised"), [(lambda _: 1 / 0, ZeroDivisionError), (sys.exit, RuntimeError)]
)
def test_a_callback_that_raises_fails_only_its_turn(callback, raised, bridge, fake, cwd):
    session = bridge.create_session("fake", cwd=cwd, permissions=callback)
    with pytest.raises(raised):
        session.prompt("ask")
    assert session.prompt("hi").text == "fake-small heard: hi"
    assert True not in granted(fake)


def test_an_async_callback_works_but_may_not_block_the_loop(bridge, fake, cwd):
    async def decide(request):
        with raises("invalid_argument", match="async callback"):
            session.set_model("fake-large")
        return True

    session = bridge.create_session("fake", cwd=cwd, permissions=decide)
    session.prompt("ask")
    assert granted(fake) == [True]


@pytest.mark.parametrize("name", ["permissions", "on_change"])
def test_a_callback_may_close_the_bridge(name, bridge, fake, cwd):
    fake.script({"steps": [{"permission": "Write"}, {"do": "stall"}]})
    returned = threading.Event()

    def close(_):
        bridge.close()
        returned.set()
        return False

    session = bridge.create_session("fake", cwd=cwd)
    bridge.open_session(session.id, **{name: close})
    with raises("session_closed"):
        session.prompt("hi")
    bridge.close()
    assert returned.wait(20) and fake.starts and not survivors(fake)


@pytest.mark.parametrize("given_to", ["Bridge", "create_session", "switch_provider"])
def test_one_thread_enters_and_leaves_a_plain_around_process(given_to, fake, cwd):
    lock, steps = threading.RLock(), []  # which only its holder can release

    @contextmanager
    def with_key(launch):
        with lock:
            steps.append(threading.current_thread().name)
            yield replace(launch, env={**launch.env, "KEY": "k"})
        steps.append(survivors(fake))

    provider = provider_for(fake, around_process=with_key)
    with Bridge(providers=[provider] if given_to == "Bridge" else []) as bridge:
        session = bridge.create_session(
            provider if given_to == "create_session" else "fake", cwd=cwd
        )
        if given_to == "switch_provider":
            session.switch_provider(provider)
        session.prompt("hi")
    assert steps[0] not in ("acp-bridge", "MainThread") and steps[1:] == [[]]
    assert fake.starts[0].env["KEY"] == hashlib.sha256(b"k").hexdigest()


def test_an_async_around_process_still_works(bridge, fake, cwd):
    @asynccontextmanager
    async def with_key(launch):
        yield replace(launch, env={**launch.env, "KEY": "k"})

    bridge.create_session(provider_for(fake, around_process=with_key), cwd=cwd).prompt("hi")
    assert "KEY" in fake.starts[0].env


def test_failures_pass_through_a_plain_around_process_both_ways(bridge, fake, cwd):
    @contextmanager
    def no_key(launch):
        raise LookupError("the vault is down")
        yield

    @contextmanager
    def no_program(launch):
        with raises("provider_not_installed") as caught:
            yield replace(launch, command=[str(cwd / "missing")])
        raise LookupError("seen") from caught.value

    for around, message in [(no_key, "vault"), (no_program, "seen")]:
        session = bridge.create_session(provider_for(fake, around_process=around), cwd=cwd)
        with pytest.raises(LookupError, match=message):
            session.prompt("hi")
    assert not fake.starts


def test_an_around_process_that_enters_too_late_is_still_left(bridge, fake, cwd):
    go, left = threading.Event(), threading.Event()

    @contextmanager
    def slow(launch):
        go.wait(20)
        try:
            yield launch
        finally:
            left.set()

    provider = provider_for(fake, around_process=slow, timeouts={"start": 0.5})
    with raises("timeout"):
        bridge.create_session(provider, cwd=cwd).prompt("hi")
    go.set()
    assert left.wait(20) and not fake.starts
