"""What every store must do with a session's streams, on both event loops."""

import anyio
import pytest

from acp_bridge._store.rows import Append, Batch, Drop
from tests.store.support import EMPTY, shared, stored
from tests.support import both_backends

pytestmark = both_backends


@pytest.fixture(autouse=True)
async def sessions(store):
    for session_id in "ab":
        await store.create(stored(session_id), EMPTY)


async def write(store, *changes, session_id="a", lease=None):
    [written] = await store.write([Batch(session_id, changes, lease)])
    return written


async def test_chunks_are_numbered_and_read_from_any_number_on(store):
    every_byte = bytes(range(256))
    assert await write(store, Append("log", b"abc", 3), Append("log", every_byte)) == {"log": 4}
    assert await write(store, Append("log", b"de", 2), Append("é'", b"")) == {"log": 6, "é'": 1}
    chunks = [(0, 3, b"abc"), (3, 4, every_byte), (4, 6, b"de")]
    for after, first in ((0, 0), (2, 0), (3, 1), (5, 2), (6, 3)):
        assert await store.read("a", "log", after=after) == chunks[first:]
    for size, count in ((0, 1), (3, 1), (4, 2), (259, 2), (260, 3)):
        assert await store.read("a", "log", size=size) == chunks[:count]
    assert await store.read("a", "é'") == [(0, 1, b"")]
    assert await store.read("b", "log") == await store.read("nobody", "log") == []


async def test_streams_are_listed_by_prefix(store):
    names = ["file/a", "file/B/é", "file", "file0", "fil%/x"]
    await write(store, *(Append(name, b"xy", 2) for name in names))
    assert await store.lengths("a", "file/") == {"file/a": 2, "file/B/é": 2}
    assert await store.lengths("a", "fil%") == {"fil%/x": 2}
    assert (set(await store.lengths("a")), await store.lengths("b")) == (set(names), {})


async def test_a_batch_with_an_old_position_writes_nothing(store):
    await write(store, Append("log", b"one", at=0), Append("other", b"kept"))
    assert await write(store, Drop("other"), Append("log", b"again", at=0)) is None
    assert await write(store, Append("other", b"x"), Append("log", b"", 0, at=2)) is None
    assert await write(store, Append("log", b"", 0, at=1)) == {"log": 1}
    assert await store.lengths("a") == {"log": 1, "other": 1}


async def test_trimming_keeps_the_newest_bytes_and_the_numbers(store):
    for n in range(10):
        await write(store, Append("log", b"%d..." % n, 2, keep=8))
    assert await store.read("a", "log") == [(16, 18, b"8..."), (18, 20, b"9...")]
    await write(store, Append("log", b"x", keep=6))
    assert [chunk.data for chunk in await store.read("a", "log")] == [b"8...", b"9...", b"x"]
    await write(store, Append("log", b"value", keep=0))
    assert await store.read("a", "log") == [(21, 22, b"value")]


async def test_a_dropped_stream_starts_again(store):
    await write(store, Append("file", b"old", 3), Append("gone", b"x"))
    changes = Append("file", b"er", 2, keep=0), Drop("file"), Append("file", b"n", at=0)
    assert await write(store, *changes, Drop("gone")) == {"file": 1, "gone": 0}
    assert (await store.read("a", "file"), await store.lengths("a")) == (
        [(0, 1, b"n")],
        {"file": 1},
    )


async def test_one_write_carries_many_sessions_and_a_refusal_stops_no_other(store):
    (lost, _), (held, _) = await store.acquire("a"), await store.acquire("b")
    await store.release(lost)
    entry = [Append("log", b"x")]
    late, first, unknown, second = await store.write(
        [
            Batch("a", entry, lost),
            Batch("b", entry, held),
            Batch("nobody", entry, None),
            Batch("b", entry, None),
        ]
    )
    assert (late.kind, unknown.kind) == ("session_busy", "session_not_found")
    assert (first, second, await store.lengths("a")) == ({"log": 1}, {"log": 2}, {})
    assert await store.write([]) == []


async def test_streams_go_with_their_session(store):
    for session_id in "ab":
        await write(store, Append("log", b"x"), session_id=session_id)
    await store.delete("a")
    await store.create(stored("a"), EMPTY)
    await store.create(stored("b"), EMPTY, replace=True)
    assert await store.lengths("a") == await store.lengths("b") == {}


async def test_a_watch_waits_for_its_own_stream_to_change(store):
    await write(store, Append("log", b"x"))
    await store.watch("a", "log", 0)
    for length, change in (
        (1, lambda: write(store, Append("log", b"y"))),
        (2, lambda: store.delete("a")),
    ):
        async with anyio.create_task_group() as group:
            watch = group.start_soon(store.watch, "a", "log", length)
            await write(store, Append("other", b"x"))
            await write(store, Append("log", b"x"), session_id="b")
            assert watch.status is anyio.TaskHandle.Status.PENDING
            await change()


@shared
async def test_a_holder_hears_of_what_a_host_with_no_lease_writes(store, connect):
    await store.acquire("a")
    other, heard = connect(), []

    async def listen():
        while len(heard) < 3:
            await store.watch("a", "commands", len(heard))
            for chunk in await store.read("a", "commands", after=len(heard)):
                heard.append(chunk.data)
                await write(store, Append("replies", b"done"))

    async with anyio.create_task_group() as group:
        for task in (store.run, other.run, listen):
            group.start_soon(task)
        for n in range(3):
            await write(other, Append("commands", b"%d" % n))
            await other.watch("a", "replies", n)
        group.cancel_scope.cancel()
    assert heard == [b"0", b"1", b"2"]


@shared
async def test_hosts_that_race_get_one_turn_for_a_key_and_a_number_each(connect):
    hosts = [connect() for _ in range(4)]
    turns = await anyio.gather(*(write(host, Append("turn/key", b"x", at=0)) for host in hosts))
    sent = await anyio.gather(*(write(host, Append("commands", b"x")) for host in hosts))
    assert [turn for turn in turns if turn] == [{"turn/key": 1}]
    assert sorted(lengths["commands"] for lengths in sent) == [1, 2, 3, 4]
