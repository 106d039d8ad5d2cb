"""Requests that are written together keep their order, whichever replica they reach."""

import anyio
import pytest

from acp_bridge._api.bridge import sessions_of
from tests.asgi.support import GATED, WRITE, granted, kind_of, replicas
from tests.rpc.test_serve import request
from tests.support import until

pytestmark = pytest.mark.anyio
only_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

LARGE, DENY = ("set_model", {"model": "fake-large"}), ("open_session", {"permissions": "deny"})


async def batch(client, *calls):
    """The replies to these calls on the session `s`."""
    requests = [
        request(number, method, **{"session_id": "s"} | params)
        for number, (method, params) in enumerate(calls)
    ]
    return (await client.post("/rpc", json=requests)).json()


@pytest.mark.parametrize("turn", ["prompt", "submit"])
async def test_a_turn_passes_no_change_on_its_way_to_the_holder(store, cwd, fake, turn):
    fake.script(WRITE)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create(permissions="all")
        await holder.call("start", "s")
        effort = "set_config_option", {"config_id": "effort", "value": "high"}
        replies = await batch(
            other, effort, LARGE, DENY, ("snapshot", {}), (turn, {"content": "write"})
        )
        await other.call("result", "s", turn_id=replies[-1]["result"]["turn_id"])
    assert replies[-2]["result"]["model"] == "fake-large"
    assert (fake.turns[0].model, granted(fake)) == ("fake-large", [])


@only_sqlite
async def test_a_call_that_waits_for_the_holders_turn_keeps_the_order_and_blocks_no_cancel(
    store, cwd, fake
):
    fake.script(GATED, WRITE)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create(permissions="all")
        first = await holder.submit("gated")
        await until(lambda: fake.turns)
        with anyio.fail_after(30):
            replies = await batch(
                other, ("start", {}), DENY, ("prompt", {"content": "write"}), ("cancel", {})
            )
        assert (await other.call("result", "s", turn_id=first))["stop_reason"] == "cancelled"
    assert ([kind_of(reply) for reply in replies], granted(fake)) == ([None] * 4, [])


@only_sqlite
async def test_a_submit_behind_a_close_runs_on_the_session_that_is_opened_again(store, cwd, fake):
    async def send():
        replies.extend(await batch(client, ("close", {}), DENY, ("submit", {"content": "write"})))

    replies = []
    fake.script(GATED, WRITE)
    async with replicas(store, cwd, True) as (client,):
        await client.create(permissions="all")
        await client.submit("gated")
        await until(lambda: fake.turns)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send)
            await until(lambda: sessions_of(client.bridge).scheduler.submit_must_wait("s"))
            await client.call("has_live_session", "s")
            fake.release("go")
        await client.call("result", "s", **replies[-1]["result"])
    assert (fake.turns[-1].text, granted(fake)) == ("write", [])


@only_sqlite
@pytest.mark.parametrize("turn", ["prompt", "submit"])
async def test_a_turn_behind_a_close_at_the_holder_blocks_no_cancel(store, cwd, fake, turn):
    fake.script(GATED)
    async with replicas(store, cwd, True, True) as (holder, other):
        await holder.create()
        await holder.submit("gated")
        await until(lambda: fake.turns)
        with anyio.fail_after(30):
            replies = await batch(other, ("close", {}), (turn, {"content": "hi"}), ("cancel", {}))
    assert [kind_of(reply) for reply in replies] == [None, "session_busy", None]
    assert (replies[1]["error"]["data"]["prompt_sent"], len(fake.turns)) == (False, 1)


@only_sqlite
async def test_a_restore_that_renames_a_session_frees_its_name_in_order(store, cwd):
    async with replicas(store, cwd, True) as (client,):
        await client.create()
        renamed = await client.call("snapshot", "s") | {"name": "t"}
        requests = [
            request(1, "restore_session", snapshot=renamed, replace=True),
            request(2, "create_session", provider="fake", cwd=".", name="s"),
        ]
        replies = (await client.post("/rpc", json=requests)).json()
    assert [reply["result"]["name"] for reply in replies] == ["t", "s"]
