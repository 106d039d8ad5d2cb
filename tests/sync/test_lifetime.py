"""Closing a blocking bridge, interrupting it, and exiting without closing it."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import pytest

from acp_bridge import BridgeError
from acp_bridge.sync import Bridge
from tests.support import provider_for, raises, survivors, until

STALL = {"match": "stall", "steps": [{"say": "so"}, {"touch": "stalled"}, {"do": "stall"}]}
PRELUDE = """
import os, signal, sys, threading
from acp_bridge import BridgeError
from acp_bridge.sync import Bridge

signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored if pytest is a background job
bridge = Bridge()
session = bridge.create_session("fake", cwd=".")
"""


@pytest.fixture
def bridge(fake):
    with Bridge(providers=[provider_for(fake)]) as bridge:
        yield bridge


@contextmanager
def host(code, cwd, says):
    """Run a program that uses the bridge. It must print `says` and exit without complaint."""
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", PRELUDE + code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cwd, start_new_session=True, **pipes) as child:
        try:
            yield child
            assert (*child.communicate(timeout=60), child.returncode) == (says, "", 0)
        finally:
            child.kill()


def test_each_of_several_closes_at_once_returns_with_no_process_left(bridge, fake, cwd):
    fake.script(STALL, ignore=["eof"])
    session = bridge.create_session("fake", cwd=cwd)
    together = threading.Barrier(3)

    def close():
        together.wait()
        bridge.close()
        return survivors(fake)

    with ThreadPoolExecutor(4) as pool:
        running = pool.submit(session.prompt, "stall")
        anyio.run(until, lambda: fake.reached("stalled"))
        assert [closed.result() for closed in [pool.submit(close) for _ in range(3)]] == [[]] * 3
        with raises("session_closed"):
            running.result()


def test_calls_after_close_are_session_closed(bridge, fake, cwd):
    fake.script(STALL)
    session = bridge.create_session("fake", cwd=cwd, model="fake-large")
    with raises("session_closed"), session.stream("stall") as turn:
        bridge.close()
        with raises("session_closed"):
            list(turn)
    for call in (bridge.list_sessions, session.cancel, session.fork, session.stream("x").__enter__):
        with raises("session_closed"):
            call()
    session.close()
    assert (session.model, session.has_live_session) == ("fake-large", False)
    assert list(session.events()) == []


def test_a_turn_that_was_read_to_its_end_is_not_failed_by_a_close(bridge, cwd):
    with bridge.create_session("fake", cwd=cwd).stream("hi") as turn:
        list(turn)
        bridge.close()
    assert turn.result.text == "fake-small heard: hi"


def test_calls_that_race_with_close_succeed_or_are_session_closed(cwd):
    def hammer(call, going):
        call()
        going.wait()
        try:
            while True:
                call()
        except BridgeError as error:
            return error.kind

    for _ in range(10):
        with ThreadPoolExecutor(4) as pool, Bridge() as bridge:
            session, going = bridge.create_session("fake", cwd=cwd), threading.Barrier(5)
            calls = [
                bridge.list_sessions,
                session.transcript,
                lambda session=session: session.set_model("fake-large"),
                lambda bridge=bridge: bridge.create_session("fake", cwd=cwd),
            ]
            endings = [pool.submit(hammer, call, going) for call in calls]
            going.wait(20)
        assert [ending.result() for ending in endings] == ["session_closed"] * 4


@pytest.mark.parametrize(
    "turn", ["session.prompt('stall')", "with session.stream('stall') as turn: list(turn)"]
)
def test_ctrl_c_cancels_the_turn_and_the_session_goes_on(turn, fake, cwd):
    fake.script(STALL)
    code = f"try:\n {turn}\nexcept KeyboardInterrupt:\n print(session.prompt('again').text)"
    with host(code, cwd, says="fake-small heard: again\n") as child:
        anyio.run(until, lambda: fake.reached("stalled"))
        os.killpg(child.pid, signal.SIGINT)  # the whole group, as a terminal does
    assert len(fake.requests("session/cancel")) == len(fake.starts) == 1


def test_ctrl_c_during_a_start_sends_no_prompt(fake, cwd):
    fake.script({"on": "session/new", "times": 1, "steps": [{"touch": "stalled"}, {"do": "hang"}]})
    code = "try:\n session.prompt('one')\nexcept KeyboardInterrupt:\n session.prompt('two')"
    with host(code, cwd, says="") as child:
        anyio.run(until, lambda: fake.reached("stalled"))
        os.killpg(child.pid, signal.SIGINT)
    assert [turn.text for turn in fake.turns] == ["two"]
    assert not survivors(fake)


def test_a_signal_handler_may_close(fake, cwd):
    fake.script(STALL)
    code = """
signal.signal(signal.SIGTERM, lambda *_: bridge.close())
try:
    session.prompt("stall")
except BridgeError as error:
    print(error.kind)
"""
    with host(code, cwd, says="session_closed\n") as child:
        anyio.run(until, lambda: fake.reached("stalled"))
        child.terminate()
    assert not survivors(fake)


def test_exit_waits_for_other_threads_and_then_ends_providers_gently(fake, cwd):
    code = """
def late():
    threading.main_thread().join()
    print(session.prompt("late").text)

threading.Thread(target=late).start()
"""
    with host(code, cwd, says="fake-small heard: late\n"):
        pass
    assert len(fake.entries("eof")) == 1 and not survivors(fake)


def test_exit_does_not_wait_for_a_turn_or_for_a_stuck_callback(fake, cwd):
    fake.script({"steps": [{"permission": "Write"}]})
    code = """
asked = threading.Event()
bridge.open_session(session.id, permissions=lambda _: asked.set() or threading.Event().wait())
block = session.stream("hi")
block.__enter__()
asked.wait()
"""
    with host(code, cwd, says=""):
        pass
    assert fake.requests("session/cancel") and not survivors(fake)


def test_exit_ends_every_tree_where_no_thread_can_be_started_any_more(fake, cwd):
    fake.script({"steps": [{"spawn": "detached"}]})
    code = """
import atexit

def refuse(thread):  # as Python 3.12 does
    raise RuntimeError("can't create new thread at interpreter shutdown")

atexit.register(setattr, threading.Thread, "start", refuse)
for _ in range(4):
    bridge.create_session("fake", cwd=".").prompt("hi")
"""
    with host(code, cwd, says=""):
        pass
    assert len(fake.children) == 4 and not survivors(fake)


def test_a_forked_process_is_refused_and_leaves_its_parent_s_bridge_alone(fake, cwd):
    code = """
session.start()
if not os.fork():
    try:
        session.prompt("child")
    except BridgeError as error:
        print(error.kind, flush=True)
    bridge.close()
    os._exit(0)
os.wait()
session.prompt("parent")
"""
    quiet = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"
    with host(quiet + code, cwd, says="session_closed\n"):
        pass
    assert [turn.text for turn in fake.turns] == ["parent"] and len(fake.starts) == 1
