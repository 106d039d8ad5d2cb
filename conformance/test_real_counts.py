"""What real CLIs use beside the conversation is counted, or the counts say that it is not."""

import pytest

from conformance.real import session_on
from conformance.test_gateway_models import is_subagent, tallying
from fake_providers.stubs import Shell, Text, ToolCall
from tests.support import until

pytestmark = pytest.mark.anyio


async def until_all_is_counted(session, stub):
    """The last request is the one that tells claude's model that its agent has finished."""
    await until(lambda: any("<status>completed" in turn.text for turn in stub.turns), 60)
    each = Text.input_tokens + Text.output_tokens
    await until(lambda: session.usage.total_tokens == each * len(stub.requests), 60)


@pytest.mark.parametrize("gateway", ["auto", "off"])
async def test_claudes_background_agent_reaches_the_sessions_usage(find_cli, gateway):
    call = {"description": "Help", "prompt": "Help.", "subagent_type": "general-purpose"}
    with find_cli("claude").rig(gateway=gateway) as rig, tallying(type(rig.stub)) as stub:
        provider = rig.provider.model_copy(update={"base_url": stub.url})
        async with session_on(rig, provider, permissions="all") as session:
            plain = (await session.prompt("Hello.")).usage
            stub.script(ToolCall("Agent", call | {"run_in_background": True}))
            await session.prompt("Get help.")
            await until_all_is_counted(session, stub)
            await session.suspend()
            await session.prompt("Hello again.")
    assert any(map(is_subagent, stub.requests))
    assert (session.usage.total_tokens, session.usage.incomplete) == (stub.served.total(), False)
    assert session.usage.cost == pytest.approx(plain.cost * len(stub.requests))


async def test_claude_counts_a_background_agent_that_reports_within_the_turn(find_cli):
    call = {"description": "Help", "prompt": "Help.", "run_in_background": True}
    with find_cli("claude").rig(gateway="off") as rig:
        rig.stub.script(ToolCall("Agent", call), Shell("sleep 2"))
        async with session_on(rig, permissions="all") as session:
            await session.prompt("Get help.")
            await until_all_is_counted(session, rig.stub)


async def test_gemini_without_the_gateway_claims_no_more_than_it_knows(find_cli):
    investigate = {"agent_name": "codebase_investigator", "prompt": "Help."}
    with find_cli("gemini").rig(gateway="off") as rig, tallying(type(rig.stub)) as stub:
        provider = rig.provider.model_copy(update={"base_url": stub.url})
        async with session_on(rig, provider, permissions="all") as session:
            stub.script(Shell("true"))
            routed = await session.prompt("Run it.")
            assert (routed.model, routed.model_evidence) == (stub.turns[-1].model, "reported")
            assert routed.usage.incomplete  # The router's request is not in it.
            await session.set_model("gemini-2.5-pro")
            assert not (await session.prompt("Hello.")).usage.incomplete
            stub.script(ToolCall("invoke_agent", investigate))
            assert (await session.prompt("Get help.")).usage.incomplete
    assert any(map(is_subagent, stub.requests))


async def test_codex_without_the_gateway_has_a_cost_and_owns_up_to_its_helpers(find_cli):
    spawn = {"message": "Help.", "task_name": "help", "fork_turns": "none"}
    with find_cli("codex").rig(gateway="off") as rig:
        async with session_on(rig, model="gpt-6-sol", permissions="all") as session:
            usage = (await session.prompt("Hello.")).usage
            assert usage.cost and usage.cost_estimated and not usage.incomplete
            assert (await session.prompt("/review it")).usage.incomplete
            rig.stub.script(ToolCall("collaboration.spawn_agent", spawn))
            assert (await session.prompt("Get help.")).usage.incomplete


@pytest.mark.parametrize("name", ["claude", "codex", "opencode", "copilot", "kimi"])
async def test_a_cut_answer_is_known_without_the_gateway_too(find_cli, name):
    """Gemini and qwen leave no trace of it."""
    with find_cli(name).rig(gateway="off") as rig:
        async with session_on(rig) as session:
            rig.stub.script(*[Text("The walrus is", cut=True)] * 20)
            assert (await session.prompt("Describe it.")).stop_reason == "max_tokens"
            # Some ask for the rest, and the beginning must then stay.
            rig.stub.script(Text("It has ", cut=True), Text("tusks."))
            result = await session.prompt("Go on.")
            endings = [("It has tusks.", "end_turn"), ("It has ", "max_tokens")]
            assert (result.text, result.stop_reason) in endings
