"""JSON-RPC over POST and WebSocket, and the limits on both."""

import json

import anyio
import pytest
from httpx2.websockets import WebSocketDisconnect

from acp_bridge.asgi import _calls
from tests.asgi.support import GATED, kind_of, served
from tests.asgi.test_access import LIST, socket_status
from tests.rpc.test_serve import request
from tests.support import until

pytestmark = pytest.mark.anyio


def first_turn(name):
    session = {"session_id": name}
    return [
        request(1, "create_session", provider="fake", cwd=".", name=name),
        request(2, "set_model", **session, model="fake-small"),
        request(3, "set_model", **session, model="fake-large"),
        request(4, "has_live_session", **session),
        request(5, "prompt", **session, content="hi"),
    ]


async def test_a_model_chosen_before_the_first_turn_is_deferred_and_then_runs(bridge, fake, cwd):
    async with served(bridge, cwd) as client:
        posted = (await client.post("/rpc", json=first_turn("a"))).json()
        async with client.websocket("/rpc") as socket:
            for message in first_turn("b"):
                await socket.send_json(message)
            heard = [await socket.receive_json()]
            while heard[-1].get("id") != 5:
                heard.append(await socket.receive_json())
    for replies in (posted, heard):
        results = {reply["id"]: reply["result"] for reply in replies if "id" in reply}
        assert (results[3]["status"], results[4]) == ("deferred", False)
        assert results[5]["text"] == "fake-large heard: hi"
    assert [turn.model for turn in fake.turns] == ["fake-large"] * 2
    events = [message["params"]["event"] for message in heard if "method" in message]
    assert "".join(e["text"] for e in events if e["kind"] == "text") == "fake-large heard: hi"


async def test_what_is_no_request_gets_the_answer_that_stdio_gives(bridge, cwd):
    async with served(bridge, cwd) as client:
        for body, kind in [(b"{", "parse_error"), (b"\xff", "parse_error"), (b"[]", None)]:
            reply = (await client.post("/rpc", content=body)).json()
            assert kind_of(reply) == (kind or "invalid_request")
        assert await client.kind("nothing") == "method_not_found"
        pretty = b"\xef\xbb\xbf" + json.dumps(LIST, indent=2).encode()
        assert (await client.post("/rpc", content=pretty)).json()["result"] == []
        notification = {"jsonrpc": "2.0", "method": "list_sessions"}
        assert (await client.post("/rpc", json=notification)).status_code == 204
        assert (await client.post("/rpc")).status_code == 400
        assert (await client.get("/rpc")).status_code == 405


@pytest.mark.parametrize("transport", ["post", "websocket"])
async def test_a_client_that_hangs_up_ends_nothing(bridge, fake, cwd, transport):
    fake.script(GATED)
    prompt = request(1, "prompt", session_id="s", content="gated")
    async with served(bridge, cwd) as client:
        await client.create()
        async with (
            await client.raw_post(prompt)
            if transport == "post"
            else client.websocket("/rpc") as socket
        ):
            if transport == "websocket":
                await socket.send_json(prompt)
            await until(lambda: fake.turns)
        assert await client.call("has_live_session", "s")
        fake.release("go")
        await client.call("prompt", "s", content="next")
        assert (await client.call("transcript", "s"))[1]["text"] == "before after"
    assert len(fake.starts) == 1


async def test_a_websocket_that_is_not_read_lets_go_of_its_turn(bridge, fake, cwd, monkeypatch):
    monkeypatch.setattr(_calls, "_UNREAD_SECONDS", 0.1)
    fake.script({"match": "flood", "steps": [{"think": "x" * 100_000, "count": 200}]})
    async with served(bridge, cwd) as client:
        await client.create()
        head = "GET /rpc HTTP/1.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        head += "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="
        async with await client.raw(head) as stream:
            assert b" 101 " in await stream.receive()
            text = json.dumps(request(1, "prompt", session_id="s", content="flood")).encode()
            await stream.send(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text)
            await until(lambda: fake.turns)
            assert (await client.call("prompt", "s", content="next"))["text"].endswith("next")


async def test_a_large_request_is_refused_before_it_is_read(bridge, cwd):
    async def endless():
        for _ in range(3):
            yield b" " * 500

    async with served(bridge, cwd, max_body=1000) as client:
        fits = json.dumps(LIST).ljust(1000)
        assert (await client.post("/rpc", content=fits)).status_code == 200
        assert (await client.post("/rpc", content=endless())).status_code == 413
        async with await client.raw("POST /rpc HTTP/1.1\r\nContent-Length: 1001") as stream:
            assert b" 413 " in await stream.receive()
        async with client.websocket("/rpc") as socket:
            await socket.send_text(fits + " ")
            with pytest.raises(WebSocketDisconnect) as closed:
                await socket.receive_text()
        assert closed.value.code == 1009


async def test_a_client_that_sends_all_of_a_large_body_still_hears_the_refusal(bridge, cwd):
    body = bytes(20 * 2**20)
    async with served(bridge, cwd, max_body=2**20) as client:
        assert (await client.post("/rpc", content=body)).status_code == 413
        stranger = await client.post("/rpc", content=body, headers={"authorization": ""})
        assert stranger.status_code == 401


async def test_a_body_that_does_not_come_is_given_up_on(bridge, cwd, monkeypatch):
    monkeypatch.setattr(_calls, "_BODY_SECONDS", 0.05)
    async with (
        served(bridge, cwd) as client,
        await client.raw("POST /rpc HTTP/1.1\r\nContent-Length: 10", b"{") as stream,
    ):
        assert b" 408 " in await stream.receive()


async def test_connections_beyond_the_limit_are_refused_until_one_ends(bridge, cwd):
    async with served(bridge, cwd, max_connections=2) as client:
        async with client.websocket("/rpc"), client.websocket("/rpc"):
            refusal = await client.post("/rpc", json=LIST)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert refusal.json()["error"]["kind"] == "limit_exceeded"
            assert await socket_status(client) == 503
        await client.app.until_idle()
        assert await client.call("list_sessions") == []


async def test_waiting_requests_are_limited_over_all_clients_but_cancel_passes(bridge, fake, cwd):
    fake.script(GATED)
    prompts = [request(n, "prompt", session_id="s", content="gated") for n in (1, 2)]
    async with served(bridge, cwd, max_waiting=2) as client, anyio.create_task_group() as tasks:
        await client.create()
        tasks.start_soon(lambda: client.post("/rpc", json=prompts))
        await until(lambda: fake.turns)
        error = (await client.reply("list_sessions"))["error"]["data"]
        assert (error["kind"], error["retryable"]) == ("limit_exceeded", True)
        await client.call("cancel", "s")
        fake.release("go")
        await client.app.until_idle()
        assert len(await client.call("list_sessions")) == 1
        assert kind_of((await client.post("/rpc", json=[LIST] * 3)).json()) == "limit_exceeded"
