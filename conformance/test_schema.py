"""Every message that the bridge sends is valid by the official schema."""

import re
from pathlib import Path

import anyio
import pytest

import acp_bridge
from acp_bridge import Bridge, Image, McpServer, Provider, Resource
from acp_bridge.testing._trial import read_trace
from conformance.schema import Schema
from conformance.table import FAKES, PAGE
from conformance.versions import SCHEMA
from fake_providers import Fake

pytestmark = pytest.mark.anyio

PERMISSION, FORM = "session/request_permission", "elicitation/create"
SERVERS = [
    McpServer(name="local", command="/bin/true", args=["-v"], env={"A": "b"}),
    McpServer(name="remote", url="http://127.0.0.1:1/never-called", headers={"A": "b"}),
]
CONTENT = [
    "Look.",
    Image(data=b"png", mime_type="image/png"),
    Resource(uri="file:///a.txt", text="a", mime_type="text/plain"),
    Resource(uri="file:///b.bin", data=b"b"),
    Resource(uri="file:///c.txt"),
]


@pytest.fixture
def schema(require):
    return Schema(require(SCHEMA))


async def converse(bridge, fake, cwd, **fields):
    """Open, change, prompt, resume and fork a session, with all that a provider can be given."""
    provider = Provider(
        name=fake.profile,
        command=fake.command,
        env=fake.env,
        system_prompt="Be brief.",
        mcp_servers=SERVERS,
        timeouts={"stop": 0.5},
        **fields,
    )
    session = await bridge.create_session(provider, cwd=cwd)
    await session.prompt(CONTENT)
    offered = await session.offered()
    for option in offered.options:
        if option.type == "boolean" or "plan" in option.values:
            await session.set_config_option(option.id, option.type == "boolean" or "plan")
            await session.set_config_option(option.id, None)
    await session.set_model(offered.models[-1])
    await session.suspend()
    await session.prompt("Again.")
    await (await session.fork()).prompt("Aside.")


async def answer_questions(bridge, fake, cwd):
    """Grant, refuse and cancel a permission and a form, and refuse a method."""
    permit, form = {"permission": "Write"}, {"elicit": "Name?"}
    unknown = {"request": "fs/read_text_file", "params": {"path": "/a"}}
    fake.script(
        {"match": "answer", "steps": [permit, permit, form, form, unknown]},
        {"match": "permit", "steps": [permit]},
        {"match": "form", "steps": [form]},
    )
    answers = [True, False, {"name": "x", "age": 3, "tags": ["a"]}, None]

    async def answer(question):
        if answers:
            return answers.pop(0)
        asked.set()
        return await anyio.sleep_forever()

    provider = Provider(name="fake", env=fake.env)
    session = await bridge.create_session(
        provider, cwd=cwd, permissions=answer, on_elicitation=answer
    )
    await session.prompt("answer")
    for text in ("permit", "form"):
        asked = anyio.Event()
        async with session.stream(text):
            await asked.wait()


async def list_and_delete(bridge, fake, cwd):
    provider = Provider(name="fake", env=fake.env)
    session = await bridge.create_session(provider, cwd=cwd)
    await session.prompt("hi")
    await session.ask("A side question, whose conversation is deleted.")
    await bridge.provider_sessions(provider, cwd=cwd)


def sent_in(trace):
    """Each message that the bridge sent, and the method that it answers, if any."""
    asked = {}
    for entry in read_trace(trace):
        message = entry["message"]
        key = (entry["session_id"], message.get("id"))
        if entry["direction"] == "sent":
            yield message, None if "method" in message else asked[key]
        elif "method" in message:
            asked[key] = message["method"]


def methods_in_the_source():
    """Those that the bridge calls as a client. tests/as_agent checks what it sends as an agent."""
    paths = Path(acp_bridge.__file__).parent.rglob("*.py")
    source = "".join(path.read_text() for path in paths if "_as_agent" not in path.parts)
    return set(re.findall(r'"(session/\w+)"', source)) - {"session/update", PERMISSION}


async def test_all_that_the_bridge_sends_is_valid_but_for_the_listed_extensions(schema, tmp_path):
    older, plain = Fake(tmp_path / "older"), Fake(tmp_path / "plain")
    older.script(offer="models", without=["resume"])
    async with Bridge(persist=False, trace=tmp_path / "trace") as bridge:
        for row, (profile, version) in FAKES.items():
            await converse(bridge, Fake(tmp_path / row, profile, version), tmp_path)
        await converse(bridge, older, tmp_path, auth_method="fake-login")
        await list_and_delete(bridge, plain, tmp_path)
        await answer_questions(bridge, plain, tmp_path)
    sent = list(sent_in(tmp_path / "trace"))

    problems = {schema.problem(*pair) for pair in sent} - {None}
    assert problems == {"the schema has no session/set_model"}
    calls = [message for message, answering in sent if not answering]
    extensions = {key for call in calls for key in call["params"].get("_meta", ())}
    listed = PAGE.read_text().partition("## The schema")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([\w/.]+)`", listed, re.MULTILINE)) == {
        "session/set_model",
        *(f"_meta.{key}" for key in extensions),
    }

    # The conversations above left nothing out.
    methods = {call["method"] for call in calls}
    assert methods >= methods_in_the_source() | {"initialize", "authenticate", "session/set_mode"}
    assert any(call["params"].get("type") == "boolean" for call in calls)
    assert any("systemPrompt" in call["params"] for call in calls)
    results = [(method, message.get("result")) for message, method in sent if method]
    outcomes = {result["outcome"]["outcome"] for method, result in results if method == PERMISSION}
    actions = {result["action"] for method, result in results if method == FORM}
    assert (outcomes, actions) == ({"selected", "cancelled"}, {"accept", "decline", "cancel"})
    assert ("fs/read_text_file", None) in results


def new_session(**changes):
    params = {"cwd": "/", "mcpServers": [{"name": "a", "command": "a", "args": [], "env": []}]}
    return {"jsonrpc": "2.0", "id": 1, "method": "session/new", "params": params | changes}


def prompt(**block):
    params = {"sessionId": "s", "prompt": [{"type": "text", "text": "hi"} | block]}
    return {"jsonrpc": "2.0", "id": 1, "method": "session/prompt", "params": params}


def test_the_check_refuses_unknown_keys_methods_and_variants(schema):
    answer = {"jsonrpc": "2.0", "id": 1, "result": {"action": "decline"}}
    for good in (new_session(), new_session(_meta={"any": {"thing": 1}}), prompt(), answer):
        assert schema.problem(good, FORM) is None
    for bad in (
        new_session() | {"method": "session/renew"},
        new_session() | {"extra": 1},
        new_session(model="x"),
        new_session(cwd=None),
        new_session(mcpServers=[{"name": "a", "command": "a", "args": [], "env": [], "cwd": "/"}]),
        new_session(systemPrompt={"mode": "append", "content": [], "extra": 1}),
        {key: value for key, value in prompt().items() if key != "id"},
        prompt(mime_type="text/plain"),
        prompt(type="video"),
        answer | {"result": {"action": "shrug"}},
        answer | {"result": {"action": "decline", "reason": "no"}},
    ):
        assert schema.problem(bad, FORM), bad
