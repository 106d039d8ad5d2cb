"""The last policy that a client was told is saved holds, on every replica."""

import gc
import sqlite3
from contextlib import closing
from functools import partial

import anyio
import pytest

from acp_bridge import Bridge
from acp_bridge._api.bridge import sessions_of
from acp_bridge._session.scheduler import Kind
from tests.asgi.support import GATED, READ_AND_WRITE, WRITE, granted, grants_on, replicas
from tests.postgres import execute
from tests.support import until

pytestmark = pytest.mark.anyio
only_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

LATER = {"match": "later", "steps": [{"wait": "go"}, *READ_AND_WRITE["steps"]]}


@pytest.fixture(autouse=True)
def script(fake):
    fake.script(READ_AND_WRITE, WRITE, GATED, LATER)


@pytest.fixture
def refuse_policy(store, tmp_path):
    """Has the database refuse every write of a row with this policy, as a full one would."""

    def refuse(policy):
        if store:
            rule = f"CHECK (permissions != '{policy}') NOT VALID"
            execute(store, f"ALTER TABLE acp_bridge_sessions ADD {rule}")
            return
        with closing(sqlite3.connect(tmp_path / "state" / "sessions.db")) as db:
            for change in ("INSERT", "UPDATE"):
                db.execute(
                    f"CREATE TRIGGER full_{change} BEFORE {change} ON acp_bridge_sessions"
                    f" WHEN NEW.permissions = '{policy}' BEGIN SELECT RAISE(ABORT, 'full'); END"
                )

    return refuse


async def test_a_policy_that_the_store_refuses_grants_nothing(store, cwd, fake, refuse_policy):
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create(permissions="deny")
        await holder.call("start", "s")
        refuse_policy("all")
        for client in (holder, other):
            assert await client.kind("open_session", "s", permissions="all") == "store_failed"
        assert await grants_on(fake, holder) == [[]]


async def test_no_session_is_made_or_replaced_without_its_policy(store, cwd, fake, refuse_policy):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create(permissions="deny")
        snapshot = await a.call("snapshot", "s")
        refuse_policy("all")
        changed = snapshot | {"model": "fake-large"}
        for method, params in [
            ("create_session", {"provider": "fake", "cwd": "."}),
            ("restore_session", {"snapshot": changed, "replace": True}),
        ]:
            assert await a.kind(method, **params, permissions="all") == "store_failed"
        assert await b.call("list_sessions") == [snapshot]
        assert await grants_on(fake, b) == [[]]


@pytest.mark.parametrize("method", ["prompt", "submit"])
async def test_deny_holds_for_a_turn_that_was_waiting_for_a_slot(store, cwd, fake, method):
    async with replicas(store, cwd, True, True, max_live=1) as (a, b):
        await a.create("first")
        await a.submit("gated", "first")
        await until(lambda: fake.turns)
        await a.create(permissions="all")
        running = partial(sessions_of(a.bridge).scheduler.running, "s")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(a.call, method, "s", content="both"))
            await until(lambda: any(request.kind is Kind.TURN for request in running()))
            await b.call("open_session", "s", permissions="deny")
            assert len(fake.turns) == 1
            fake.release("go")
        await a.call("suspend", "s")
    assert (len(fake.entries("permission")), granted(fake)) == (2, [])


async def test_deny_holds_for_the_rest_of_a_turn_on_another_replica(store, cwd, fake):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create(permissions="all")
        turn_id = await a.submit("later")
        await until(lambda: fake.turns)
        await b.call("open_session", "s", permissions="deny")
        fake.release("go")
        assert len((await b.call("result", "s", turn_id=turn_id))["denied"]) == 2
    assert granted(fake) == []


@only_sqlite
@pytest.mark.parametrize(("policy", "left"), [("deny", []), ("write", ["Read"]), ("all", ["Read"])])
async def test_a_close_ends_the_right_to_write_and_keeps_deny(store, cwd, fake, policy, left):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create(permissions=policy)
        await a.call("close", "s")
        assert await b.kind("prompt", "s", content="both") == "session_closed"
        await b.call("open_session", "s")
        assert await grants_on(fake, a) == [left]


async def test_an_answer_grants_nothing_once_deny_is_acknowledged(store, cwd, fake):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create(permissions="ask")
        turn_id = await a.submit("write")
        question = (await b.entries(until="question"))[-1]["event"]
        await b.call("open_session", "s", permissions="deny")
        await b.reply("answer", "s", question_id=question["question_id"], value=True)
        assert (await b.call("result", "s", turn_id=turn_id))["denied"]
    assert granted(fake) == [] and not (cwd / "out.txt").exists()


@only_sqlite
async def test_only_a_replica_with_the_turns_rights_may_steer_it(store, cwd, fake):
    async with replicas(store, cwd, True, True, False) as (holder, equal, reader):
        await holder.create(permissions="all")
        await holder.submit("gated")
        await until(lambda: fake.turns)
        assert await reader.kind("steer", "s", content="from the reader") == "forbidden"
        assert await equal.call("steer", "s", content="from an equal")
        fake.release("go")
    assert [entry["text"] for entry in fake.entries("steer")] == ["from an equal"]


@only_sqlite
async def test_a_holder_that_is_no_server_keeps_the_policy_from_changing(store, cwd, fake):
    async with Bridge() as bridge, replicas(store, cwd, True) as (client,):
        await client.create(permissions="deny")
        await (await bridge.open_session("s", permissions="all")).start()
        assert await client.kind("open_session", "s", permissions="all") == "session_busy"
        await client.call("open_session", "s", permissions="deny")
        assert await grants_on(fake, client) == [[]]


@only_sqlite
async def test_a_close_does_not_bring_back_the_policy_of_the_hosts_own_code(store, cwd, fake):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.bridge.create_session("fake", cwd=cwd, name="s", permissions="all")
        await b.call("open_session", "s", permissions="write")
        await b.call("close", "s")
        await b.call("open_session", "s")
        assert (await a.call("prompt", "s", content="write"))["denied"]
    assert not (cwd / "out.txt").exists()


@only_sqlite
async def test_a_holder_without_allow_writes_grants_no_write_for_another_replica(store, cwd):
    async with replicas(store, cwd, False, True) as (holder, other):
        await holder.create(permissions="ask")
        await holder.call("start", "s")
        await other.submit("write")
        question_id = (await other.entries(until="question"))[-1]["event"]["question_id"]
        assert await other.kind("answer", "s", question_id=question_id, value=True) == "forbidden"
    assert not (cwd / "out.txt").exists()


@only_sqlite
async def test_a_standing_grant_outlasts_a_suspend(store, cwd, fake):
    async with replicas(store, cwd, True) as (client,):
        await client.create(permissions="ask")
        turn_id = await client.submit("write")
        entries = await client.call("follow", "s")
        while entries[-1]["event"]["kind"] != "question":
            entries = await client.call("follow", "s", after=entries[-1]["seq"])
        question_id = entries[-1]["event"]["question_id"]
        await client.call("answer", "s", question_id=question_id, value="allow_always")
        await client.call("result", "s", turn_id=turn_id)
        await client.call("suspend", "s")
        gc.collect()
        with anyio.fail_after(30):
            assert not (await client.call("prompt", "s", content="write"))["denied"]
