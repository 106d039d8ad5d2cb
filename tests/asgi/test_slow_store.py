"""A call that the store keeps waiting undoes nothing that later calls have done."""

import itertools
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from acp_bridge._service.served import Served
from acp_bridge._store.sqlite import SqliteStore
from tests.asgi.support import GATED, WRITE
from tests.asgi.test_replicas import replicas
from tests.support import until

pytestmark = pytest.mark.anyio


class Stall:
    """Holds up one call, at the store's next read or write of a stream, until `end`."""

    def __init__(self):
        self._reached, self._ended, self._answered = anyio.Event(), anyio.Event(), anyio.Event()

    async def hold(self):
        if not self._reached.is_set():
            self._reached.set()
            await self._ended.wait()

    async def begin(self, tasks, call):
        async def run():
            await call
            self._answered.set()

        tasks.start_soon(run)
        await self._reached.wait()

    async def end(self):
        self._ended.set()
        await self._answered.wait()


class SlowStore:
    def __init__(self, tasks, monkeypatch):
        self.tasks, self._monkeypatch = tasks, monkeypatch

    async def after_reading(self, stream, call, *, skip=0):
        async def read(store, session_id, name, **options):
            chunks = await real(store, session_id, name, **options)
            if name == stream and next(reads) >= skip:
                await stall.hold()
            return chunks

        real, stall, reads = SqliteStore.read, Stall(), itertools.count()
        self._monkeypatch.setattr(SqliteStore, "read", read)
        await stall.begin(self.tasks, call)
        return stall

    async def saving_a_policy(self, call, *, committed=False):
        async def write(store, batches):
            streams = {change.stream for batch in batches for change in batch.changes}
            if "served" in streams and not committed:
                await stall.hold()
            written = await real(store, batches)
            if "served" in streams and committed:
                await stall.hold()
            return written

        real, stall = SqliteStore.write, Stall()
        self._monkeypatch.setattr(SqliteStore, "write", write)
        await stall.begin(self.tasks, call)
        return stall


@pytest.fixture
def two_replicas(cwd, fake, monkeypatch):
    @asynccontextmanager
    async def start():
        async with replicas(None, cwd, True, True) as (a, b), anyio.create_task_group() as tasks:
            with anyio.fail_after(30):
                yield a, b, SlowStore(tasks, monkeypatch)

    fake.script(WRITE, GATED, {"match": "later", "steps": [{"wait": "go"}, *WRITE["steps"]]})
    return start


async def are_writes_denied(*clients):
    denied = []
    for client in clients:
        denied.append(bool((await client.call("prompt", "s", content="write"))["denied"]))
        await client.call("suspend", "s")
    return denied


async def test_a_slow_read_brings_back_no_earlier_policy(two_replicas, fake):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="all")
        slow = await store.after_reading("served", b.call("get_session", "s"))
        await a.call("open_session", "s", permissions="deny")
        turn_id = await b.submit("later")
        await slow.end()
        fake.release("go")
        assert (await a.call("result", "s", turn_id=turn_id))["denied"]


@pytest.mark.parametrize(
    "changes",
    [
        [("open_session", {"permissions": "deny"})],
        [("close", {})],
        [("close", {}), ("open_session", {})],
    ],
    ids=["denied", "closed", "reopened"],
)
async def test_a_slow_opening_brings_back_no_earlier_policy(two_replicas, cwd, changes):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="all")
        slow = await store.after_reading("usage", b.reply("get_session", "s"))
        for method, params in changes:
            await a.call(method, "s", **params)
        later = await store.after_reading("served", b.reply("get_session", "s"))
        store.tasks.start_soon(later.end)
        await slow.end()
        await later.end()
        kind = await b.kind("prompt", "s", content="write")
    assert kind == ("session_closed" if changes[-1][0] == "close" else None)
    assert not (cwd / "out.txt").exists()


@pytest.mark.parametrize("ends_first", ["the read", "the save"])
async def test_of_two_policies_given_at_once_the_last_saved_holds(two_replicas, ends_first):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="read")
        save = await store.saving_a_policy(b.call("open_session", "s", permissions="deny"))
        await a.call("open_session", "s", permissions="all")
        read = await store.after_reading("served", b.call("get_session", "s"))
        for stall in [read, save] if ends_first == "the read" else [save, read]:
            await stall.end()
            await b.call("get_session", "s")
        assert await are_writes_denied(b, a) == [True, True]


@pytest.mark.parametrize("slow_part", ["read", "write"])
async def test_a_slow_save_brings_back_no_earlier_policy(two_replicas, fake, slow_part):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="all" if slow_part == "read" else "read")
        await b.call("get_session", "s")
        opening = b.call("open_session", "s", permissions="all")
        if slow_part == "read":  # the call's first read is the one that catches up
            slow = await store.after_reading("served", opening, skip=1)
        else:
            slow = await store.saving_a_policy(opening, committed=True)
        await a.call("open_session", "s", permissions="deny")
        turn_id = await b.submit("later")
        await slow.end()
        fake.release("go")
        assert (await a.call("result", "s", turn_id=turn_id))["denied"]


@pytest.mark.parametrize("hooks", [{}, {"on_elicitation": True}], ids=["none", "forms"])
async def test_an_opening_with_no_policy_does_not_keep_a_slow_save_from_holding(
    two_replicas, monkeypatch, hooks
):
    async def save_opened(*args, **options):
        opened.set()
        await real(*args, **options)

    async with two_replicas() as (a, b, store):
        await a.create(permissions="read")
        save = await store.saving_a_policy(b.call("open_session", "s", permissions="deny"))
        await a.call("open_session", "s", permissions="all")
        real, opened = Served.save_opened, anyio.Event()
        monkeypatch.setattr(Served, "save_opened", save_opened)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(b.call, "open_session", "s", **hooks))
            await opened.wait()
            await save.end()
        assert await are_writes_denied(b, a) == [True, True]


@pytest.mark.parametrize("slow_read", [0, 1], ids=["catching up", "saving"])
@pytest.mark.parametrize("creator", [0, 1], ids=["a", "b"])
async def test_a_slow_opening_with_no_policy_keeps_the_newest(two_replicas, creator, slow_read):
    async with two_replicas() as (a, b, store):
        await (a, b)[creator].create(permissions="all")
        opening = b.call("open_session", "s", on_elicitation=True)
        slow = await store.after_reading("served", opening, skip=slow_read)
        await a.call("open_session", "s", permissions="deny")
        await slow.end()
        assert await are_writes_denied(b, a) == [True, True]


@pytest.mark.parametrize("is_seen", [False, True], ids=["unseen", "seen"])
async def test_a_slow_opening_with_no_policy_undoes_no_close(two_replicas, is_seen):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="all")
        slow = await store.saving_a_policy(b.call("open_session", "s", on_elicitation=True))
        await a.call("close", "s")
        if is_seen:
            await b.reply("get_session", "s")
        await slow.end()
        for client in (b, a):
            assert await client.kind("prompt", "s", content="write") == "session_closed"


async def test_a_slow_opening_with_no_policy_keeps_that_of_a_restore(two_replicas):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="all")
        snapshot = await a.call("snapshot", "s")
        slow = await store.saving_a_policy(b.call("open_session", "s", on_elicitation=True))
        await a.call("restore_session", snapshot=snapshot, replace=True, permissions="deny")
        await slow.end()
        assert await are_writes_denied(b, a) == [True, True]


async def test_a_slow_save_holds_for_a_session_that_was_reopened_meanwhile(two_replicas):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="read")
        slow = await store.saving_a_policy(b.call("open_session", "s", permissions="deny"))
        await a.call("close", "s")
        await a.call("open_session", "s", permissions="all")
        await b.call("get_session", "s")
        await slow.end()
        assert await are_writes_denied(b, a) == [True, True]


async def test_a_deleted_sessions_id_may_become_a_name(two_replicas):
    async with two_replicas() as (a, b, _):
        old_id = await a.create()
        await b.call("get_session", "s")
        await a.call("delete_session", "s")
        new_id = await a.create(name=old_id)
        assert (await b.call("get_session", old_id))["session_id"] == new_id


async def test_a_deleted_sessions_policy_does_not_pass_to_its_namesake(two_replicas):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="all")
        slow = await store.after_reading("served", b.reply("get_session", "s"))
        await a.call("delete_session", "s")
        await a.create(permissions="deny")
        await b.call("get_session", "s")
        await slow.end()
        assert (await b.call("prompt", "s", content="write"))["denied"]


async def test_a_slow_call_that_meets_a_namesake_runs_under_its_policy(two_replicas, cwd):
    async with two_replicas() as (a, b, store):
        await a.create(permissions="deny")
        slow = await store.after_reading("served", b.call("prompt", "s", content="write"))
        await a.call("delete_session", "s")
        await a.create(permissions="all")
        await slow.end()
    assert (cwd / "out.txt").exists()


async def test_a_call_during_a_creation_keeps_its_policy(two_replicas):
    async with two_replicas() as (a, _, store):
        creation = await store.saving_a_policy(a.create(permissions="all"))
        assert not (await a.call("prompt", "s", content="write"))["denied"]
        await creation.end()


async def test_a_slow_read_does_not_hold_up_a_cancel(two_replicas, fake):
    async with two_replicas() as (a, _, store):
        await a.create()
        turn_id = await a.submit("gated")
        await until(lambda: fake.turns)
        slow = await store.after_reading("served", a.call("get_session", "s"))
        await a.call("cancel", "s")
        assert (await a.call("result", "s", turn_id=turn_id))["stop_reason"] == "cancelled"
        await slow.end()
