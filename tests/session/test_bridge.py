"""The bridge's own life, and its directory of sessions."""

import asyncio
import subprocess
import sys

import anyio
import pytest
import trio

from acp_bridge import Bridge, Limits
from fake_providers import Fake
from tests.support import both_backends, provider_for, raises, survivors


class TestOnBothBackends:
    pytestmark = both_backends

    async def test_the_bodys_exception_comes_out_bare_after_the_children_end(self, fake, cwd):
        with pytest.raises(KeyError):
            async with Bridge() as bridge:
                session = await bridge.create_session("fake", cwd=cwd)
                await session.prompt("hi")
                raise KeyError
        assert (survivors(fake), len(fake.entries("eof"))) == ([], 1)
        for call in (session.prompt("hi"), bridge.list_sessions()):
            with raises("session_closed"):
                await call

    async def test_a_cancelled_host_still_closes_in_good_order(self, fake, cwd):
        with anyio.CancelScope() as scope:
            async with Bridge() as bridge:
                await (await bridge.create_session("fake", cwd=cwd)).prompt("hi")
                scope.cancel()
                await anyio.sleep_forever()
        assert (scope.cancelled_caught, survivors(fake), len(fake.entries("eof"))) == (True, [], 1)

    async def test_one_sessions_crash_spares_the_others(self, bridge, session, fake, cwd, tmp_path):
        fake.script({"steps": [{"wait": "go"}]})
        (broken := Fake(tmp_path / "broken")).script({"steps": [{"crash": -9}]})
        async with session.stream("slow") as turn:
            with raises("provider_crashed"):
                await (await bridge.create_session(provider_for(broken), cwd=cwd)).prompt("hi")
            fake.release("go")
            [event async for event in turn]
        assert turn.result.stop_reason == "end_turn"

    async def test_there_is_one_object_for_each_id_until_it_is_closed(self, bridge, cwd):
        session = await bridge.create_session("fake", cwd=cwd, name="work")
        assert await bridge.open_session("work") is await bridge.open_session(session.id) is session
        await session.close()
        await session.close()
        first, second = await anyio.gather(bridge.open_session("work"), bridge.open_session("work"))
        assert first is second is not session


@pytest.mark.anyio
async def test_names_are_unique_and_delete_forgets_everything(bridge, fake, cwd):
    name = "x'); DROP TABLE acp_bridge_sessions; --"
    session = await bridge.create_session("fake", cwd=cwd, name=name)
    for taken in (name, session.id):
        with raises("session_exists"):
            await bridge.create_session("fake", cwd=cwd, name=taken)
    await session.prompt("hi")
    await bridge.delete_session(name)
    assert (await bridge.list_sessions(), survivors(fake)) == ([], [])
    with raises("session_not_found"):
        await bridge.open_session(session.id)
    assert await (await bridge.restore_session(session.snapshot())).transcript() == []


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"provider": "claud"}, 'Did you mean "claude"'),
        ({"provider": None}, "no provider"),
        ({"cwd": "/no/such/place"}, "not a directory"),
        ({"cwd": None}, "cwd must be"),
        ({"name": " "}, "name cannot be empty"),
        ({"model": ""}, "model id cannot be empty"),
        ({"config_options": ["effort"]}, "must map"),
        ({"adopt": ""}, "adopt cannot"),
        ({"on_change": "save"}, "must be a function"),
    ],
)
async def test_a_bad_argument_creates_nothing(bridge, cwd, arguments, message):
    with raises("invalid_argument", message):
        await bridge.create_session(**{"provider": "fake", "cwd": cwd} | arguments)
    assert await bridge.list_sessions() == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bridge(max_live=0),
        lambda: Bridge(suspend_after=-1),
        lambda: Bridge(providers=["claude"]),
        lambda: Bridge(providers=None),
        lambda: Bridge(state_dir="a\0"),
        lambda: Limits(message_bytes=0),
    ],
)
def test_bad_settings_are_refused_at_once(make):
    with raises("invalid_argument"):
        make()


def test_importing_the_library_loads_none_of_the_faces():
    heavy = ["click", "rich", "jsonrpcserver", "psutil", "fake_providers"]
    code = f"import sys, acp_bridge; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.anyio
async def test_a_current_directory_that_is_gone_or_not_text_is_named(bridge, cwd, monkeypatch):
    (odd := cwd / "d\udcff").mkdir()
    monkeypatch.chdir(odd)
    with raises("invalid_argument", "not valid text"):
        await bridge.create_session("fake", cwd=".")
    odd.rmdir()
    with raises("invalid_argument", "not a directory"):
        await bridge.create_session("fake", cwd=".")
    with raises("invalid_argument", "full path"):
        await Bridge(state_dir="state").__aenter__()


def test_trio_may_run_inside_an_asyncio_task_as_in_a_notebook(fake, cwd):
    async def on_trio():
        async with Bridge(persist=False) as bridge:
            session = await bridge.create_session(provider_for(fake), cwd=cwd)
            return await session.prompt("hi")

    async def cell():
        return trio.run(on_trio)

    assert asyncio.run(cell()).text == "fake-small heard: hi"
