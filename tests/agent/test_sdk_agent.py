"""An agent that shares no code with the bridge or its fakes runs under `Bridge`."""

import json
import sys

import pytest

from acp_bridge import Provider
from tests.support import ROOT, raises

pytestmark = pytest.mark.anyio


@pytest.fixture
async def session(bridge, cwd):
    command = [sys.executable, ROOT / "tests" / "sdk_agent.py", cwd / "record"]
    return await bridge.create_session(Provider(name="sdk", command=command), cwd=cwd)


@pytest.fixture
def seen(cwd):
    return lambda: [json.loads(line) for line in (cwd / "record").read_text().splitlines()]


@pytest.mark.slow
async def test_the_model_is_chosen_through_config_options(session, seen):
    assert (await session.set_model("deep")).status == "deferred"
    result = await session.prompt("one")
    assert (result.text, result.model) == ("deep says one", "deep")
    assert result.model_evidence == "reported"
    assert (await session.offered()).models == ["quick", "deep"]
    with raises("unknown_model"):
        await session.set_model("deeper")
    assert (await session.set_model("quick")).status == "applied"
    await session.prompt("two")
    assert seen() == [
        {"set": "engine", "value": "deep"},
        {"prompt": "one", "model": "deep"},
        {"set": "engine", "value": "quick"},
        {"prompt": "two", "model": "quick"},
    ]


@pytest.mark.slow
async def test_a_turn_streams_and_can_be_cancelled_and_the_next_one_runs(session, seen):
    async with session.stream("wait") as turn:
        assert (await anext(turn)).kind == "thought"
        await session.cancel()
    assert turn.result.stop_reason == "cancelled" and session.has_live_session
    assert seen()[-1] == {"cancel": "only"}
    async with session.stream("hi") as turn:
        events = [(event.kind, event.text) async for event in turn]
    assert events == [("thought", "Hmm."), ("text", "quick"), ("text", " says "), ("text", "hi")]


@pytest.mark.slow
async def test_a_write_is_refused_by_default_and_granted_by_a_callback(bridge, session, seen):
    assert [call.title for call in (await session.prompt("write")).denied] == ["Write notes"]
    await bridge.open_session(session.id, permissions=lambda ask: ask.tool_call.tool_kind == "edit")
    assert not (await session.prompt("write")).denied
    assert [fact["permission"] for fact in seen() if "permission" in fact] == ["no", "yes"]
