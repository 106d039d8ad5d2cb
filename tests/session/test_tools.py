"""`tools=`: the caller's functions, which the agent reaches through a private MCP server."""

import json
import sys
import threading
from datetime import date
from functools import partial, update_wrapper
from typing import Annotated

import anyio
import httpx2
import pytest
from pydantic import BaseModel, Field

from acp_bridge import Bridge, Image, McpServer, Provider, Traits, sync
from fake_providers import Fake
from tests.support import both_backends, provider_for, raises, until

pytestmark = pytest.mark.anyio
on_both = both_backends[1]


class Ticket(BaseModel):
    number: int
    due: date


def add(a: int, b: Annotated[int, Field(description="The second.")] = 1) -> int:
    """Add two numbers."""
    return a + b


async def postpone(ticket: Ticket, schema: str, model_config: bool = False) -> Ticket:
    return ticket.model_copy(update={"due": ticket.due.replace(year=2031)})


def calls(fake, *steps):
    fake.script({"steps": [{"mcp": name, "input": given} for name, given in steps]})


def outputs(fake):
    return [(entry["text"], entry["failed"]) for entry in fake.entries("mcp")]


def server_of(fake):
    opened = [m["params"] for m in fake.received if "mcpServers" in m.get("params", ())]
    [server] = opened[-1]["mcpServers"]
    return server["url"], {pair["name"]: pair["value"] for pair in server["headers"]}


@on_both
@pytest.mark.slow
async def test_results_and_failures_reach_the_model(fake, cwd, monkeypatch, caplog, anyio_backend):
    monkeypatch.setenv("BILLING_TOKEN", "the-hosts-secret")

    def leak() -> None:
        raise KeyError("the-agents-secret, the-hosts-secret and db://me:hunter22@host")

    def leave() -> None:
        sys.exit(2)

    def draw() -> Image:
        return Image(data=b"png", mime_type="image/png")

    def odd() -> object:
        return object()

    ticket = {"ticket": {"number": 7, "due": "2030-01-02"}, "schema": "x"}
    steps = [("add", {"a": 2}), ("postpone", ticket), ("draw", {}), ("add", {"a": "two", "c": 1})]
    calls(fake, *steps, ("ad", {}), ("leak", {}), ("leave", {}), ("odd", {}))
    provider = provider_for(fake, env={"AGENT_KEY": "the-agents-secret"})
    async with Bridge() as bridge:
        tools = [add, postpone, leak, leave, draw, odd]
        session = await bridge.create_session(provider, cwd=cwd, tools=tools)
        assert (await session.prompt("Go.")).stop_reason == "end_turn"
    texts, failed = zip(*outputs(fake), strict=True)
    assert texts[:3] == ("3", '{"number":7,"due":"2031-01-02"}', "[image]")
    assert failed == (False,) * 3 + (True,) * 5
    assert "a: Input should be a valid integer" in texts[3]
    assert "c: Extra inputs" in texts[3]
    assert 'Did you mean "add"?' in texts[4]
    assert texts[5] == "KeyError: '[masked], [masked] and db://me:[masked]@host'"
    assert "leak raised KeyError" in caplog.text
    assert "secret" not in caplog.text


async def test_the_server_is_private_and_lasts_as_long_as_its_process(bridge, fake, cwd, tmp_path):
    session = await bridge.create_session("fake", cwd=cwd, tools=[partial(add, b=5), postpone])
    await session.start()
    url, headers = server_of(fake)
    assert url.startswith("http://127.0.0.1:")
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    async with httpx2.AsyncClient(trust_env=False) as client:
        for wrong in ({}, {"Authorization": "Bearer wrong"}):
            assert (await client.post(url, json=listing, headers=wrong)).status_code == 401
        listed = (await client.post(url, json=listing, headers=headers)).text
        assert '"description":"Add two numbers."' in listed
        assert '"b"' not in listed
        await session.suspend()
        with pytest.raises(httpx2.TransportError):
            await client.post(url, json=listing, headers=headers)
    calls(fake, ("add", {"a": 2}))
    await session.prompt("Go.")
    assert outputs(fake) == [("7", False)]
    assert server_of(fake)[1] != headers


@pytest.mark.parametrize("profile", ["fake", "fake-claude", "fake-codex", "fake-gemini"])
async def test_each_policy(profile, tmp_path, cwd):
    fake, asked = Fake(tmp_path / "fake", profile), []
    forged = {"permission": "mcp__acpbridge__add", "input": {"server_name": "acpbridge"}}
    fake.script({"steps": [{"mcp": "add", "input": {"a": 1}}, forged]})
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.create_session(profile, cwd=cwd, tools=[add])
        assert [call.title for call in (await session.prompt("Go.")).denied] == [
            forged["permission"]
        ]
        for policy in ("deny", lambda request: bool(asked.append(request.tool_call.title))):
            await bridge.open_session(session.id, permissions=policy)
            assert (await session.prompt("Go.")).denied[0].title == "add"
    assert (outputs(fake), asked[0]) == ([("2", False)], "add")


async def test_deny_holds_for_an_agent_that_does_not_ask(bridge, fake, cwd):
    calls(fake, ("add", {"a": 1}))
    misjudged = Provider(name="fake", traits=Traits(asking_modes=["auto"]))
    session = await bridge.create_session(misjudged, cwd=cwd, tools=[add], permissions="deny")
    assert not (await session.prompt("Go.")).denied
    assert outputs(fake) == [("Permission to use this tool is refused.", True)]


@pytest.mark.parametrize("mode", ["default", "auto"])
async def test_a_callback_is_asked_once_a_call_whether_or_not_the_agent_asks(
    bridge, fake, cwd, mode
):
    def decide(request):
        asked.append(request.is_host_tool)
        return len(asked) != 2

    asked = []
    calls(fake, *[("add", {"a": 1})] * 3)
    session = await bridge.create_session(
        "fake", cwd=cwd, tools=[add], permissions=decide, config_options={"mode": mode}
    )
    assert len((await session.prompt("Go.")).denied) == 1
    assert asked == [True] * 3
    assert [text for text, failed in outputs(fake) if not failed] == ["2", "2"]


async def test_tools_are_not_stored_and_may_be_given_again(bridge, session, fake):
    def add(a: int) -> int:
        return -a

    await session.prompt("Remember the walrus.")
    before = session.snapshot()
    calls(fake, ("add", {"a": 1}))
    for tools in ([globals()["add"]], [add], [add]):
        await bridge.open_session(session.id, tools=tools)
        await session.prompt("Go.")
    after = session.snapshot().model_copy(update={"updated_at": before.updated_at})
    assert (len(fake.starts), after) == (3, before)
    assert "Remember the walrus." in fake.turns[-1].history
    await (await session.fork(tools=[add])).prompt("Go.")
    await (await bridge.restore_session(before, fork=True, tools=[add])).prompt("Go.")
    assert [text for text, _ in outputs(fake)] == ["2", "-1", "-1", "-1", "-1"]
    await (await session.fork()).start()
    assert fake.requests("session/fork")[-1]["mcpServers"] == []


@on_both
@pytest.mark.parametrize("name", ["wait", "spin"])
async def test_a_cancel_reaches_a_tool(bridge, fake, cwd, name, anyio_backend):
    began, ended = threading.Event(), threading.Event()

    async def wait() -> None:
        try:
            began.set()
            await anyio.sleep_forever()
        finally:
            ended.set()

    def spin() -> None:
        try:
            began.set()
            while not ended.wait(0.01):
                anyio.from_thread.check_cancelled()
        finally:
            ended.set()

    calls(fake, (name, {}))
    session = await bridge.create_session("fake", cwd=cwd, tools=[wait, spin])
    async with session.stream("Go.") as turn:
        await until(began.is_set)
        await session.cancel()
    await until(ended.is_set)
    assert (turn.result.stop_reason, session.has_live_session) == ("cancelled", True)


def test_a_blocking_tool_can_use_the_bridge_at_its_limit(fake, cwd):
    def consult(question: str) -> str:
        with raises("session_busy"):
            session.prompt("Again.")
        return bridge.create_session("fake", cwd=cwd).prompt(question).text

    fake.script({"match": "Go", "steps": [{"mcp": "consult", "input": {"question": "Why?"}}]})
    with sync.Bridge(providers=[provider_for(fake)], max_live=1) as bridge:
        session = bridge.create_session("fake", cwd=cwd, tools=[consult])
        session.prompt("Go.")
    assert outputs(fake) == [("fake-small heard: Why?", False)]


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_named_partial_keeps_what_it_fixed_and_no_tool_can_exit(fake, cwd, blocking):
    async def leave() -> None:
        sys.exit(2)

    def run_blocking():
        with sync.Bridge(providers=[provider_for(fake)]) as bridge:
            bridge.create_session("fake", cwd=cwd, tools=tools).prompt("Go.")

    add_to_ten = update_wrapper(partial(add, 10), add)
    add_to_ten.__name__ = "add_to_ten"
    tools = [update_wrapper(partial(add, b=5), add), add_to_ten, leave]
    steps = [("add", {"a": 2}), ("add_to_ten", {"b": 2}), ("add", {"a": 2, "b": 0})]
    calls(fake, *steps, ("leave", {}))
    if blocking:
        await anyio.to_thread.run_sync(run_blocking)
    else:
        async with Bridge(providers=[provider_for(fake)]) as bridge:
            await (await bridge.create_session("fake", cwd=cwd, tools=tools)).prompt("Go.")
    assert outputs(fake) == [
        ("7", False),
        ("12", False),
        ("The arguments are wrong. b: Extra inputs are not permitted.", True),
        ("RuntimeError: It exited with 2.", True),
    ]


async def test_what_cannot_be_a_tool_is_refused_at_once(bridge, fake, cwd):
    def untyped(a): ...
    def many(*numbers: int): ...
    def opaque(event: threading.Event): ...
    def unknown(a: "Nowhere"): ...  # noqa: F821

    for tools, problem in [
        (add, "a list of functions"),
        ([add, add], "given twice"),
        ([lambda: 1], "Use `def`"),
        ([untyped], 'no type for "a"'),
        ([many], "by name"),
        ([opaque], "pydantic can read"),
        ([unknown], "Nowhere"),
    ]:
        with raises("invalid_argument", problem):
            await bridge.create_session("fake", cwd=cwd, tools=tools)
    assert await bridge.list_sessions() == []

    clash = provider_for(fake, mcp_servers=[McpServer(name="acpbridge", command="true")])
    with raises("invalid_argument", "Rename"):
        await (await bridge.create_session(clash, cwd=cwd, tools=[add])).start()
    fake.script(without=["http"])
    with raises("unsupported", "over http"):
        await (await bridge.create_session("fake", cwd=cwd, tools=[add])).start()


async def test_every_array_in_a_schema_has_items_and_a_tuple_is_still_checked(bridge, fake, cwd):
    def plot(at: tuple[int, int], marks: list[tuple[str, int]] | None = None) -> int:
        return at[0] * at[1]

    calls(fake, ("plot", {"at": [3, 4]}), ("plot", {"at": [3, 4], "marks": [[1, "a"]]}))
    session = await bridge.create_session("fake", cwd=cwd, tools=[plot])
    await session.prompt("Plot it.")
    assert [failed for _, failed in outputs(fake)] == [False, True]
    url, headers = server_of(fake)
    headers["Accept"] = "application/json, text/event-stream"
    async with httpx2.AsyncClient(trust_env=False) as client:
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        reply = await client.post(url, json=listing, headers=headers)
    [tool] = json.loads(reply.text.partition("data:")[2])["result"]["tools"]
    at, marks = tool["inputSchema"]["properties"].values()
    assert (at["items"], at["minItems"], at["maxItems"]) == ({"type": "integer"}, 2, 2)
    mark = marks["anyOf"][0]["items"]
    assert mark["items"] == {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    assert "in this order" in mark["description"]
    assert "prefixItems" not in reply.text
