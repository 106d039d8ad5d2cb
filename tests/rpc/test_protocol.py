"""JSON-RPC itself: bad lines, bad params, batches and the OpenRPC document."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from tests.rpc.test_serve import connected, request
from tests.support import ROOT

pytestmark = pytest.mark.anyio

LIST = json.dumps(request("ok", "list_sessions")).encode()
SECRET = "sk-very-secret-0123456789"


def listing_with(member):
    return b'{"jsonrpc":"2.0","method":"list_sessions",%b}' % member


@pytest.mark.parametrize(
    ("line", "code", "kind"),
    [
        (b"hello", -32700, "parse_error"),
        (b'"\xff"', -32700, "parse_error"),
        (LIST.decode().encode("utf-16"), -32700, "parse_error"),
        (LIST[:-1], -32700, "parse_error"),
        (listing_with(b'"id":NaN'), -32700, "parse_error"),
        (listing_with(b'"id":1e999'), -32700, "parse_error"),
        (listing_with(b'"id":' + b"9" * 5000), -32700, "parse_error"),
        (b"[" * 201 + b"]" * 201, -32600, "limit_exceeded"),
        (b"[" * 100_000, -32600, "limit_exceeded"),
        (None, -32600, "limit_exceeded"),
        (b"[]", -32600, "invalid_request"),
        (b"null", -32600, "invalid_request"),
        (b'{"method":"list_sessions"}', -32600, "invalid_request"),
        (listing_with(b'"id":true'), -32600, "invalid_request"),
        (listing_with(b'"params":3'), -32600, "invalid_request"),
        (listing_with(b'"id":null,"params":[1]'), -32602, "invalid_argument"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
async def test_a_bad_line_gets_an_error_and_the_next_is_served(bridge, line, code, kind):
    async with connected(bridge) as client:
        client.server.receive(line)
        client.server.receive(LIST)
    bad, good = client.messages
    assert (bad["id"], bad["error"]["code"], bad["error"]["data"]["kind"]) == (None, code, kind)
    assert good == {"jsonrpc": "2.0", "id": "ok", "result": []}


async def test_blank_lines_notifications_and_stray_responses_get_no_reply(bridge):
    async with connected(bridge) as client:
        for line in (b"", b" \r", b"\xef\xbb\xbf", b"\xef\xbb\xbf" + LIST + b"\r"):
            client.server.receive(line)
        client.write({"jsonrpc": "2.0", "method": "no_such_method"})
        client.write([{"jsonrpc": "2.0", "method": "list_sessions"}])
        client.write({"jsonrpc": "2.0", "id": "question-1", "result": True})
        client.write([{"jsonrpc": "2.0", "id": [], "error": {}}])
    assert client.messages == [{"jsonrpc": "2.0", "id": "ok", "result": []}]


async def test_a_batch_runs_in_order_and_one_bad_member_spoils_no_other(bridge, cwd):
    change = request(0, "set_model", session_id="s", model="fake-large")
    del change["id"]
    batch = [
        request(1, "create_session", provider="fake", cwd=str(cwd), name="s"),
        change,
        [request(9, "list_sessions")],
        {"id": 2},
        request(3, "get_session", session_id="s"),
        {"jsonrpc": "2.0", "id": "question-1", "result": True},
    ]
    async with connected(bridge) as client:
        client.write(batch)
    [replies] = client.messages
    codes = [(reply["id"], reply.get("error", {}).get("code")) for reply in replies]
    assert codes == [(1, None), (None, -32600), (2, -32600), (3, None)]
    assert replies[-1]["result"]["model"] == "fake-large"


async def test_a_mistyped_method_is_named_with_the_nearest(bridge):
    async with connected(bridge) as client:
        error = (await client.reply(client.send("setModel")))["error"]
    assert (error["code"], error["data"]["kind"]) == (-32601, "method_not_found")
    assert 'Did you mean "set_model"?' in error["message"]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"modle": SECRET}, '"modle". Did you mean "model"?'),
        ({"self": SECRET}, 'no field "self"'),
        ({"provider": {"name": "fake", "evn": {"KEY": SECRET}}}, '"evn". Did you mean "env"?'),
        ({"provider": {"name": "fake", "timeouts": {"strat": 1}}}, 'Did you mean "start"?'),
        ({"provider": {"name": "fake", "env": {"KEY": [SECRET]}}}, "env.KEY"),
        ({"provider": {"name": "fake", "base_url": SECRET}}, "base_url"),
        ({"provider": {"name": "fake", "around_process": SECRET}}, "around_process"),
        ({"provider": [SECRET]}, "provider"),
        ({"permissions": SECRET}, "'ask'"),
        ({"config_options": {"effort": [SECRET]}}, '"effort"'),
        ({"keep_transcript": "no"}, "keep_transcript"),
        ({"model": " "}, "blank"),
        ({"name": "\ud83d"}, "name"),
    ],
)
async def test_bad_params_are_explained_without_their_values(bridge, cwd, params, words):
    async with connected(bridge) as client:
        sent = client.send("create_session", **{"provider": "fake", "cwd": str(cwd)} | params)
        error = (await client.reply(sent))["error"]
        assert await client.call("list_sessions") == []
    assert (error["code"], error["data"]["kind"]) == (-32602, "invalid_argument")
    assert words in error["message"] and SECRET not in str(error)


def check(document, schema, value):
    Draft202012Validator(schema | {"components": document["components"]}).validate(value)


async def test_every_reference_in_the_document_resolves_and_the_manual_has_every_method(bridge):
    async with connected(bridge) as client:
        document = await client.call("rpc.discover")
    schemas = document["components"]["schemas"]
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(document)))
    assert references == {f"#/components/schemas/{name}" for name in schemas}
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    manual = (ROOT / "docs/reference/json-rpc.md").read_text()
    names = [method["name"] for method in document["methods"]] + [*document["x-client-methods"]]
    assert [name for name in names if f"`{name}`" not in manual] == []
    described = {
        method["name"]: {each["name"]: bool(each.get("required")) for each in method["params"]}
        for method in document["methods"]
    }
    assert parameters_in(manual) | {"rpc.discover": {}} == described


def parameters_in(manual):
    """Whether each parameter is required, by method, as the manual's two tables have it."""
    methods = manual.partition("## Methods")[2].partition("\n## ")[0]
    methods = methods.replace("hooks |", "`permissions`, `on_change`, `on_elicitation` |")
    tables, found = methods.split("The rest also require `session_id`"), {}
    for table, implied in zip(tables, ([], ["session_id"]), strict=True):
        for row in re.findall(r"^\| `.*", table, re.MULTILINE):
            names, needed, optional = (re.findall(r"\w+", cell) for cell in row.split("|")[1:4])
            stated = dict.fromkeys([*implied, *needed], True) | dict.fromkeys(optional, False)
            found |= dict.fromkeys(names, stated)
    return found


async def test_real_traffic_of_every_method_fits_the_document(bridge, fake, cwd):
    steps = [{"think": "Hm."}, {"plan": ["Go"]}, {"warn": "Mind."}, {"permission": "Write"}]
    fake.script({"steps": [*steps, {"elicit": "Who?"}, {"update": {"sessionUpdate": "novel"}}]})
    provider = {"name": "fake", "command": fake.command, "env": fake.env, "timeouts": {"stop": 1}}
    image = {"type": "image", "data": "aGk=", "mime_type": "image/png"}
    hooks = {"permissions": "ask", "on_change": True, "on_elicitation": True}
    async with connected(bridge, cwd, checkpoints=True, **hooks) as client:
        document = await client.call("rpc.discover")
        client.send("set_model", "s", model=None)
        client.send("set_config_option", "s", config_id="verbose", value=True)
        client.send("configure", "s", config_options={"effort": "high", "mode": None})
        client.send("start", "s")
        client.send("prompt", "s", content=["Look", {"type": "text", "text": "here"}, image])
        question = await client.question("request_permission")
        client.write({"jsonrpc": "2.0", "id": question["id"], "result": False})
        await client.question("request_elicitation")
        for method in ("has_live_session", "get_session", "memory_usage", "offered", "cancel"):
            client.send(method, "s")
        client.send("steer", "s", content="Also")
        client.send("provider_sessions", provider="fake")
        turn, log = await client.call("submit", "s", content="Again", key="k"), []
        for value in (False, None):
            while not log or log[-1]["event"]["kind"] != "question":
                log += await client.call("follow", "s", after=len(log))
            asked = log[-1]["event"]["question_id"]
            await client.call("answer", "s", question_id=asked, value=value)
            log += await client.call("follow", "s", after=len(log))
        await client.call("result", "s", **turn)
        await client.call("follow", "s", after=len(log), wait=0)
        await client.call("ask", "s", content="Aside")
        [first] = await client.call("history", "s", limit=1)
        await client.call("diff", "s", turn_id=first["id"])
        await client.call("rewind", "s", turn_id=first["id"], files=True)
        await client.call("follow", "s", after=len(log), wait=0)
        client.send("import_session", data=await client.call("export", "s"), replace=True)
        client.send("suspend", "s")
        client.send("switch_provider", "s", provider=provider, history=False)
        client.send("fork", "s", name="copy")
        snapshot, said = await client.call("snapshot", "s"), await client.call("transcript", "s")
        client.send("restore_session", snapshot=snapshot, transcript=said, replace=True)
        for method in ("close", "open_session", "delete_session"):
            client.send(method, "s")
        client.send("list_sessions")
        refused = await client.reply(client.send("get_session", "nobody"))
        client.sent.pop()

    methods = {method["name"]: method for method in document["methods"]}
    assert {sent["method"] for sent in client.sent} == methods.keys()
    for sent in client.sent:
        method = methods[sent["method"]]
        schema = {
            "properties": {param["name"]: param["schema"] for param in method["params"]},
            "required": [param["name"] for param in method["params"] if param["required"]],
            "additionalProperties": False,
        }
        check(document, schema, sent["params"])
        check(document, method["result"]["schema"], await client.result(sent["id"]))
    for name, schema in document["x-client-methods"].items():
        assert client.calls(name), name
        for message in client.calls(name):
            check(document, schema, message["params"])
    check(document, document["x-error-data"], refused["error"]["data"])
