"""What every store must do, on both event loops."""

import os
import socket

import anyio
import pytest

from acp_bridge import BridgeError, Message, Offered
from acp_bridge._store.rows import Transcript
from tests.store.support import EMPTY, said, shared, stored
from tests.support import both_backends, raises

pytestmark = both_backends


@pytest.mark.slow
async def test_what_is_created_is_read_back_by_id_or_name(store):
    saved = stored(name="wörk'; --", model="m")._replace(offered=Offered())
    messages = [*said("nul \0 and 🙂"), Message(role="assistant", text="", model="m")]
    row = await store.create(saved, Transcript(messages, whole=False))
    assert (row.stored, row.messages) == (saved, 2)
    assert await store.get("a") == await store.get("wörk'; --") == row
    assert await store.find("wörk'; --") == ("a", "wörk'; --")
    assert await store.transcript("a") == (messages, False)


async def test_an_unknown_session_is_not_found(store):
    assert await store.find("a") is None
    assert (await store.transcript("a")).messages == []
    await store.delete("a")
    await store.check_unleased("a")
    for call in (
        store.get("a"),
        store.acquire("a"),
        store.records(after="a"),
        store.commit("a", stored(), version=1, lease=None),
    ):
        with raises("session_not_found", '"a"'):
            await call


async def test_a_name_or_id_that_is_taken_is_refused(store):
    row = await store.create(stored(name="work"), Transcript(said("kept"), True))
    for taken in (stored(), stored("b", name="work"), stored("b", name="a")):
        for call in (store.check_free(taken.record), store.create(taken, EMPTY)):
            with raises("session_exists"):
                await call
    with raises("session_exists", '"work" names a session'):
        await store.create(stored("b", name="work"), EMPTY, replace=True)
    assert await store.get("a") == row


async def test_replacing_starts_afresh_and_outdates_every_version(store):
    old = await store.create(stored(name="work"), Transcript(said("old", "older"), False))
    new = await store.create(stored(model="m"), Transcript(said("new"), True), replace=True)
    assert await store.transcript("a") == (said("new"), True)
    assert await store.commit("a", stored(), version=old.version, lease=None) is None
    assert (await store.get("a"), await store.find("work")) == (new, None)


async def test_a_commit_on_an_old_version_writes_nothing(store):
    first = await store.create(stored(), EMPTY)
    second = await store.commit(
        "a", stored(model="m"), version=first.version, lease=None, messages=said("one")
    )
    late = await store.commit("a", stored(), version=first.version, lease=None, messages=said("x"))
    assert (late, second.messages, second.stored.record.model) == (None, 1, "m")
    assert await store.get("a") == second


async def test_a_transcript_is_read_from_a_message_on_or_from_its_end(store):
    await store.create(stored(), Transcript(said("one"), whole=False))
    lease, row = await store.acquire("a")
    await store.append(lease, said("two", "three"))
    await store.append(lease, said("four"))
    assert await store.get("a") == row._replace(messages=4)
    assert await store.transcript("a", start=2) == (said("three", "four"), True)
    assert await store.transcript("a", chars=4) == (said("three", "four"), False)
    assert await store.transcript("a", start=3, chars=99) == (said("four"), True)


async def test_records_come_oldest_first_in_pages(store):
    ids = ["c", "a", "d", "b", "e"]
    created = [await store.create(stored(session_id), EMPTY) for session_id in ids]
    await store.commit("c", stored("c", model="m"), version=created[0].version, lease=None)
    pages = [
        await store.records(),
        await store.records(limit=2),
        await store.records(after="a", limit=2),
        await store.records(after="b", limit=2),
        await store.records(after="e"),
    ]
    assert [[r.id for r in page] for page in pages] == [ids, ["c", "a"], ["d", "b"], ["e"], []]


async def test_a_lease_that_has_ended_writes_and_releases_nothing(store):
    await store.create(stored(), EMPTY)
    old, _ = await store.acquire("a")
    await store.release(old)
    await store.delete("a")
    await store.create(stored(), EMPTY)
    new, row = await store.acquire("a")
    assert new.fence > old.fence
    for call in (
        store.append(old, said("late")),
        store.commit("a", stored(model="late"), version=row.version, lease=old),
    ):
        with raises("session_busy", "lost its lease"):
            await call
    assert await store.renew([old, new]) == [old]
    await store.release(old)
    await store.append(new, said("on time"))
    assert await store.get("a") == row._replace(messages=1)


async def test_a_cancelled_call_writes_nothing_unless_it_returns(store):
    await store.create(stored(), EMPTY)
    lease, _ = await store.acquire("a")
    returned = []
    for n in range(30):
        with anyio.move_on_after(n / 10_000):
            await store.append(lease, said(str(n)))
            returned.append(str(n))
    assert (await store.transcript("a")).messages == said(*returned)


@shared
async def test_a_lease_shuts_other_hosts_out_and_names_its_holder(store, connect):
    await store.create(stored(), EMPTY)
    other, (lease, row) = connect(), await store.acquire("a")
    for call in (
        other.acquire("a"),
        other.check_unleased("a"),
        other.commit("a", stored(model="m"), version=row.version, lease=None),
        other.create(stored(), EMPTY, replace=True),
        other.delete("a"),
    ):
        with raises("session_busy", f"another host .{socket.gethostname()}, pid {os.getpid()}"):
            await call
    assert await other.get("a") == row
    await store.check_unleased("a")
    await store.release(lease)
    assert (await other.acquire("a"))[0].fence > lease.fence


@shared
async def test_closing_a_store_ends_its_leases(store, connect):
    await store.create(stored(), EMPTY)
    await store.acquire("a")
    await store.close()
    await connect().acquire("a")


@shared
async def test_of_hosts_that_race_one_wins(connect):
    hosts, won = [connect() for _ in range(4)], []

    async def race(call, kind):
        try:
            won.append(await call)
        except BridgeError as error:
            assert error.kind == kind

    named = [host.create(stored(f"s{n}", name="work"), EMPTY) for n, host in enumerate(hosts)]
    await anyio.gather(*(race(call, "session_exists") for call in named))
    [row] = won
    await anyio.gather(*(race(h.acquire(row.stored.record.id), "session_busy") for h in hosts))
    assert len(won) == 2
