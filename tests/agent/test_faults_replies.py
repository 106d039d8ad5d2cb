"""Failures in disguise, output at the wrong time, usage, and replies of the wrong shape."""

import sys

import pytest

from acp_bridge import Provider, Usage
from tests.faults import assert_recovers, chosen_session, line, lookalike_session
from tests.support import raises, survivors, until

pytestmark = pytest.mark.anyio

SHAPES = [None, True, 7, "text", [], [None, 7, {}], {}, {"a": {"b": None}}]


@pytest.fixture
async def session(bridge, fake, cwd):
    return await chosen_session(bridge, fake, cwd)


@pytest.mark.parametrize(
    ("name", "status", "kind"),
    [
        ("codex", 429, "rate_limited"),
        ("codex", 401, "auth_required"),
        ("codex", 500, "provider_error"),
        ("gemini", "quota", "rate_limited"),
        ("gemini-0.47", 429, "rate_limited"),
    ],
)
async def test_an_api_failure_is_never_an_answer(bridge, cwd, name, status, kind):
    fake, session = await lookalike_session(bridge, cwd, name)
    fake.script({"api_error": status, "times": 1})
    with raises(kind) as caught:
        await session.prompt("one")
    assert (caught.value.prompt_sent, caught.value.partial.text) == (True, "")
    assert (await session.prompt("two")).text.endswith("heard: two")


@pytest.mark.parametrize(
    "answer",
    [*({"error": {"code": c, "message": "No"}} for c in (-32002, -32602, -32603)), {"result": {}}],
    ids=str,
)
async def test_a_load_that_fails_or_brings_nothing_back_is_conversation_lost(session, fake, answer):
    fake.script({"on": "session/load", "steps": [answer]}, without=["resume"])
    await session.prompt("one")
    await session.suspend()
    with raises("conversation_lost"):
        await session.prompt("two")
    assert (len(fake.requests("session/new")), len(fake.turns)) == (1, 1)


@pytest.mark.parametrize(
    ("code", "data", "kind", "retryable"),
    [
        (-32603, {"details": "429 Too Many Requests"}, "rate_limited", True),
        (-32000, {"error": {"status": "RESOURCE_EXHAUSTED"}}, "rate_limited", True),
        (-32000, None, "auth_required", False),
        (-32603, ["Invalid API key"], "auth_required", False),
        (-32603, "upstream said 503", "provider_error", True),
        (-32603, {"file": "/tmp/429/401.txt"}, "provider_error", False),
    ],
)
async def test_an_error_is_classed_by_its_code_and_data(session, fake, code, data, kind, retryable):
    fake.script({"steps": [{"error": {"code": code, "message": "Failed", "data": data}}]})
    with raises(kind) as caught:
        await session.prompt("hi")
    assert (caught.value.code, caught.value.data, caught.value.retryable) == (code, data, retryable)
    await assert_recovers(session, fake)


@pytest.mark.parametrize(
    "error", ["broken", [1], {}, {"code": True, "message": 5}, {"message": "\x1b[2Jred\x07"}]
)
async def test_an_error_of_any_shape_is_a_printable_provider_error(session, fake, error):
    reply = line(id="ID", error=error).replace('"ID"', "${id}")
    fake.script({"steps": [{"raw": reply}, {"do": "hang"}]})
    with raises("provider_error") as caught:
        await session.prompt("hi")
    assert caught.value.code == -32603
    assert str(caught.value).replace("\n", "").isprintable()
    await assert_recovers(session, fake)


async def test_a_parse_error_without_an_id_fails_the_waiting_call(session, fake):
    reply = line(id=None, error={"code": -32700, "message": "Parse error"})
    fake.script({"steps": [{"raw": reply}, {"do": "hang"}]})
    with raises("provider_error", "Parse error"):
        await session.prompt("hi")
    await assert_recovers(session, fake)


async def test_output_outside_a_turn_keeps_its_order_and_joins_no_turn(session, fake):
    early = [{"do": "apply"}, {"say": ["1", "2"]}, {"permission": "Look", "kind": "read"}]
    late = [{"reply": {}}, {"say": ["3", "4"]}, {"permission": "Tidy up"}, {"say": "5"}]
    fake.script({"on": "session/new", "steps": early}, {"steps": late})
    assert (await session.prompt("hi")).text == "fake-large heard: hi"
    seen = []
    async for event in session.events():
        seen += [getattr(event, name) for name in ("text", "granted") if hasattr(event, name)]
        if seen[-1:] == ["5"]:
            break
    assert seen == ["1", "2", True, "3", "4", False, "5"]
    assert [entry["granted"] for entry in fake.entries("permission")] == [True, False]
    await assert_recovers(session, fake)


@pytest.mark.parametrize(
    ("name", "cost"),
    [("claude", 0.25), ("codex", None), ("gemini-0.47", None)],
)
async def test_usage_is_per_turn_in_one_shape(bridge, cwd, name, cost):
    _, session = await lookalike_session(bridge, cwd, name)
    usages = [(await session.prompt("same")).usage for _ in range(2)]
    await session.suspend()
    usages.append((await session.prompt("same")).usage)
    assert [usage.input_tokens for usage in usages[:2]] == [2, 2]
    assert [usage.cost for usage in usages] == [cost] * 3


async def test_a_prompt_reply_of_any_shape_ends_the_turn_with_unknown_usage(session, fake):
    odd = [{"stopReason": None, "usage": shape, "_meta": shape} for shape in SHAPES]
    odd.append({"usage": {"inputTokens": "7", "outputTokens": None, "totalTokens": True}})
    unknown = Usage(incomplete=True)
    for reply in [*SHAPES, *odd]:
        fake.script({"steps": [{"say": "said"}, {"result": reply}]})
        result = await session.prompt("hi")
        assert (result.text, result.stop_reason, result.usage) == ("said", "end_turn", unknown)
    assert len(fake.starts) == 1


@pytest.mark.parametrize("amount", [float("nan"), float("inf"), True, 10**400], ids=range(4))
async def test_a_cost_that_is_no_amount_spoils_no_turn(session, fake, amount):
    update = {"sessionUpdate": "usage_update", "cost": {"amount": amount, "currency": "USD"}}
    fake.script({"times": 1, "steps": [{"update": update}, {"result": {}}]})
    assert [(await session.prompt("hi")).usage.cost for _ in range(2)] == [None, 0.25]


async def test_an_unknown_stop_reason_is_kept(session, fake):
    fake.script({"steps": [{"reply": {"stopReason": "moon_phase"}}]})
    assert (await session.prompt("hi")).stop_reason == "moon_phase"


@pytest.mark.parametrize(
    ("on", "step", "kind"),
    [
        ("initialize", {"result": None}, "unsupported"),
        ("initialize", {"reply": {"protocolVersion": 2}}, "unsupported"),
        ("session/new", {"result": "ok"}, "provider_error"),
        ("session/new", {"reply": {"sessionId": 7}}, "provider_error"),
        ("session/new", {"reply": {"configOptions": "many"}}, "unsupported"),
        ("session/set_config_option", {"result": {"configOptions": [None, 7]}}, "not_applied"),
    ],
)
async def test_a_useless_reply_at_start_is_a_typed_error(session, fake, on, step, kind):
    fake.script({"on": on, "steps": [step]})
    with raises(kind):
        await session.prompt("hi")
    assert (fake.turns, survivors(fake)) == ([], [])
    await assert_recovers(session, fake)


@pytest.mark.parametrize("shape", [None, "9" * 5000, [None, 7, {}], {"version": "9" * 5000}])
async def test_needless_parts_of_a_reply_may_have_any_shape(session, fake, shape):
    introduction = dict.fromkeys(["agentInfo", "agentCapabilities", "authMethods"], shape)
    offer = dict.fromkeys(["models", "modes", "_meta"], shape)
    fake.script(
        {"on": "initialize", "steps": [{"reply": introduction}]},
        {"on": "session/new", "steps": [{"reply": offer}]},
    )
    assert (await session.prompt("hi")).text == "fake-large heard: hi"


async def test_a_command_that_only_echoes_is_an_error(bridge, cwd):
    echo = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
    provider = Provider(name="echo", command=[sys.executable, "-c", echo])
    session = await bridge.create_session(provider, cwd=cwd)
    with raises("provider_error", "Method not found"):
        await session.prompt("hi")
    assert not session.has_live_session


async def test_a_death_between_turns_costs_no_turn(session, fake):
    fake.script({"steps": [{"reply": {}}, {"wait": "go"}, {"crash": 1}]})
    await session.prompt("one")
    fake.release("go")
    await until(lambda: not session.has_live_session)
    await assert_recovers(session, fake)
    assert fake.turns[-1].history == ["one", "fake-large heard: one"]
