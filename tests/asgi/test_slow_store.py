"""Whichever of a call's steps the store delays or fails, the last acknowledged policy holds.

Each test repeats its call for step 1, 2, 3 and so on, until the call has no such step. A
turn is held up only until it has the lease, since every later change then goes to its host.
"""

import itertools
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial

import anyio
import pytest

from acp_bridge import BridgeError
from acp_bridge._api.bridge import sessions_of
from acp_bridge._session.read_only import read_only
from tests.asgi.support import GATED, READ_AND_WRITE, granted, grants_on, kind_of, replicas
from tests.support import until

pytestmark = pytest.mark.anyio

ALL, READ, NOTHING = ["Read", "Write"], ["Read"], []
GRANTS = {"all": ALL, "read": READ, "deny": NOTHING}


class Steps:
    """Stands between one replica's store and its database. A step is one read or transaction."""

    def __init__(self, client):
        self.sessions = sessions_of(client.bridge)
        self._dialect, self.sessions.store._dialect = self.sessions.store._dialect, self
        self._holds_in = self._fails_in = 0
        self.is_held = self.has_failed = False
        self._resumed = anyio.Event()

    def __getattr__(self, name):
        return getattr(self._dialect, name)

    def hold(self, step):
        """It takes effect, and its caller hears of that only after `resume`."""
        self._holds_in, self.is_held, self._resumed = step, False, anyio.Event()

    def fail(self, write):
        self._fails_in, self.has_failed = write, False

    def resume(self):
        self._holds_in = self._fails_in = 0
        self._resumed.set()

    async def read(self, work):
        return await self._step(self._dialect.read(work))

    async def holder(self, session_id):
        return await self._step(self._dialect.holder(session_id))

    async def write(self, work):
        self._fails_in -= 1
        if self._fails_in == 0:
            self.has_failed = True
            raise BridgeError("store_failed", "The disk is full.", retryable=True)
        return await self._step(self._dialect.write(work))

    async def _step(self, operation):
        result = await operation
        if read_only not in copy_context():  # Only a request sets it, so this is background work.
            return result
        self._holds_in -= 1
        if self._holds_in == 0:
            self.is_held = True
            with anyio.CancelScope(shield=True):
                await self._resumed.wait()
        return result


@pytest.fixture
def two_replicas(cwd, fake):
    @asynccontextmanager
    async def start():
        async with replicas(None, cwd, True, True) as clients:
            for client in clients:
                client.steps = Steps(client)
            yield clients

    fake.script(READ_AND_WRITE, GATED)
    return start


@asynccontextmanager
async def held_up(client, step, call):
    """The block runs while the call is held. It is given a list, which gets the call's reply.

    Check `client.steps.is_held`: the call may have ended before it got that far.
    """

    async def run():
        replies.append(await call())

    replies = []
    client.steps.hold(step)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        try:
            await until(lambda: client.steps.is_held or replies)
            if not client.steps.is_held:
                client.steps.resume()
            yield replies
        finally:
            client.steps.resume()


async def reopen(client, name, permissions):
    await client.call("open_session", name, permissions=permissions)


async def close_and_open(client, name, permissions):
    await client.call("close", name)
    await client.call("open_session", name, permissions=permissions)


async def restore(client, name, permissions):
    snapshot = await client.call("snapshot", name)
    await client.call("restore_session", snapshot=snapshot, replace=True, permissions=permissions)


async def make_a_namesake(client, name, permissions):
    await client.call("delete_session", name)
    await client.create(name, permissions=permissions)


each_way_to_give_a_policy = pytest.mark.parametrize(
    "give", [reopen, close_and_open, restore, make_a_namesake]
)
OVERTAKEN = {None, "session_closed", "session_not_found"}


@pytest.mark.slow
@each_way_to_give_a_policy
@pytest.mark.parametrize("method", ["prompt", "submit"])
async def test_a_slow_turn_is_granted_nothing_once_deny_is_acknowledged(
    two_replicas, fake, method, give
):
    async def turn():
        reply = await b.reply(method, name, content=f"gate {step}.")
        if method == "submit" and "result" in reply:
            return await b.reply("result", name, **reply["result"])
        return reply

    async with two_replicas() as (a, b):
        for step in itertools.count(1):
            name, gate = f"s{step}", f"go{step}"
            steps = [{"wait": gate}, *READ_AND_WRITE["steps"]]
            fake.script({"match": "gate", "steps": steps}, READ_AND_WRITE)
            session_id = await a.create(name, permissions="all")
            async with held_up(b, step, turn) as replies:
                is_leased = await a.steps.holder(session_id)
                if is_leased:  # From here on the holder decides, and the rival may wait for it.
                    b.steps.resume()
                    if give is not reopen:
                        fake.release(gate)
                await give(a, name, "deny")
                before = granted(fake)
                fake.release(gate)
            assert kind_of(replies[0]) in OVERTAKEN, step
            await b.call("prompt", name, content="both")
            assert granted(fake) == before, step
            if is_leased:
                break
    assert step > 2 and len(fake.entries("permission")) >= 2 * step


@pytest.mark.slow
@each_way_to_give_a_policy
@pytest.mark.parametrize(
    ("method", "params"), [("get_session", {}), ("open_session", {"on_elicitation": True})]
)
async def test_a_slow_call_that_gives_no_policy_brings_back_no_earlier_one(
    two_replicas, fake, method, params, give
):
    async with two_replicas() as (a, b):
        for step in itertools.count(1):
            name = f"s{step}"
            await a.create(name, permissions="all")
            async with held_up(b, step, partial(b.reply, method, name, **params)) as replies:
                await give(a, name, "deny")
                if not b.steps.sessions.scheduler.running(name):  # Later calls can overtake it.
                    await b.call("start", name)
            assert kind_of(replies[0]) in OVERTAKEN, step
            assert await grants_on(fake, b, name=name) == [NOTHING], step
            if not b.steps.is_held:
                break
    assert step > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "params"), [("get_session", {}), ("open_session", {"on_elicitation": True})]
)
async def test_a_slow_call_brings_back_no_right_to_write_that_a_close_ended(
    two_replicas, fake, method, params
):
    async with two_replicas() as (a, b):
        for step in itertools.count(1):
            name = f"s{step}"
            await a.create(name, permissions="all")
            async with held_up(b, step, partial(b.reply, method, name, **params)):
                await a.call("close", name)
            if method == "get_session":  # An opening may count as the later of the two.
                assert await b.kind("prompt", name, content="both") == "session_closed", step
            await a.call("open_session", name)
            assert await grants_on(fake, b, name=name) == [READ], step
            if not b.steps.is_held:
                break
    assert step > 3


@pytest.mark.slow
@each_way_to_give_a_policy
@pytest.mark.parametrize(("slow", "quick"), [("all", "deny"), ("deny", "all")])
async def test_of_two_policies_given_at_once_the_last_saved_holds(
    two_replicas, fake, slow, quick, give
):
    winners = set()
    async with two_replicas() as (a, b):
        for step in itertools.count(1):
            name = f"s{step}"
            await a.create(name, permissions="read")
            opening = partial(b.reply, "open_session", name, permissions=slow)
            async with held_up(b, step, opening) as replies:
                was_saved = (await a.steps.sessions.store.get(name)).access.permissions == slow
                await give(a, name, quick)
                if not b.steps.sessions.scheduler.running(name):  # Later calls can overtake it.
                    await b.call("open_session", name, on_elicitation=True)
            assert kind_of(replies[0]) in OVERTAKEN, step
            last = quick if was_saved or kind_of(replies[0]) else slow
            assert await grants_on(fake, b, name=name) == [GRANTS[last]], step
            winners.add(last)
            if not b.steps.is_held:
                break
    assert winners == {slow, quick}


async def test_a_turn_that_finds_a_session_as_it_is_created_runs_under_its_policy(
    two_replicas, fake
):
    async with two_replicas() as (a, b):
        for step in itertools.count(1):
            name = f"s{step}"
            async with held_up(b, step, partial(b.create, name, permissions="deny")):
                kind = await a.kind("prompt", name, content="both")
            if kind != "session_not_found":
                break
        assert (kind, b.steps.is_held) == (None, True)
    assert (len(fake.turns), granted(fake)) == (1, [])


async def test_a_call_that_is_slow_to_find_its_session_does_not_hold_up_a_cancel(
    two_replicas, fake
):
    async with two_replicas() as (a, b):
        await a.create()
        turn_id = await a.submit("gated")
        await until(lambda: fake.turns)
        async with held_up(b, 1, partial(b.call, "get_session", "s")) as replies:
            await b.call("cancel", "s")
            assert (await a.call("result", "s", turn_id=turn_id))["stop_reason"] == "cancelled"
            assert fake.requests("session/cancel") and not replies


async def test_a_deleted_sessions_id_may_become_a_name(two_replicas):
    async with two_replicas() as (a, b):
        old_id = await a.create()
        await b.call("get_session", "s")
        await a.call("delete_session", "s")
        new_id = await a.create(name=old_id)
        assert (await b.call("get_session", old_id))["session_id"] == new_id


@pytest.mark.slow
@pytest.mark.parametrize("live", ["nowhere", "here", "elsewhere"])
@pytest.mark.parametrize(
    "method", ["open_session", "restore_session", "fork", "close", "delete_session"]
)
async def test_a_call_whose_write_fails_is_carried_out_whole_or_changes_nothing(
    two_replicas, fake, method, live
):
    async def state():
        sessions = await a.call("list_sessions")
        kinds = [await client.kind("get_session", name) for client in (a, b)]
        return [(each["id"], each["model"]) for each in sessions], kinds

    refusals = 0
    async with two_replicas() as (a, b):
        for failing in [b, a] if live == "elsewhere" else [b]:
            for write in itertools.count(1):
                name = f"s{write}-{failing is a}"
                await a.create(name, permissions="deny")
                snapshot = await a.call("snapshot", name) | {"model": "fake-large"}
                params = {
                    "open_session": {"session_id": name, "permissions": "all"},
                    "restore_session": {
                        "snapshot": snapshot,
                        "replace": True,
                        "permissions": "all",
                    },
                    "fork": {"session_id": name, "permissions": "all"},
                }.get(method, {"session_id": name})
                if live != "nowhere":
                    await (b if live == "here" else a).call("start", name)
                before = await state()
                failing.steps.fail(write)
                kind = await b.kind(method, **params)
                failing.steps.resume()
                if kind:
                    refusals += 1
                    assert (kind, await state()) == ("store_failed", before), write
                    assert await grants_on(fake, b, name=name) == [NOTHING], write
                elif method == "open_session":
                    assert await grants_on(fake, b, name=name) == [ALL], write
                else:
                    assert await state() != before, write
                if not failing.steps.has_failed:
                    break
    assert refusals


async def test_a_call_whose_reply_cannot_be_read_says_that_it_may_have_taken_effect(
    two_replicas, fake, monkeypatch
):
    async def fail(call_id):
        while (await read(call_id))[0] != "answered":
            pass
        raise BridgeError("store_failed", "The database is away.", retryable=True)

    async with two_replicas() as (a, b):
        await a.create(permissions="deny")
        await a.call("start", "s")
        read = b.steps.sessions.store.call
        monkeypatch.setattr(b.steps.sessions.store, "call", fail)
        error = (await b.reply("open_session", "s", permissions="all"))["error"]
        assert await grants_on(fake, a) == [ALL]
    assert error["data"]["kind"] == "store_failed"
    assert "may or may not have taken effect" in error["message"]
