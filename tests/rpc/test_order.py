"""Requests that are written without waiting for the earlier ones' replies."""

import random

import anyio
import pytest

from acp_bridge import Bridge
from tests.rpc.test_serve import STALL, connected
from tests.support import survivors, until

pytestmark = pytest.mark.anyio


async def test_a_whole_conversation_written_at_once_runs_in_order(bridge, fake, cwd):
    async with connected(bridge, cwd) as client:
        live = client.send("has_live_session", "s")
        client.send("set_model", "s", model="fake-large")
        state = client.send("get_session", "s")
        turns = [client.send("prompt", "s", content=f"turn {n}") for n in range(5)]
        client.send("close", "s")
        late = client.send("set_model", "s", model="fake-small")
    assert await client.result(live) is False
    assert (await client.result(state))["model"] == "fake-large"
    assert [(t.model, t.text) for t in fake.turns] == [
        ("fake-large", f"turn {n}") for n in range(5)
    ]
    assert {(await client.result(turn))["stop_reason"] for turn in turns} == {"end_turn"}
    assert await client.kind(late) == "session_closed"


async def test_a_name_and_an_id_share_one_order_before_the_session_is_open(bridge, cwd):
    await (stored := await bridge.create_session("fake", cwd=cwd, name="s")).close()
    async with connected(bridge) as client:
        reads = []
        for n in range(20):
            writer, reader = ("s", stored.id) if n % 3 else (stored.id, "s")
            client.send("set_model", writer, model=f"model-{n}")
            reads.append(client.send("snapshot", reader))
    assert [(await client.result(read))["model"] for read in reads] == [
        f"model-{n}" for n in range(20)
    ]


async def test_a_name_can_be_closed_opened_deleted_and_made_again_at_once(bridge, fake, cwd):
    async with connected(bridge, cwd, model="fake-large") as client:
        client.send("close", "s")
        client.send("open_session", "s")
        client.send("prompt", "s", content="old")
        client.send("delete_session", "s")
        client.send("create_session", provider="fake", cwd=str(cwd), name="s")
        client.send("prompt", "s", content="new")
    assert not [reply for reply in client.replies().values() if "error" in reply]
    assert [(t.model, t.text) for t in fake.turns] == [("fake-large", "old"), ("fake-small", "new")]


def random_request(rng, cwd):
    key, other = rng.choices("abc", k=2)
    return rng.choice(
        [
            ("create_session", {"provider": "fake", "cwd": str(cwd), "name": key}),
            ("set_model", {"session_id": key, "model": f"model-{rng.random()}"}),
            ("switch_provider", {"session_id": key, "provider": "fake"}),
            ("fork", {"session_id": key, "name": other}),
            ("get_session", {"session_id": key}),
            (rng.choice(["close", "open_session", "delete_session"]), {"session_id": key}),
        ]
    )


@pytest.mark.parametrize("seed", range(5))
async def test_requests_written_at_once_come_out_as_if_each_were_awaited(cwd, seed):
    async def outcomes(one_by_one):
        rng = random.Random(seed)
        async with Bridge(persist=False) as bridge, connected(bridge) as client:
            for method, params in (random_request(rng, cwd) for _ in range(60)):
                sent = client.send(method, **params)
                if one_by_one:
                    await client.reply(sent)
        return {
            sent: reply["error"]["data"]["kind"]
            if "error" in reply
            else (reply["result"] or {}).get("model")
            for sent, reply in client.replies().items()
        }

    assert await outcomes(one_by_one=False) == await outcomes(one_by_one=True)


async def test_the_list_shows_earlier_changes(bridge, cwd):
    async with connected(bridge, cwd) as client:
        client.send("set_model", "s", model="fake-large")
        client.send("fork", "s", name="copy")
        listed = await client.call("list_sessions")
    assert [(s["name"], s["model"]) for s in listed] == [
        ("s", "fake-large"),
        ("copy", "fake-large"),
    ]


async def test_status_a_change_and_cancel_answer_during_a_turn(bridge, fake, cwd):
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        turn = await client.stalled_turn("s")
        client.send("prompt", "s", content="next")
        assert await client.call("has_live_session", "s") is True
        assert (await client.call("set_model", "s", model="fake-large"))["status"] == "deferred"
        assert await client.call("memory_usage", "s") > 0
        await client.call("cancel", "s")
    assert (await client.result(turn))["stop_reason"] == "cancelled"
    assert [turn.model for turn in fake.turns] == ["fake-small", "fake-large"]


@pytest.mark.parametrize("live", [False, True])
async def test_a_cancel_right_behind_a_prompt_cancels_that_prompt_alone(bridge, fake, cwd, live):
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        if live:
            await client.call("start", "s")
        client.send("set_model", "s", model="fake-large")
        turns = []
        for _ in range(3):
            turns.append(client.send("prompt", "s", content="stall"))
            client.send("cancel", "s")
        turns.append(client.send("prompt", "s", content="hi"))
    reasons = [(await client.result(turn))["stop_reason"] for turn in turns]
    assert reasons == ["cancelled"] * 3 + ["end_turn"]


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("switch_provider", {"provider": "fake"}),
        ("fork", {}),
        ("fork", {"name": "copy"}),
        ("suspend", {}),
        ("close", {}),
        ("delete_session", {}),
    ],
)
async def test_what_waits_for_a_turn_blocks_no_status_or_cancel(bridge, fake, cwd, method, params):
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        await client.stalled_turn("s")
        waiting = client.send(method, "s", **params)
        assert await client.call("has_live_session", "s") is True
        assert len(await client.call("list_sessions")) == 1
        assert waiting not in client.replies()
        await client.call("cancel", "s")
        await client.result(waiting)


async def test_a_fork_that_wants_a_taken_name_does_not_block_that_session(bridge, fake, cwd):
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        client.send("create_session", provider="fake", cwd=str(cwd), name="t")
        await client.stalled_turn("s")
        await client.stalled_turn("t")
        forks = [client.send("fork", "s", name=name) for name in ("t", "s")]
        await client.call("cancel", "t")
        await client.call("cancel", "s")
    assert [await client.kind(fork) for fork in forks] == ["session_exists"] * 2


async def test_a_change_does_not_overtake_a_waiting_fork_or_switch(bridge, fake, cwd):
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        await client.stalled_turn("s")
        client.send("fork", "s", name="copy")
        client.send("prompt", "copy", content="copy")
        client.send("switch_provider", "s", provider="fake", history=False)
        client.send("set_model", "s", model="fake-large")
        client.send("prompt", "s", content="source")
        client.send("cancel", "s")
    ran = {turn.text: turn.model for turn in fake.turns}
    assert (ran["copy"], ran["source"]) == ("fake-small", "fake-large")


async def test_close_with_interrupt_fails_running_and_waiting_requests(bridge, fake, cwd):
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        earlier = [await client.stalled_turn("s"), client.send("prompt", "s", content="next")]
        earlier.append(client.send("switch_provider", "s", provider="fake"))
        await client.call("close", "s", interrupt=True)
        assert not survivors(fake)
    assert [await client.kind(request) for request in earlier] == ["session_closed"] * 3
    assert len(fake.turns) == 1


async def test_each_turns_events_come_whole_before_its_result(bridge, fake, cwd):
    fake.script({"steps": [{"say": "${n}", "count": 3000}]})
    async with connected(bridge, cwd) as client:
        turns = [client.send("prompt", "s", content="go") for _ in range(3)]
    owners = [message.get("id") or message["params"]["request_id"] for message in client.messages]
    assert [o for o in owners if o in turns] == sorted(o for o in owners if o in turns)
    for turn in turns:
        texts = [event["text"] for event in client.events(turn) if event["kind"] == "text"]
        assert texts == [str(n) for n in range(3000)]
        last = len(owners) - 1 - owners[::-1].index(turn)
        assert "result" in client.messages[last]


@pytest.mark.slow
async def test_a_client_that_does_not_read_holds_the_provider_back_and_can_cancel(
    bridge, fake, cwd
):
    flood = {"say": "x", "repeat": 1000, "count": 20_000}
    fake.script({"steps": [{"touch": "begun"}, flood, {"touch": "done"}, {"do": "stall"}]})
    async with connected(bridge, cwd) as client:
        async with client.reading:
            turn = client.send("prompt", "s", content="go")
            await until(lambda: fake.reached("begun"))
            await anyio.sleep(1)  # long enough for the flood to pass, were it let through
            assert not fake.reached("done")
            client.send("set_model", "s", model="fake-large")
            client.send("cancel", "s")
            await until(lambda: fake.requests("session/cancel"))
            assert (await bridge.list_sessions())[0].model == "fake-large"
        assert (await client.result(turn))["stop_reason"] == "cancelled"


async def test_requests_past_the_limit_are_refused_and_cancel_is_not(
    bridge, fake, cwd, monkeypatch
):
    monkeypatch.setattr("acp_bridge._rpc.connection._WAITING_BYTES", 100_000)
    fake.script(STALL)
    async with connected(bridge, cwd) as client:
        turn = await client.stalled_turn("s")
        queued = [client.send("prompt", "s", content="x" * 40_000) for _ in range(4)]
        assert await client.kind(queued[-1]) == "limit_exceeded"
        await client.call("cancel", "s")
        assert (await client.result(turn))["stop_reason"] == "cancelled"
        await client.result(queued[-2])


async def test_large_replies_do_not_pile_up_for_a_client_that_does_not_read(
    bridge, cwd, monkeypatch
):
    monkeypatch.setattr("acp_bridge._rpc.server._UNREAD_BYTES", 500_000)
    async with connected(bridge, cwd) as client:
        await client.call("prompt", "s", content="x" * 100_000)
        async with client.reading:
            reads = [client.send("transcript", "s") for _ in range(30)]
            client.send("set_model", "s", model="fake-large")
            session = await bridge.open_session("s")
            await until(lambda: session.model == "fake-large")
        assert len(await client.result(reads[0])) == 2
        assert await client.kind(reads[-1]) == "limit_exceeded"
