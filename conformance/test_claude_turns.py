"""Commands, choices and results on the real Claude Code."""

import pytest
from anyio.to_thread import run_sync

from acp_bridge import Bridge
from conformance.claude_support import every_claude, said
from conformance.real import ANSWER, session_on
from fake_providers.stubs import HttpError, Text, ToolCall

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(240)]


def saved_settings(rig):
    return [path for top in (rig.home, rig.cwd) for path in top.glob(".claude/settings*.json")]


@every_claude
async def test_after_any_command_the_history_the_choices_and_the_settings_are_true(cli):
    choices = {"model": "sonnet", "config_options": {"effort": "high"}}
    with cli.rig() as rig:
        async with session_on(rig, **choices) as session:
            await session.prompt("FIRST-WORD")
            await session.prompt("/clear")
            await session.prompt("SECOND-WORD")
            for command in ("/effort low", "/model haiku", "/context", "/usage"):
                await session.prompt(command)
            for text in ("/logout is broken", "/config theme=light", "/fast on", "/srv/app fails"):
                assert (await session.prompt(text)).text == ANSWER
                assert text in rig.stub.turns[-1].text
            await session.prompt("/clear", commands=False)
            await session.suspend()
            await session.prompt("THIRD-WORD")
        assert "SECOND-WORD" in rig.stub.turns[-1].text
        assert "FIRST-WORD" not in rig.stub.turns[-1].text
        assert {(t.model[:13], t.effort) for t in rig.stub.turns} == {("claude-sonnet", "high")}
        assert saved_settings(rig) == []


@every_claude
async def test_the_greatest_effort_runs_and_can_be_left(cli):
    with cli.rig() as rig:
        async with session_on(rig, model="sonnet", config_options={"effort": "max"}) as session:
            await session.prompt("Think.")
            await session.set_config_option("effort", "low")
            await session.prompt("Relax.")
        assert [turn.effort for turn in rig.stub.turns] == ["max", "low"]


@every_claude
async def test_plan_mode_is_set_again_after_a_plan_is_approved_and_that_is_said(cli):
    with cli.rig() as rig:
        rig.stub.script(ToolCall("ExitPlanMode", {"plan": "Do it."}))
        async with session_on(rig, permissions="all", config_options={"mode": "plan"}) as session:
            await session.prompt("Plan it.")
            result = await session.prompt("Go on.")
    assert 'set to "plan" again' in said(result)


@every_claude
async def test_a_result_names_each_model_with_its_tokens(cli):
    call = {"description": "Help", "prompt": "Help.", "subagent_type": "general-purpose"}
    call |= {"model": "opus", "run_in_background": False}
    with cli.rig() as rig:
        rig.stub.script(
            Text(),
            ToolCall("Agent", call, after=Text("I will ask.", 200, 20)),
            Text("Helped.", 1000, 10),
            Text("## Verdict", 300, 30, cached_tokens=900),
        )
        async with session_on(rig, model="sonnet", permissions="all") as session:
            await session.prompt("An earlier turn.")
            result = await session.prompt("Ask for help.")
            await session.suspend()
            rig.stub.script(ToolCall("Agent", call))
            resumed = await session.prompt("Ask again.")
    assert [use.model for use in resumed.models] == [use.model for use in result.models]
    main, helper = result.models
    assert (main.model[:13], main.role, main.usage.total_tokens) == ("claude-sonnet", "main", 1450)
    assert (helper.model[:11], helper.role) == ("claude-opus", "subagent")
    usage = result.usage
    assert (usage.input_tokens, usage.cached_read_tokens, usage.output_tokens) == (1500, 900, 60)
    assert (usage.total_tokens, usage.thought_tokens, result.substituted) == (2460, None, False)
    assert (result.text, result.answer) == ("I will ask.\n\n## Verdict", "## Verdict")


@every_claude
async def test_each_turn_of_a_session_that_is_restored_every_time_has_its_own_cost(cli):
    with cli.rig() as rig:
        async with session_on(rig, model="sonnet") as session:
            first = await session.prompt("One.")
            snapshot = session.snapshot()
        async with Bridge(persist=False) as bridge:
            session = await bridge.restore_session(snapshot, provider=rig.provider)
            second = await session.prompt("Two.")
    assert first.usage.cost > 0
    assert second.usage.cost == pytest.approx(first.usage.cost)
    assert second.usage.total_tokens == first.usage.total_tokens == 107


@every_claude
async def test_a_login_gets_its_one_retry_after_an_overload(cli):
    with cli.rig(env={"CLAUDE_CODE_MAX_RETRIES": "5"}) as rig:
        rig.stub.script(HttpError(529), HttpError(401))
        async with session_on(rig) as session:
            assert (await session.prompt("Hello.")).text == ANSWER


def background(command):
    return ToolCall("Bash", {"command": command, "description": "Wait", "run_in_background": True})


# The gateway books each request to the turn during which it began.
@pytest.mark.parametrize(("gateway", "tokens"), [("off", 107), ("auto", 214)])
async def test_a_turn_that_claude_starts_itself_is_no_part_of_a_result(find_cli, gateway, tokens):
    with find_cli("claude").rig(gateway=gateway) as rig:
        job = background("until [ -e go ]; do sleep 0.1; done")
        late = HttpError(529, headers={"retry-after": "2"})  # so that the prompt comes meanwhile
        rig.stub.script(job, Text("Started."), late, Text("The job ended."), Text("Mine."))
        retrying = {"env": {**rig.provider.env, "CLAUDE_CODE_MAX_RETRIES": "1"}}
        provider = rig.provider.model_copy(update=retrying)
        async with session_on(rig, provider, permissions="all") as session:
            await session.prompt("Start the job.")
            (rig.cwd / "go").touch()
            await run_sync(rig.stub.wait_for_turn, 3)
            result = await session.prompt("Something else.")
    assert (result.text, result.usage.total_tokens) == ("Mine.", tokens)


async def test_a_notice_names_the_background_job_that_ends_with_the_process(find_cli):
    with find_cli("claude").rig() as rig:
        rig.stub.script(background("sleep 600"))
        async with session_on(rig, permissions="all") as session:
            await session.prompt("Start the job.")
            await session.suspend()
            async for event in session.events():
                if event.kind == "notice" and "Wait" in event.text:
                    break
            else:
                pytest.fail("No notice named the job.")
