"""The blocking API: its shape, its turns and its threads."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import acp_bridge
from acp_bridge import events, sync
from tests.support import provider_for, raises, survivors

STALL = {"match": "stall", "steps": [{"say": "so"}, {"touch": "stalled"}, {"do": "stall"}]}


@pytest.fixture
def bridge(fake):
    with sync.Bridge(providers=[provider_for(fake)]) as bridge:
        yield bridge


@pytest.fixture
def session(bridge, cwd):
    return bridge.create_session("fake", cwd=cwd)


def public(cls):
    return {name: member for name, member in vars(cls).items() if not name.startswith("_")}


@pytest.mark.parametrize("name", sync.__all__)
def test_names_and_parameters_are_those_of_the_async_api(name):
    ours, theirs = public(getattr(sync, name)), public(getattr(acp_bridge, name))
    assert ours.keys() == theirs.keys() | ({"close"} if name == "Bridge" else set())
    for key, twin in theirs.items():
        if isinstance(twin, property):
            assert inspect.signature(ours[key].fget) == inspect.signature(twin.fget)
        else:
            assert not inspect.iscoroutinefunction(ours[key])
            assert inspect.signature(ours[key]).parameters == inspect.signature(twin).parameters


def test_the_bridge_takes_the_async_one_s_arguments_and_checks_them(tmp_path):
    assert inspect.signature(sync.Bridge) == inspect.signature(acp_bridge.Bridge)
    before = set(threading.enumerate())
    for bad in ({"max_live": 0}, {"providers": "fake"}, {"trace": tmp_path}):
        with raises("invalid_argument"):
            sync.Bridge(**bad)
    assert not [t for t in set(threading.enumerate()) - before if t.name == "acp-bridge"]


def test_turns_run_on_the_chosen_model(session, fake):
    assert session.set_model("fake-large").status == "deferred"
    session.set_config_option("effort", "high")
    assert (session.model, session.config_options) == ("fake-large", {"effort": "high"})
    assert not session.has_live_session and not fake.starts
    assert session.prompt("one").text == "fake-large heard: one"
    assert session.has_live_session
    assert session.configure(model="fake-small").status == "applied"
    with raises("unknown_model"):
        session.set_model("fake-huge")
    session.prompt("two")
    assert [(t.model, t.effort) for t in fake.turns] == [
        ("fake-large", "high"),
        ("fake-small", "high"),
    ]


def test_there_is_one_object_for_each_id(bridge, session):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(bridge.open_session, [session.id] * 8)) == {session}
    fork = session.fork(name="copy")
    assert isinstance(fork, sync.Session) and bridge.open_session("copy") is fork
    session.close()
    assert bridge.open_session(session.id).set_model("fake-large").status == "deferred"
    with raises("session_closed"):
        session.set_model("fake-small")


def test_many_threads_each_get_their_own_answers(bridge, session, fake, cwd):
    sessions = [session, bridge.create_session("fake", cwd=cwd, model="fake-large")]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda n: sessions[n % 2].prompt(str(n)).text, range(64)))
    assert answers == [f"fake-{('small', 'large')[n % 2]} heard: {n}" for n in range(64)]
    assert sorted(int(turn.text) for turn in fake.turns) == list(range(64))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_works_under_a_running_loop(backend, fake, cwd):
    async def main():
        with sync.Bridge(providers=[provider_for(fake)]) as bridge:
            return bridge.create_session("fake", cwd=cwd).prompt("hi").text

    assert anyio.run(main, backend=backend) == "fake-small heard: hi"
    assert not survivors(fake)


def test_a_stream_gives_every_event_in_order_and_in_batches(session, fake, monkeypatch):
    fake.script({"steps": [{"say": "${n} ", "count": 5000}]})
    hops, call = [], session._loop.call
    monkeypatch.setattr(session._loop, "call", lambda work: hops.append(work) or call(work))
    with session.stream("count") as turn:
        texts = [event.text for event in turn if isinstance(event, events.Text)]
    assert texts == [f"{n} " for n in range(5000)]
    assert turn.result.text == "".join(texts)
    assert len(hops) < 500


def test_a_slow_reader_holds_the_provider_back(session, fake):
    fake.script({"steps": [{"say": "x" * 1000, "count": 3000}, {"touch": "sent"}]})
    with session.stream("flood") as turn:
        for _ in range(200):
            next(turn)
            session.transcript()  # gives the loop every chance to read ahead
        assert not fake.reached("sent")
        list(turn)
    assert fake.reached("sent") and len(turn.result.text) == 3_000_000


def test_leaving_a_stream_cancels_the_turn_and_the_body_s_exception_comes_out(session, fake):
    fake.script(STALL)
    with session.stream("stall") as turn:
        next(turn)
    assert turn.result.stop_reason == "cancelled"
    with pytest.raises(KeyError), session.stream("stall") as turn:
        next(turn)
        raise KeyError
    assert len(fake.requests("session/cancel")) == 2
    assert session.prompt("hi").stop_reason == "end_turn"


def test_a_failed_turn_raises_once_after_its_events(session, fake):
    fake.script({"steps": [{"say": "half"}, {"crash": 1}]})
    seen = []
    with session.stream("hi") as turn:
        with raises("provider_crashed"):
            seen.extend(event.text for event in turn if event.kind == "text")
        assert list(turn) == []
    assert seen == ["half"]
    with ThreadPoolExecutor(1) as pool, raises("provider_crashed"), session.stream("unread"):
        pool.submit(session.suspend).result()  # which waits for the turn to end


def test_a_prompt_in_a_stream_s_body_is_busy_but_another_thread_s_queues(session, fake):
    fake.script(STALL)
    with ThreadPoolExecutor(1) as pool, session.stream("stall") as turn:
        next(turn)
        with raises("session_busy"):
            session.prompt("mine")
        theirs = pool.submit(session.prompt, "theirs")
        session.cancel()
        list(turn)
        assert theirs.result().text == "fake-small heard: theirs"
    assert [turn.text for turn in fake.turns] == ["stall", "theirs"]


@pytest.mark.parametrize("closed", ["session", "bridge"])
def test_events_between_turns_are_an_iterator_that_ends_at_close(closed, bridge, session, fake):
    fake.script({"steps": [{"reply": {}}, {"wait": "go"}, {"say": ["a", "b"]}]})
    session.prompt("hi")
    fake.release("go")
    for expected in "ab":  # a new iterator each time, and nothing lost in between
        assert next(e.text for e in session.events() if e.kind == "text") == expected
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, session.events())
        (session if closed == "session" else bridge).close()
        assert [event for event in rest.result() if event.kind == "text"] == []
