"""Behind a round-robin balancer, replicas give the answers that one host would."""

import gc
import itertools
import json
import sqlite3
from contextlib import closing
from functools import partial

import anyio
import pytest

from acp_bridge import Bridge
from acp_bridge._api.bridge import sessions_of
from acp_bridge._session.state import OpenSession
from tests.asgi.support import GATED, WRITE, kind_of, replicas
from tests.rpc.test_serve import request
from tests.session.quirky import play
from tests.support import provider_for, until

pytestmark = pytest.mark.anyio


def story(name):
    create = {"provider": "fake", "cwd": ".", "name": name}
    state, write = ("get_session", {}), ("prompt", {"content": "write"})
    return [
        ("create_session", create | {"permissions": "all"}),
        *[state] * 2,
        ("set_model", {"model": "fake-large"}),
        *[state] * 2,
        write,
        *[state, ("has_live_session", {})],
        ("set_model", {"model": "fake-small"}),
        ("set_model", {"model": "no-such-model"}),
        *[write] * 2,
        ("open_session", {"permissions": "deny"}),
        *[write] * 3,
        *[("offered", {}), ("start", {}), ("transcript", {}), ("cancel", {})],
        ("fork", {"name": f"{name}-fork"}),
        ("switch_provider", {"provider": "fake", "model": "fake-large"}),
        *[("suspend", {}), state, ("set_config_option", {"config_id": "effort", "value": "high"})],
        *[write, ("open_session", {"permissions": "all"}), ("close", {})],
        *[state] * 3,
        ("open_session", {}),
        *[write] * 2,
        *[("delete_session", {}), state, state],
        ("create_session", create),
        *[state] * 2,
    ]


def comparable(reply):
    """Without what differs from one session to the next."""
    if not isinstance(result := reply.get("result"), dict):
        return kind_of(reply) or result
    denied = {"denied": len(result["denied"])} if "denied" in result else {}
    own = ("session_id", "name", "turn_id", "seconds", "tool_calls")
    return {key: value for key, value in result.items() if key not in own} | denied


@pytest.mark.slow
async def test_a_whole_story_comes_out_as_on_one_host(store, cwd, fake):
    async def tell(name, clients):
        starts, replies = len(fake.starts), []
        for (method, params), client in zip(story(name), itertools.cycle(clients)):
            key = None if method == "create_session" else name
            replies.append((method, comparable(await client.reply(method, key, **params))))
        return replies, len(fake.starts) - starts

    fake.script(WRITE)
    async with replicas(store, cwd, True, True, True) as clients:
        alone = await tell("alone", clients[:1])
        assert await tell("shared", clients) == alone
    denied = [reply["denied"] for method, reply in alone[0] if method == "prompt"]
    assert denied == [0, 0, 0, 1, 1, 1, 1, 1, 1]


async def test_a_turn_is_followed_answered_and_cancelled_from_anywhere(store, cwd, fake):
    fake.script(WRITE, GATED)
    async with replicas(store, cwd, True, True, True) as (a, b, c):
        await a.create(permissions="ask")
        await b.call("start", "s")
        turn_id = await c.submit("write")
        question = (await a.entries(until="question"))[-1]["event"]
        await c.call("answer", "s", question_id=question["question_id"], value=True)
        assert not (await a.call("result", "s", turn_id=turn_id))["denied"]
        turn_id = await a.submit("gated")
        await until(lambda: len(fake.turns) == 2)
        assert (await c.call("set_model", "s", model="fake-large"))["status"] == "deferred"
        await c.call("cancel", "s")
        assert (await a.call("result", "s", turn_id=turn_id))["stop_reason"] == "cancelled"
    assert len(fake.starts) == 1


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_batch_keeps_its_order_at_the_holder(store, cwd, fake):
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.call("start", "s")
        batch = []
        for model in ["fake-large", "fake-small"] * 3:
            batch.append(request(len(batch), "set_model", session_id="s", model=model))
            batch.append(request(len(batch), "get_session", session_id="s"))
        replies = (await other.post("/rpc", json=batch)).json()
    assert [reply["result"]["model"] for reply in replies] == [
        *["fake-large"] * 2,
        *["fake-small"] * 2,
    ] * 3


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_prompt_over_a_websocket_gets_its_events_from_the_holder(store, cwd):
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.call("start", "s")
        async with other.websocket("/rpc") as socket:
            await socket.send_text(json.dumps(request(7, "prompt", session_id="s", content="hi")))
            messages = [json.loads(await socket.receive_text())]
            while "id" not in messages[-1]:
                messages.append(json.loads(await socket.receive_text()))
    events = [message["params"]["event"] for message in messages[:-1]]
    assert "".join(e["text"] for e in events if e["kind"] == "text") == "fake-small heard: hi"
    assert messages[-1]["result"]["text"] == "fake-small heard: hi"


@pytest.mark.parametrize("interrupt", [False, True])
async def test_a_close_on_the_holder_costs_other_replicas_no_outcome(store, cwd, fake, interrupt):
    async def prompt():
        replies.append(await other.reply("prompt", "s", content="gated"))

    async def read():
        await other.entries(into=entries)

    replies, entries = [], []
    fake.script(GATED)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.call("start", "s")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            tasks.start_soon(prompt)
            await holder.entries(until="text")
            await until(lambda: entries)  # A stream that begins after the close is refused.
            tasks.start_soon(partial(holder.call, "close", "s", interrupt=interrupt))
            if not interrupt:
                fake.release("go")
    if interrupt:
        assert replies[0]["error"]["data"]["partial"]["text"] == "before "
    else:
        assert replies[0]["result"]["text"] == "before after"
    assert entries[-1]["event"]["kind"] == "turn_ended"


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_replica_gains_no_rights_from_the_holder(store, cwd, fake):
    fake.script(WRITE)
    async with replicas(store, cwd, True, False) as (holder, reader):
        session = await holder.bridge.create_session("fake", cwd=cwd, name="s", permissions="all")
        await session.start()
        assert (await reader.call("prompt", "s", content="write"))["denied"]
        await holder.call("open_session", "s", permissions="all")
        assert await reader.kind("prompt", "s", content="write") == "forbidden"
        assert (
            await reader.kind("set_config_option", "s", config_id="mode", value="auto")
            == "forbidden"
        )
    assert not (cwd / "out.txt").exists()


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_holder_that_is_no_server_takes_turns_and_is_otherwise_busy(store, cwd):
    async with Bridge() as bridge, replicas(store, cwd, True) as (client,):
        await (session := await bridge.create_session("fake", cwd=cwd, name="s")).start()
        assert "heard: hi" in (await client.call("prompt", "s", content="hi"))["text"]
        assert await client.kind("set_model", "s", model="fake-large") == "session_busy"
        await client.call("suspend", "s")
        assert not session.has_live_session


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_session_that_is_replaced_starts_afresh_on_every_replica(store, cwd, fake):
    fake.script(WRITE)
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create(permissions="all")
        await b.call("result", "s", turn_id=await a.submit("hi"))
        await a.call("start", "s")
        snapshot = await b.call("snapshot", "s")
        await b.call("restore_session", snapshot=snapshot, replace=True)
        assert (await a.call("result", "s", turn_id=await a.submit("write")))["denied"]
        assert (await a.entries())[0]["event"]["prompt"] == "write"


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_busy_holder_that_drains_takes_no_turn_from_another_replica(store, cwd, fake):
    fake.script(GATED)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.submit("gated")
        await until(lambda: fake.turns)
        with anyio.fail_after(30):
            await holder.app.drain(0)
        error = (await other.reply("submit", "s", content="hi"))["error"]
        assert ("stopping" in error["message"], error["data"]["retryable"]) == (True, True)
        fake.release("go")


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_call_is_answered_though_it_restarts_the_holders_provider(
    store, cwd, fake, monkeypatch
):
    play(monkeypatch, depends_on_policy=True)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.call("start", "s")
        await other.call("open_session", "s", permissions="all")
        assert (await other.call("set_model", "s", model="fake-large"))["status"] == "applied"
    assert len(fake.starts) == 2


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_replica_that_stops_does_not_invite_a_repeat_of_a_prompt_that_it_passed_on(
    store, cwd, fake
):
    async def prompt():
        errors.append((await other.reply("prompt", "s", content="gated"))["error"]["data"])

    errors = []
    fake.script(GATED)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.call("start", "s")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(prompt)
            await holder.entries(until="text")
            await other.call("get_session", "s")  # behind the submit
            in_time = await other.app.drain(0.05)
            await (await other.bridge.open_session("s")).close()
        assert (in_time, errors[0]["prompt_sent"], errors[0]["retryable"]) == (False, True, False)
        fake.release("go")
        assert (await holder.call("result", "s", **errors[0]["data"]))["text"] == "before after"


async def test_a_reader_of_a_log_that_was_replaced_is_told_when_it_reconnects(store, cwd):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create()
        await a.submit("old")
        old = await b.entries()
        await a.call("restore_session", snapshot=await a.call("snapshot", "s"), replace=True)
        for is_empty in (True, False):
            for entry in (old[0], old[-1]):
                headers = {"last-event-id": str(entry["seq"])}
                async with b.stream("GET", "/sessions/s/events", headers=headers) as reply:
                    assert reply.status_code == 410
                    error = json.loads(await reply.aread())["error"]
                assert error["kind"] == "limit_exceeded"
            if is_empty:
                await a.call("result", "s", turn_id=await a.submit("new"))
        new = await b.entries(params={"after": error["data"]["after"]})
        assert new == await b.entries()
    assert (new[0]["seq"], new[0]["event"]["prompt"]) == (len(old) + 2, "new")


@pytest.mark.parametrize("is_live", [False, True], ids=["suspended", "live"])
async def test_a_close_ends_a_stream_on_another_replica(store, cwd, is_live):
    async with replicas(store, cwd, True, True) as (a, b):
        await a.create()
        if is_live:
            await a.call("start", "s")
        async with b.stream("GET", "/sessions/s/events") as reply:
            await a.call("close", "s")
            with anyio.fail_after(30):
                assert await reply.aread() == b"retry: 1000\n\n"


async def test_a_draining_replicas_idle_sessions_move_while_its_turns_run_on(store, cwd, fake):
    fake.script(GATED)
    async with replicas(store, cwd, True, True) as (leaving, staying):
        await leaving.create("idle")
        await leaving.call("prompt", "idle", content="one")
        await leaving.create("busy")
        turn_id = await leaving.submit("gated", "busy")
        await until(lambda: len(fake.turns) == 2)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(leaving.app.drain, 120)
            assert (await leaving.get("/health")).status_code == 503
            await staying.call("prompt", "idle", content="two")
            fake.release("go")
        assert (await staying.call("result", "busy", turn_id=turn_id))["text"] == "before after"
    first, _, moved = fake.turns
    assert moved.pid != first.pid and "one" in moved.history


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_key_in_the_answer_to_a_side_question_is_masked_in_the_store(
    store, cwd, fake, tmp_path
):
    key = "sk-test-0123456789abcdefghij"
    fake.script({"steps": [{"say": ["It is ", key[:12], key[12:]]}]})
    providers = [provider_for(fake, env={"API_KEY": key})]
    async with replicas(store, cwd, True, True, providers=providers) as (holder, other):
        await holder.create()
        await holder.call("start", "s")
        with closing(sqlite3.connect(tmp_path / "state" / "sessions.db")) as db:
            # The row stays, as it would if the replica that asked were killed.
            db.execute(
                "CREATE TRIGGER kept BEFORE DELETE ON acp_bridge_calls"
                " BEGIN SELECT RAISE(IGNORE); END"
            )
            assert (await other.call("ask", "s", content="the key?"))["text"] == "It is [masked]"
            [(reply,)] = db.execute("SELECT reply FROM acp_bridge_calls")
    assert b"It is [masked]" in reply and key[12:].encode() not in reply


@pytest.mark.slow
async def test_a_replica_keeps_nothing_of_a_session_that_it_does_not_hold(store, cwd, monkeypatch):
    def is_kept(client):
        gc.collect()
        return any(
            each.record.id == session_id
            for each in gc.get_objects()
            if type(each) is OpenSession and each.scheduler is sessions_of(client.bridge).scheduler
        )

    # The look-out for a reader that has left ends after this long.
    monkeypatch.setattr("acp_bridge._session.log.submitted._IDLE_SECONDS", 0.1)
    async with replicas(store, cwd, True, True) as (holder, other):
        session_id = await other.create(permissions="deny")
        await holder.call("start", "s")
        await other.call("open_session", "s", permissions="read")
        await other.call("prompt", "s", content="hi")
        await other.call("result", "s", turn_id=await other.submit("hi"))
        await other.entries()
        await until(lambda: not is_kept(other))
        assert is_kept(holder)
        await other.call("suspend", "s")
        await until(lambda: not is_kept(holder))
