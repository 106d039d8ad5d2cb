"""The JSON-RPC methods, without stdio. The other test_serve modules borrow the client."""

import itertools
import json
from contextlib import asynccontextmanager

import anyio
import pytest

from acp_bridge import Bridge, Limits
from acp_bridge._rpc.server import open_server
from acp_bridge._service import sessions
from acp_bridge._session.record import Record
from tests.support import survivors, until

pytestmark = pytest.mark.anyio

STALL = {"match": "stall", "steps": [{"say": "working"}, {"do": "stall"}]}


def request(request_id, method, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


class Client:
    """`send` writes a request without yielding, so several in a row arrive as one read."""

    def __init__(self):
        self.server = None
        self.sent = []
        self.messages = []
        self.reading = anyio.Semaphore(1)
        self._ids = itertools.count(1)

    async def read(self, data):
        async with self.reading:
            self.messages += map(json.loads, data.decode("ascii").splitlines())

    def write(self, message):
        self.server.receive(json.dumps(message).encode())

    def send(self, method, session_id=None, /, **params):
        params |= {"session_id": session_id} if session_id else {}
        self.sent.append(request(next(self._ids), method, **params))
        self.write(self.sent[-1])
        return self.sent[-1]["id"]

    def replies(self):
        return {m["id"]: m for m in self.messages if isinstance(m, dict) and "method" not in m}

    def calls(self, method):
        return [m for m in self.messages if m.get("method") == method]

    def events(self, request_id):
        sent = [message["params"] for message in self.calls("event")]
        return [params["event"] for params in sent if params["request_id"] == request_id]

    async def reply(self, request_id):
        await until(lambda: request_id in self.replies())
        return self.replies()[request_id]

    async def result(self, request_id):
        reply = await self.reply(request_id)
        assert "error" not in reply, reply
        return reply["result"]

    async def kind(self, request_id):
        return (await self.reply(request_id))["error"]["data"]["kind"]

    async def call(self, method, session_id=None, **params):
        return await self.result(self.send(method, session_id, **params))

    async def question(self, method):
        await until(lambda: self.calls(method))
        return self.calls(method)[0]

    async def stalled_turn(self, session_id):
        turn = self.send("prompt", session_id, content="stall")
        await until(lambda: self.events(turn))
        return turn


@asynccontextmanager
async def connected(bridge, cwd=None, **params):
    """A client. Given a directory, it has asked for a session named "s" there."""
    client = Client()
    async with open_server(bridge, client.read) as client.server:
        if cwd:
            client.send("create_session", provider="fake", cwd=str(cwd), name="s", **params)
        yield client


async def test_choices_made_before_the_first_turn_start_nothing_and_then_run(bridge, fake, cwd):
    async with connected(bridge) as client:
        state = await client.call("create_session", provider="fake", cwd=str(cwd))
        key = state["session_id"]
        assert await client.call("has_live_session", key) is False
        change = await client.call("set_model", key, model="fake-large")
        await client.call("set_config_option", key, config_id="effort", value="high")
        assert change["status"] == "deferred" and not fake.starts

        result = await client.result(turn := client.send("prompt", key, content="hi"))
        assert await client.call("has_live_session", key) is True
        assert (await client.call("set_model", key, model="fake-small"))["status"] == "applied"
    assert (result["model"], result["stop_reason"]) == ("fake-large", "end_turn")
    assert "".join(event.get("text", "") for event in client.events(turn)) == result["text"]
    assert [(turn.model, turn.effort) for turn in fake.turns] == [("fake-large", "high")]
    assert not survivors(fake)


async def test_an_omitted_model_is_kept_and_a_null_one_is_cleared(bridge, cwd):
    async with connected(bridge, cwd, model="fake-large") as client:
        kept = await client.call("configure", "s", config_options={"effort": "high"})
        assert kept["model"] == (await client.call("fork", "s"))["model"] == "fake-large"
        assert (await client.call("fork", "s", model=None))["model"] is None
        assert (await client.call("configure", "s", model=None))["model"] is None
        assert await client.kind(client.send("set_model", "s")) == "invalid_argument"


async def test_offered_names_the_models(bridge, cwd):
    async with connected(bridge, cwd) as client:
        offer = await client.call("offered", "s")
    assert (offer["models"], offer["model"]) == (["fake-small", "fake-large"], "fake-small")


async def test_a_provider_may_be_an_object(fake, cwd):
    provider = {"name": "mine", "command": fake.command, "env": fake.env | {"EXTRA": "1"}}
    async with Bridge(persist=False) as bridge, connected(bridge) as client:
        client.send("create_session", provider=provider, cwd=str(cwd), name="s")
        await client.call("prompt", "s", content="hi")
    assert "EXTRA" in fake.starts[0].env


async def test_a_stored_session_opens_on_first_use_but_a_closed_one_does_not(bridge, cwd):
    await (stored := await bridge.create_session("fake", cwd=cwd, name="s")).close()
    async with connected(bridge) as client:
        await client.call("set_model", "s", model="fake-large")
        await client.call("close", "s")
        await client.call("close", stored.id)
        for key in ("s", stored.id):
            assert await client.kind(client.send("set_model", key, model="x")) == "session_closed"
        await client.call("open_session", id_or_name=stored.id)
        assert (await client.call("get_session", "s"))["model"] == "fake-large"
        await client.call("delete_session", "s")
        assert await client.kind(client.send("get_session", stored.id)) == "session_not_found"


async def test_a_closed_session_is_not_live_and_an_unknown_one_is_an_error(bridge, fake, cwd):
    async with connected(bridge, cwd) as client:
        client.send("start", "s")
        assert await client.call("has_live_session", "s") is True
        client.send("close", "s")
        assert await client.call("has_live_session", "s") is False
        assert await client.call("memory_usage", "s") is None
        assert not survivors(fake)
        assert await client.kind(client.send("has_live_session", "t")) == "session_not_found"


async def test_only_the_latest_closed_sessions_are_remembered(bridge, cwd, monkeypatch):
    monkeypatch.setattr(sessions, "_CLOSED_KEYS", 2)
    async with connected(bridge, cwd) as client:
        await client.call("close", "s")
        client.send("create_session", provider="fake", cwd=str(cwd), name="t")
        await client.call("close", "t")
        assert await client.kind(client.send("get_session", "t")) == "session_closed"
        assert (await client.call("get_session", "s"))["name"] == "s"


async def test_notified_snapshots_are_enough_to_resume_on_another_server(fake, cwd):
    async with Bridge(persist=False) as bridge, connected(bridge, cwd, on_change=True) as client:
        client.send("set_model", "s", model="fake-large")
        client.send("prompt", "s", content="first")
    snapshot = client.calls("snapshot_changed")[-1]["params"]["snapshot"]
    async with Bridge(persist=False) as bridge, connected(bridge) as client:
        client.send("restore_session", snapshot=snapshot)
        await client.call("prompt", "s", content="second")
    assert fake.turns[1].model == "fake-large" and "first" in str(fake.turns[1].history)
    assert not client.calls("snapshot_changed")


async def test_events_between_turns_have_no_request_id(bridge, fake, cwd):
    fake.script({"steps": [{"reply": {}}, {"wait": "go"}, {"say": "late"}]})
    async with connected(bridge, cwd) as client:
        await client.call("prompt", "s", content="hi")
        fake.release("go")
        await until(lambda: "late" in [event.get("text") for event in client.events(None)])


async def test_a_notice_tells_of_events_dropped_between_turns(fake, cwd):
    fake.script({"steps": [{"reply": {}}, {"wait": "go"}, {"say": "${n}", "count": 20}]})
    async with Bridge(limits=Limits(queued_events=5)) as bridge, connected(bridge, cwd) as client:
        await client.call("prompt", "s", content="hi")
        fake.release("go")
        await until(lambda: "19" in [event.get("text") for event in client.events(None)])
    assert any("dropped" in event.get("text", "") for event in client.events(None))


async def test_a_failed_turn_carries_the_providers_error_and_the_partial_result(bridge, fake, cwd):
    failure = {"code": -32099, "message": "No.", "data": {"why": "because"}}
    fake.script({"steps": [{"say": "half"}, {"error": failure}]})
    async with connected(bridge, cwd) as client:
        error = (await client.reply(client.send("prompt", "s", content="hi")))["error"]
    assert error["code"] == -32000 and error["data"].pop("partial")["text"] == "half"
    assert error["data"] == {
        "kind": "provider_error",
        "retryable": False,
        "prompt_sent": True,
        "code": -32099,
        "data": {"why": "because"},
    }


async def test_an_unexpected_exception_is_logged_and_not_sent(bridge, cwd, monkeypatch, caplog):
    monkeypatch.setattr(Record, "transcript", lambda self: {}["private words"])
    async with connected(bridge, cwd) as client:
        reply = await client.reply(client.send("transcript", "s"))
    assert (reply["error"]["code"], reply["error"]["data"]["kind"]) == (-32603, "internal_error")
    assert "private words" in caplog.text and "private words" not in str(reply)


async def test_what_pydantic_cannot_dump_still_arrives(bridge, fake, cwd):
    odd = {"sessionUpdate": "novel", "half": "\ud83d", "number": float("inf")}
    fake.script({"steps": [{"update": odd}, {"nest": 400}, {"say": "é\u2028"}]})
    async with connected(bridge, cwd) as client:
        result = await client.result(turn := client.send("prompt", "s", content="\ud83d"))
    unknown, nested, plain = client.events(turn)[:3]
    assert unknown["name"] == "novel" and unknown["data"]["number"] is None
    assert json.dumps(nested["meta"]).endswith(("]" * 390 + "}", "}" * 390))
    assert nested.keys() == plain.keys() and result["text"].endswith("é\u2028")


async def test_an_id_with_a_lone_surrogate_comes_back_as_it_was(bridge, cwd):
    async with connected(bridge, cwd) as client:
        client.write(request("\ud83d", "snapshot", session_id="s"))
        assert (await client.result("\ud83d"))["name"] == "s"


WRITE = {"steps": [{"say": "First."}, {"permission": "Write", "write": "notes", "content": "hi"}]}


@pytest.mark.parametrize(
    ("answer", "granted"),
    [
        ({"result": True}, True),
        ({"result": "allow_once"}, True),
        ({"result": False}, False),
        ({"error": {"code": -32601, "message": "Method not found"}}, False),
    ],
)
async def test_the_client_decides_a_permission(bridge, fake, cwd, answer, granted):
    fake.script(WRITE)
    async with connected(bridge, cwd, permissions="ask") as client:
        turn = client.send("prompt", "s", content="hi")
        question = await client.question("request_permission")
        client.write({"jsonrpc": "2.0", "id": question["id"], **answer})
    before = client.messages[: client.messages.index(question)]
    assert question["params"]["tool_call"]["title"] == "Write"
    assert before[-1]["params"]["event"]["kind"] == "tool_call"
    assert (cwd / "notes").exists() == granted != bool((await client.result(turn))["denied"])


async def test_the_end_of_input_refuses_open_and_later_questions(bridge, fake, cwd):
    fake.script(WRITE)
    async with connected(bridge, cwd, permissions="ask") as client:
        turns = [client.send("prompt", "s", content="hi") for _ in range(2)]
        await client.question("request_permission")
    assert all([(await client.result(turn))["denied"] for turn in turns])
    assert not (cwd / "notes").exists()


async def test_a_cancel_withdraws_the_question_and_a_late_answer_grants_nothing(bridge, fake, cwd):
    fake.script(WRITE)
    async with connected(bridge, cwd, permissions="ask") as client:
        client.send("prompt", "s", content="hi")
        question = await client.question("request_permission")
        await client.call("cancel", "s")
        client.write({"jsonrpc": "2.0", "id": question["id"], "result": True})
    assert client.calls("question_withdrawn")[0]["params"] == {"id": question["id"]}
    assert not (cwd / "notes").exists()


async def test_the_client_fills_in_a_form(bridge, fake, cwd):
    fake.script({"steps": [{"elicit": "Which colour?"}]})
    async with connected(bridge, cwd, on_elicitation=True) as client:
        client.send("prompt", "s", content="hi")
        question = await client.question("request_elicitation")
        client.write({"jsonrpc": "2.0", "id": question["id"], "result": {"colour": "red"}})
    assert question["params"]["message"] == "Which colour?"
    assert fake.answers[0]["result"] == {"action": "accept", "content": {"colour": "red"}}


async def test_the_end_of_input_waits_for_submitted_turns_and_refuses_their_questions(
    bridge, fake, cwd
):
    fake.script({"steps": [{"permission": "Write", "write": name} for name in ("one", "two")]})
    async with connected(bridge, cwd, permissions="ask") as client:
        turn, log = await client.call("submit", "s", content="hi"), []
        while not log or log[-1]["event"]["kind"] != "question":
            log += await client.call("follow", "s", after=len(log))
        client.send("answer", "s", question_id=log[-1]["event"]["question_id"], value=True)
        client.send("submit", "s", content="again")
        client.send("follow", "s", after=len(log), wait=3600)
    assert not client.calls("request_permission") and len(fake.turns) == 2
    assert [path.name for path in cwd.iterdir()] == ["one"]
    result = await (await bridge.open_session("s")).result(turn["turn_id"])
    assert (result.stop_reason, len(result.denied)) == ("end_turn", 1)
