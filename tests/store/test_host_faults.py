"""The store under a host that times its calls out, forks, or has very many sessions."""

import asyncio
import subprocess
import sys

import pytest

from acp_bridge import Bridge
from tests.store.support import KINDS, add_records, stored
from tests.store.test_sqlite import locked_by_another_host
from tests.support import raises


def run(program, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.slow
def test_closing_just_after_a_read_has_timed_out_does_not_crash_the_host():
    program = """
import asyncio
from acp_bridge import Bridge, Message

async def main():
    async with Bridge() as bridge:
        snapshot = (await bridge.create_session("fake", cwd=".", name="long")).snapshot()
        said = [Message(role="user", text="word " * 20)] * 1000
        await bridge.restore_session(snapshot, transcript=said, replace=True)
    timeouts = 0
    for number in range(100):
        async with Bridge() as bridge:
            session = await bridge.open_session("long")
            try:
                async with asyncio.timeout(number % 20 / 10_000):
                    await session.transcript()
            except TimeoutError:
                timeouts += 1
    print(timeouts)
asyncio.run(main())
"""
    assert int(run(program)) >= 10


@pytest.mark.parametrize("kind", KINDS[1:3])
@pytest.mark.slow
def test_a_forked_workers_writes_outlast_its_parents_bridge(url):
    program = """
import os, sys
from functools import partial
from acp_bridge import sync

Bridge = partial(sync.Bridge, store=sys.argv[1] or None)
parent = Bridge()
parent.create_session("fake", cwd=".", name="parent's")
(opened, has_opened), (closed, has_closed) = os.pipe(), os.pipe()
if not os.fork():
    session = Bridge().create_session("fake", cwd=".", name="worker's")
    os.write(has_opened, b"x")
    os.read(closed, 1)
    session.set_model("fake-large")
    os._exit(0)
os.close(has_opened)
os.read(opened, 1)
parent.open_session("parent's").set_model("fake-small")
parent.close()
os.write(has_closed, b"x")
os.wait()
with Bridge() as later:
    print(*(f"{each.name} {each.model}" for each in later.list_sessions()))
"""
    assert run(program, url or "") == "parent's fake-small worker's fake-large\n"


@pytest.mark.anyio
async def test_a_timeout_ends_a_call_that_waits_for_a_locked_store(session, db_path):
    with locked_by_another_host(db_path):
        async with asyncio.timeout(20):  # the store itself would wait for 30 s
            for call in (session.set_model("fake-large"), session.prompt("hi")):
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.2):
                        await call
    assert (await session.prompt("hi")).model == "fake-small"


@pytest.mark.anyio
async def test_a_page_of_100_000_sessions_reads_only_that_page(db_path, caplog):
    async with Bridge() as bridge:
        await bridge.create_session("fake", cwd=".")
        # Damaged, but for one page, so that reading any other would log a warning.
        page = [f"s{n}" for n in range(90_000, 90_003)]
        good = {each: stored(each).record.model_dump_json() for each in page}
        add_records(db_path, {f"s{n}": "{" for n in range(100_000)} | good)
        first = await bridge.list_sessions(limit=2, after="s89999")
        rest = await bridge.list_sessions(limit=1, after=first[-1].id)
        assert [each.id for each in first + rest] == page and not caplog.records
        with raises("session_not_found"):
            await bridge.list_sessions(after="gone")
