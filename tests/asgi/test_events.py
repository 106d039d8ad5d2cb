"""Submitted turns, their log and their questions, over HTTP."""

import json
import random
import shutil
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest
import uvicorn
from anyio.abc import SocketAttribute
from httpx2.websockets import WebSocketDisconnect
from starlette.applications import Starlette
from starlette.routing import Mount

from acp_bridge import Bridge, Limits
from acp_bridge._providers.install import installed
from acp_bridge.asgi import _events, create_app
from conformance.versions import CACHE, EVENTSOURCE
from tests.asgi.browser import missing
from tests.asgi.support import GATED, TOKEN, WRITE, Client, command, kind_of, served
from tests.asgi.test_access import socket_status, stream_status
from tests.rpc.test_serve import request
from tests.support import provider_for, survivors, until

pytestmark = pytest.mark.anyio

COUNTING = {"steps": [{"say": "é\n${n}", "count": 20}, {"delay": 0.03}] * 10}


def text_of(entries):
    return "".join(e["event"]["text"] for e in entries if e["event"]["kind"] == "text")


@asynccontextmanager
async def cutting_proxy(port, budgets):
    """Passes on as many bytes of each reply as `budgets` says. Yields its URL and the requests."""
    requests = []

    async def relay(client):
        async with client, await anyio.connect_tcp("127.0.0.1", port) as server:
            with suppress(anyio.BrokenResourceError, anyio.EndOfStream):
                requests.append(head := await client.receive())
                await server.send(head)
                left = next(budgets)
                while left > 0:
                    await client.send(data := await server.receive(left))
                    left -= len(data)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, relay)
        yield f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}", requests
        tasks.cancel_scope.cancel()


async def test_a_reader_that_is_cut_off_and_one_that_joins_late_get_the_same(bridge, fake, cwd):
    fake.script(COUNTING)
    chance, cut_off, connections = random.Random(7), [], 0
    async with served(bridge, cwd) as client:
        await client.create()
        turn = await client.submit("count")
        while not cut_off or cut_off[-1]["event"]["kind"] != "turn_ended":
            # The last entry has the whole text, so the cuts come later and later.
            data, connections = b"", connections + 1
            budget = chance.randrange(400 * connections)
            headers = {"last-event-id": str(cut_off[-1]["seq"])} if cut_off else {}
            async with client.stream("GET", "/sessions/s/events?after=0", headers=headers) as reply:
                async for piece in reply.aiter_bytes():
                    data += piece
                    if len(data) >= budget or (b"turn_ended" in data and data.endswith(b"\n\n")):
                        break
            whole = data[:budget].rpartition(b"\n\n")[0].splitlines()
            cut_off += [json.loads(line[6:]) for line in whole if line.startswith(b"data: ")]
        late, result = await client.entries(), await client.call("result", "s", turn_id=turn)
        assert await client.entries(params={"after": 150}) == late[150:]
        assert await client.call("follow", "s", after=150) == late[150:]
    assert cut_off == late and connections > 5
    assert [entry["seq"] for entry in late] == list(range(1, len(late) + 1))
    assert text_of(late) == "".join(f"é\n{n}" for n in range(20)) * 10
    assert late[-1]["event"]["result"] == result and late[-1]["turn_id"] == turn


@pytest.mark.slow
async def test_npms_eventsource_resumes_by_itself(bridge, fake, cwd):
    if not (node := shutil.which("node")) or not (package := installed(EVENTSOURCE, CACHE)):
        missing("Node or eventsource is missing: run `python -m conformance.install`.")
    fake.script(COUNTING)
    async with (
        served(bridge, cwd) as client,
        cutting_proxy(client.base_url.port, iter([3001, 7003, 10**9])) as (url, requests),
    ):
        await client.create()
        await client.submit("count")
        ticket = (await client.post("/tickets", json={"session_id": "s"})).json()["ticket"]
        script = Path(__file__).with_name("reader.mjs")
        read = await anyio.run_process(
            [node, script, package, f"{url}/sessions/s/events?ticket={ticket}"], env={}
        )
        assert list(map(json.loads, read.stdout.splitlines())) == await client.entries()
    assert [b"last-event-id" in head.lower() for head in requests] == [False, True, True]


async def test_a_ticket_for_one_session_opens_only_its_stream(bridge, cwd):
    async with served(bridge, cwd) as owner, Client(owner.url, None) as browser:
        await owner.create("a/b é")
        await owner.create()
        narrow = (await owner.post("/tickets", json={"session_id": "a/b é"})).json()
        wide = (await owner.post("/tickets")).json()
        assert await stream_status(browser, "a%2Fb é", params=narrow) == 200
        assert await stream_status(browser, params=narrow) == 401
        assert await socket_status(browser, params=narrow) == 401
        assert await stream_status(browser, params=wide) == 200


async def test_a_stream_that_cannot_start_has_a_status_that_says_why(fake, cwd, tmp_path):
    fake.script(COUNTING)
    async with (
        Bridge(providers=[provider_for(fake)], limits=Limits(log_bytes=2000)) as bridge,
        served(bridge, cwd) as client,
    ):
        await bridge.create_session("fake", cwd=tmp_path, name="outside")
        await client.create(keep_transcript=False)
        assert (await client.head("/sessions/s/events")).status_code == 200
        assert await stream_status(client, "nobody") == 404
        assert await stream_status(client, "outside") == 403
        for after in ("x", "-1", "1", "9" * 5000):
            assert await stream_status(client, params={"after": after}) == 400
        await client.call("result", "s", turn_id=await client.submit("count"))
        behind = await client.get("/sessions/s/events")
        assert behind.status_code == 410
        assert await client.entries(params=behind.json()["error"]["data"])
        assert await client.kind("follow", "s") == "limit_exceeded"
        await client.call("close", "s")
        assert await stream_status(client) == 409


async def test_a_quiet_stream_is_kept_alive_and_ends_with_its_session(bridge, cwd, monkeypatch):
    monkeypatch.setattr(_events, "_KEEP_ALIVE_SECONDS", 0.01)
    async with served(bridge, cwd) as client:
        await client.create()
        async with client.stream("GET", "/sessions/s/events") as reply:
            lines = set()
            async for line in reply.aiter_lines():
                if line == ":" and line not in lines:
                    await client.call("delete_session", "s")
                lines.add(line)
    assert lines == {"retry: 1000", ":", ""}


async def test_a_reader_that_never_reads_holds_back_no_one(bridge, fake, cwd):
    fake.script({"steps": [{"think": "x" * 100_000, "count": 120}]})
    async with served(bridge, cwd) as client:
        await client.create()
        async with await client.raw("GET /sessions/s/events HTTP/1.1") as stream:
            assert b" 200 " in await stream.receive()
            result = await client.call("result", "s", turn_id=await client.submit("flood"))
    assert result["stop_reason"] == "end_turn"


async def test_those_who_hang_up_while_they_wait_give_back_their_places(bridge, fake, cwd):
    fake.script(GATED)
    async with served(bridge, cwd) as client:
        await client.create()
        turn = await client.submit("gated")
        seen = await client.entries(until="text")
        waits = [
            request(1, "result", session_id="s", turn_id=turn),
            request(2, "follow", session_id="s", after=len(seen), wait=300),
        ]
        async with await client.raw_post(waits), client.websocket("/rpc") as socket:
            await socket.send_json(waits)
            assert await client.call("follow", "s", after=len(seen), wait=0.05) == []
        await client.app.until_idle()
        fake.release("go")
        assert (await client.call("result", "s", turn_id=turn))["text"] == "before after"


@pytest.mark.parametrize("method", ["submit", "prompt"])
async def test_one_clients_question_is_answered_by_another(bridge, fake, cwd, method):
    fake.script(WRITE)
    async with served(bridge, cwd, allow_writes=True) as client:
        await client.create(permissions="ask")
        async with client.websocket("/rpc") as socket:
            await socket.send_json(request(1, method, session_id="s", content="write"))
            question = (await client.entries(until="question"))[-1]["event"]["question_id"]
        await client.call("answer", "s", question_id=question, value=True)
        assert await client.kind("answer", "s", question_id=question, value=False)
        await client.call("suspend", "s")
    assert (cwd / "out.txt").exists()


async def test_a_form_is_a_question_in_the_log(bridge, fake, cwd):
    fake.script({"steps": [{"elicit": "Who?"}]})
    async with served(bridge, cwd) as client:
        await client.create(on_elicitation=True)
        turn = await client.submit("hi")
        question = (await client.entries(until="question"))[-1]["event"]["question_id"]
        await client.call("answer", "s", question_id=question, value={"name": "Ada"})
        await client.call("result", "s", turn_id=turn)
    assert fake.answers[-1]["result"] == {"action": "accept", "content": {"name": "Ada"}}


@pytest.mark.parametrize("place", ["here", "on another host"])
async def test_an_answer_that_gives_more_than_read_is_refused(bridge, fake, cwd, place):
    fake.script({"steps": [{"permission": "Look", "kind": "read"}, *WRITE["steps"]]})
    session = await bridge.create_session("fake", cwd=cwd, name="s", permissions="ask")
    turn = await session.submit("hi")
    async with (
        Bridge(providers=[provider_for(fake)]) as other,
        served(bridge if place == "here" else other, cwd) as client,
    ):
        look = (await client.entries(until="question"))[-1]
        asked = {"question_id": look["event"]["question_id"]}
        assert await client.kind("answer", "s", **asked, value="allow_always") == "forbidden"
        await client.call("answer", "s", **asked, value=True)
        write = (await client.entries(until="question", params={"after": look["seq"]}))[-1]["event"]
        asked = {"question_id": write["question_id"]}
        grants = [
            o[key] for o in write["options"] if "allow" in o["kind"] for key in ("id", "kind")
        ]
        for value in (True, *grants):
            assert await client.kind("answer", "s", **asked, value=value) == "forbidden"
        for value in (1, {"x": 1}, [True]):
            assert await client.kind("answer", "s", **asked, value=value) == "invalid_argument"
        await client.call("answer", "s", **asked, value=False)
        assert len((await client.call("result", "s", turn_id=turn))["denied"]) == 1
    assert not (cwd / "out.txt").exists()


@pytest.mark.slow
async def test_a_repeated_submit_runs_once_and_its_result_survives_a_kill(fake, cwd):
    fake.script(GATED)
    async with command(cwd) as client:
        await client.create()
        assert (await client.call("set_model", "s", model="fake-large"))["status"] == "deferred"
        [turn] = set(await anyio.gather(*(client.submit("one", key="k") for _ in range(3))))
        result, log = await client.call("result", "s", turn_id=turn), await client.entries()
        lost = await client.submit("gated")
        await client.entries(until="text", params={"after": len(log)})
        client.process.kill()
        await client.process.wait()
    await until(lambda: not survivors(fake))
    async with command(cwd) as client:
        assert await client.submit("one", key="k") == turn
        assert await client.call("result", "s", turn_id=turn) == result
        assert await client.entries() == log
        error = (await client.reply("result", "s", turn_id=lost))["error"]["data"]
    assert (error["kind"], error["prompt_sent"]) == ("turn_lost", True)
    assert (result["text"], error["partial"]["text"]) == ("fake-large heard: one", "before ")
    assert [turn.text for turn in fake.turns] == ["one", "gated"]


@pytest.mark.slow
async def test_sigterm_drains_turns_and_their_questions_and_refuses_new_ones(fake, cwd):
    fake.script(WRITE)
    async with command(cwd, "--allow-writes", "--drain-seconds", "100") as client:
        await client.create(permissions="ask")
        await client.submit("write")
        queued = await client.submit("next")
        question = (await client.entries(until="question"))[-1]["event"]["question_id"]
        async with client.sse("/sessions/s/events") as events, client.websocket("/rpc") as socket:
            client.process.send_signal(signal.SIGTERM)
            assert (await client.stderr.receive_until(b"\n", 1000)).startswith(b"Stopping")
            assert (await client.get("/health")).status_code == 503
            refusal = await client.reply("submit", "s", content="late")
            assert (kind_of(refusal), refusal["error"]["data"]["retryable"]) == (
                "session_busy",
                True,
            )
            await socket.send_json(request(1, "result", session_id="s", turn_id=queued))
            await client.call("answer", "s", question_id=question, value=True)
            last = [json.loads(event.data) async for event in events if event.data][-1]
            assert (await socket.receive_json())["result"] == last["event"]["result"]
            with pytest.raises(WebSocketDisconnect) as closed:
                await socket.receive_json()
        assert (closed.value.code, await client.process.wait()) == (1012, 0)
    assert [turn.text for turn in fake.turns] == ["write", "next"]
    assert (cwd / "out.txt").exists() and not survivors(fake)


async def test_the_app_is_mounted_in_a_service_on_uvicorn(fake, cwd):
    bridge = Bridge(providers=[provider_for(fake)])

    @asynccontextmanager
    async def lifespan(app):
        async with bridge:
            yield

    agents = create_app(bridge, roots=[cwd], token=TOKEN)
    host = Starlette(routes=[Mount("/agents", agents)], lifespan=lifespan)
    server = uvicorn.Server(uvicorn.Config(host, port=0, ws="wsproto", log_config=None))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve)
        await until(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        async with Client(f"http://127.0.0.1:{port}/agents") as client:
            await client.create()
            async with client.websocket("/rpc") as socket:
                await socket.send_json(request(1, "submit", session_id="s", content="hi"))
                turn = (await socket.receive_json())["result"]["turn_id"]
            entries = await client.entries()
            assert await socket_status(client, headers={"authorization": ""}) == 401
        assert await agents.drain()
        server.should_exit = True
    assert (text_of(entries), entries[-1]["turn_id"]) == ("fake-small heard: hi", turn)
