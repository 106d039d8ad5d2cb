"""Budgets without the gateway."""

import json

import pytest

from acp_bridge import Bridge, Budget
from fake_providers import Fake
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio


async def test_a_loop_of_tool_calls_stops_at_its_budget_and_the_next_turn_runs(bridge, fake, cwd):
    steps = [{"permission": "Write", "write": f"{n}.txt", "content": "x"} for n in range(20)]
    fake.script({"match": "loop", "steps": steps})
    session = await bridge.create_session("fake", cwd=cwd, permissions="all")
    with raises("budget_exceeded", "budget of 3 tool calls") as caught:
        await session.prompt("loop", budget=Budget(tool_calls=3))
    error = caught.value
    assert sorted(path.name for path in cwd.iterdir()) == ["0.txt", "1.txt", "2.txt"]
    assert [call.status for call in error.partial.tool_calls] == [*["completed"] * 3, "failed"]
    assert error.data == {"budget": "tool_calls", "limit": 3, "used": 4} and error.prompt_sent

    result = await session.prompt("loop", budget=Budget(tool_calls=20))
    assert (result.stop_reason, len(result.tool_calls), len(fake.starts)) == ("end_turn", 20, 1)


@pytest.mark.parametrize(
    ("profile", "advice"), [("fake-codex", 'gateway="observe"'), ("fake", "limit the tool calls")]
)
async def test_a_budget_that_cannot_be_kept_is_refused_before_anything_starts(
    bridge, fake, cwd, profile, advice
):
    session = await bridge.create_session(profile, cwd=cwd)
    for budget in (Budget(tokens=1000), Budget(cost=1, tool_calls=5)):
        with raises("unsupported", advice) as caught:
            await session.prompt("Hello.", budget=budget)
        assert not caught.value.prompt_sent
    with raises("invalid_argument", "must be a Budget"):
        await session.prompt("Hello.", budget=1000)
    assert not fake.starts


@pytest.mark.parametrize(
    "fields",
    [{"tokens": 0}, {"tokens": True}, {"cost": float("nan")}, {"tool_calls": -1}, {"calls": 1}],
)
def test_a_bad_limit_is_named(fields):
    with raises("invalid_argument", next(iter(fields))):
        Budget(**fields)


async def test_a_provider_that_caps_its_own_cost_gets_a_process_for_that_turn(tmp_path, cwd):
    fake = Fake(tmp_path / "claude", "fake-claude")
    message = {"type": "result", "subtype": "error_max_budget_usd"}
    params = {"sessionId": "${session}", "message": message}
    capped = json.dumps({"jsonrpc": "2.0", "method": "_claude/sdkMessage", "params": params})
    fake.script({"match": "Loop", "steps": [{"raw": f"{capped}\n"}]})
    async with Bridge(persist=False) as bridge:
        session = await bridge.create_session(provider_for(fake), cwd=cwd)
        await session.prompt("Hello.")
        with raises("budget_exceeded", r"budget of \$0.5"):
            await session.prompt("Loop.", budget=Budget(cost=0.5))
        await session.prompt("Go on.")
    opened = [*fake.requests("session/new"), *fake.requests("session/resume")]
    caps = [each["_meta"]["claudeCode"]["options"].get("maxBudgetUsd") for each in opened]
    assert caps == [None, 0.5, None]
