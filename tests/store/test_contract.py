"""What every store must do, on both event loops."""

import os
import socket

import anyio

from acp_bridge import BridgeError, Message, Offered
from acp_bridge._model.usage import Usage
from acp_bridge._store.files import Copy, FileChanges, Index, Part, entries_of
from acp_bridge._store.rows import Access, Transcript, Update
from tests.store.support import create, said, save, shared, stored
from tests.support import both_backends, raises

pytestmark = both_backends


async def test_what_is_created_is_read_back_by_id_or_name(store):
    saved = stored(name="wörk'; --", model="m")._replace(offered=Offered())
    messages = [*said("nul \0 and 🙂"), Message(role="assistant", text="", model="m")]
    row = await store.create(saved, Transcript(messages, whole=False), Access("ask", 2, True, True))
    assert (row.stored, row.messages) == (saved, 2)
    assert await store.get("a") == await store.get("wörk'; --") == row
    assert await store.find("wörk'; --") == ("a", "wörk'; --")
    assert await store.transcript("a") == (messages, False)


async def test_an_unknown_session_is_not_found(store):
    row = await create(store)
    await store.delete("a")
    assert await store.find("a") is await store.find("\0") is None
    assert (await store.transcript("a")).messages == []
    await store.delete("a")
    await store.check_unleased("a")
    for call in (
        store.get("a"),
        store.acquire("a"),
        store.records(after="a"),
        store.progress("a"),
        save(store, row, None),
    ):
        with raises("session_not_found", '"a"'):
            await call


async def test_a_name_or_id_that_is_taken_is_refused(store):
    row = await create(store, name="work", texts=["kept"])
    for taken in (stored(), stored("b", name="work"), stored("b", name="a")):
        for call in (
            store.check_free(taken.record),
            create(store, taken.record.id, name=taken.record.name),
        ):
            with raises("session_exists"):
                await call
    with raises("session_exists", '"work" names a session'):
        await create(store, "b", name="work", replace=True)
    assert await store.get("a") == row


async def test_replacing_starts_afresh_and_outdates_every_version(store):
    old = await create(store, name="work", texts=["old", "older"], whole=False)
    new = await create(store, model="m", texts=["new"], replace=True)
    assert await store.transcript("a") == (said("new"), True)
    assert await save(store, old, None) is None and new.incarnation != old.incarnation
    assert (await store.get("a"), await store.find("work")) == (new, None)


async def test_a_commit_on_an_old_version_writes_nothing(store):
    first = await create(store)
    second = await save(store, first, None, "one", model="m")
    late = await save(store, first, None, "x")
    assert (late, second.messages, second.stored.record.model) == (None, 1, "m")
    assert await store.get("a") == second


async def test_a_transcript_is_read_from_a_message_on_or_from_its_end(store):
    await create(store, texts=["one"], whole=False)
    lease, row = await store.acquire("a")
    row = await save(store, row, lease, "two", "three")
    row = await save(store, row, lease, "four")
    assert (await store.get("a"), row.messages) == (row, 4)
    assert await store.transcript("a", start=2) == (said("three", "four"), True)
    assert await store.transcript("a", chars=4) == (said("three", "four"), False)
    assert await store.transcript("a", start=3, chars=99) == (said("four"), True)


async def test_records_come_oldest_first_in_pages(store):
    ids = ["c", "a", "d", "b", "e"]
    created = [await create(store, session_id) for session_id in ids]
    await save(store, created[0], None, model="m")
    pages = [
        await store.records(),
        await store.records(limit=2),
        await store.records(after="a", limit=2),
        await store.records(after="b", limit=2),
        await store.records(after="e"),
    ]
    assert [[r.id for r in page] for page in pages] == [ids, ["c", "a"], ["d", "b"], ["e"], []]


async def test_a_lease_that_has_ended_writes_and_releases_nothing(store):
    await create(store)
    old, _ = await store.acquire("a")
    await store.release(old)
    await store.delete("a")
    await create(store)
    new, row = await store.acquire("a")
    assert new.fence > old.fence
    for call in (
        save(store, row, old, "late"),
        store.accept_turn(old, "t", None),
        store.claim_calls(old),
    ):
        with raises("session_busy", "lost its lease"):
            await call
    assert await store.renew([old, new]) == {old: False, new: True}
    await store.release(old)
    await save(store, row, new, "on time")
    assert (await store.transcript("a")).messages == said("on time")


async def test_a_cancelled_call_writes_nothing_unless_it_returns(store):
    await create(store)
    lease, row = await store.acquire("a")
    returned = []
    for n in range(30):
        with anyio.move_on_after(n / 10_000):
            row = await save(store, row, lease, str(n))
            returned.append(str(n))
    assert (await store.transcript("a")).messages == said(*returned)


@shared
async def test_a_lease_shuts_other_hosts_out_and_names_its_holder(store, connect):
    await create(store)
    other, (lease, row) = connect(), await store.acquire("a")
    for call in (
        other.acquire("a"),
        other.check_unleased("a"),
        save(other, row, None, model="m"),
        create(other, replace=True),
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
    await create(store)
    lease, _ = await store.acquire("a")
    await store.close()
    assert (await connect().acquire("a"))[0].fence > lease.fence


@shared
async def test_of_hosts_that_race_one_wins(connect):
    hosts, won = [connect() for _ in range(4)], []

    async def race(call, kind):
        try:
            won.append(await call)
        except BridgeError as error:
            assert error.kind == kind

    named = [create(host, f"s{n}", name="work") for n, host in enumerate(hosts)]
    await anyio.gather(*(race(call, "session_exists") for call in named))
    [row] = won
    await anyio.gather(*(race(h.acquire(row.stored.record.id), "session_busy") for h in hosts))
    assert len(won) == 2


@shared
async def test_usage_adds_up_whoever_has_the_lease(store, connect):
    await create(store)
    lease, row = await store.acquire("a")
    await anyio.gather(*(connect().add_usage("a", Usage(input_tokens=1)) for _ in range(3)))
    update = Update("u", row.stored, row.access, usage=Usage(input_tokens=10))
    row = await store.save(row, update, lease)
    assert (await store.get("a"), row.usage.input_tokens) == (row, 13)


async def test_files_are_added_to_written_anew_and_removed(store):
    def copy_of(files):
        return Copy(Index(conversation="c", files=entries_of(files)), files)

    first = copy_of({"log": b"one\n", "state": b"a long state", "gone": b"x"})
    row = await store.create(stored(), Transcript([], True), Access(), copy=first)
    assert await store.copy("a", await store.file_index("a")) == first

    second = copy_of({"log": b"one\ntwo\n", "state": b"short"})
    parts = {"log": Part(4, b"two\n"), "state": Part(0, b"short"), "gone": Part(0, b"")}
    row = await save(store, row, None, files=FileChanges(second.index, parts))
    assert await store.copy("a", await store.file_index("a")) == second
    outdated = await store.copy("a", first.index)
    assert outdated.files == {"log": b"one\n", "state": b"short", "gone": b""}

    await save(store, row, None, files=FileChanges(None))
    assert await store.file_index("a") is None
