"""The model that reaches the API, and what the result says of it."""

import json

import pytest

from acp_bridge import Bridge
from acp_bridge.events import ModelSubstituted, Text
from conformance.real import ANSWER, cancelled_turn, models_of, session_on
from fake_providers.stubs import DailyQuota, HttpError
from tests.support import raises

pytestmark = pytest.mark.anyio

CLAUDES = ["claude-0.101", "claude-0.63", "claude-0.117.1"]
CODEXES = ["codex-2.13", "codex-1.10", "codex-2.14.1"]
GEMINIS = ["gemini-0.72", "gemini-0.47"]
UNLISTED = {
    "claude": ("claude-opus-4-5-20251101", "claude-sonnet-4-5"),
    "codex": ("gpt-9-first", "gpt-9-second"),
    "gemini": ("gemini-9-first", "gemini-9-second"),
}


async def model_sent(rig, session):
    """The model that one more turn reaches the API with, which must pass for the chosen one."""
    result = await session.prompt("hi")
    assert (result.text, result.substituted) == (ANSWER, False)
    return rig.stub.turns[-1].model


async def test_the_first_example_runs_on_claude(find_cli):
    with find_cli("claude").rig() as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session("claude", cwd=rig.cwd, name="review")
            assert not session.has_live_session
            assert (await session.set_model("sonnet")).status == "deferred"
            await session.set_config_option("effort", "high")
            result = await session.prompt("Explain this repo")
            assert (result.text, result.stop_reason) == (ANSWER, "end_turn")
            assert (result.model, result.model_evidence) == ("claude-sonnet-5-5", "witnessed")
            assert result.usage.output_tokens == 7

            assert (await session.set_model("opus")).status == "applied"
            async with session.stream("Now fix it") as turn:
                assert [event.text async for event in turn if isinstance(event, Text)] == [ANSWER]
            assert turn.result.model == "claude-opus-5-5"
        sent = [(turn.model, turn.effort) for turn in rig.stub.turns]
        assert sent == [("claude-sonnet-5-5", "high"), ("claude-opus-5-5", "high")]


@pytest.mark.parametrize("version", CODEXES)
async def test_codex_runs_a_model_and_effort_written_as_one_id(find_cli, version):
    with find_cli(version).rig() as rig:
        async with session_on(rig, model="gpt-5.5/high") as session:
            await session.prompt("hi")
            assert (await session.set_model("gpt-5.5[low]")).status == "applied"
            await session.prompt("hi")
        sent = [(turn.model, turn.effort) for turn in rig.stub.turns]
        assert sent == [("gpt-5.5", "high"), ("gpt-5.5", "low")]
        assert {request.model for request in rig.stub.requests} == {"gpt-5.5"}  # not even a title


async def test_an_unlisted_id_arrives_verbatim_however_it_is_reached(cli):
    (first, second), (listed, listed_id) = UNLISTED[cli.name], models_of(cli)[0]
    with cli.rig() as rig:
        async with session_on(rig, model=first) as session:
            await session.prompt("Remember the walrus.")
            assert rig.stub.turns[-1].model == first

            await session.set_model(listed)
            assert (await model_sent(rig, session)).startswith(listed_id)
            for model in (first, second):
                assert (await session.set_model(model)).status == "applied"
                assert await model_sent(rig, session) == model

            await session.suspend()
            assert await model_sent(rig, session) == second
            assert "walrus" in rig.stub.turns[-1].text


async def test_an_id_that_is_no_model_never_reaches_the_provider(current_cli, tmp_path):
    listed, listed_id = models_of(current_cli)[0]
    with current_cli.rig() as rig:
        async with Bridge(persist=False, trace=tmp_path / "wire.jsonl") as bridge:
            session = await bridge.create_session(rig.provider, cwd=rig.cwd, model="not-a-model")
            with raises("unknown_model", listed):
                await session.prompt("hi")
            assert rig.stub.turns == []

            await session.set_model(listed)
            await session.start()
            with raises("unknown_model"):
                await session.set_model("not-a-model")
            assert (await model_sent(rig, session)).startswith(listed_id)
    wire = (tmp_path / "wire.jsonl").read_text()
    assert listed in wire and "not-a-model" not in wire


async def test_no_listed_model_is_taken_for_a_substitute(cli):
    with cli.rig() as rig:
        async with session_on(rig) as session:
            listed = (await session.offered()).models
            assert len(listed) > 3
            for model in [None, *listed]:
                await session.set_model(model)
                sent = await model_sent(rig, session)
                assert model in (None, "default", "auto") or model.removesuffix("[1m]") in sent

            # A turn in which no model answers must not be put down to the one before.
            commands = {"claude": ["/context", "/compact"], "codex": ["/compact"]}
            for command in [None, *commands.get(cli.name, ["/about"])]:
                await session.set_model(models_of(cli)[0][0])
                await session.prompt("hi")
                await session.set_model(models_of(cli)[1][0])
                turn = session.prompt(command) if command else cancelled_turn(rig, session)
                result = await turn
                assert not result.substituted
                assert "ompact" not in result.text or command == "/context"


async def test_a_claude_id_may_ask_for_the_long_context(find_cli):
    with find_cli("claude").rig() as rig:
        async with session_on(rig, model="claude-sonnet-4-6[1m]") as session:
            assert await model_sent(rig, session) == "claude-sonnet-4-6"


@pytest.mark.parametrize("version", GEMINIS)
async def test_a_gemini_alias_matches_its_family(find_cli, version):
    aliases = ["pro", "flash", "flash-lite"]
    with find_cli(version).rig(unlisted_models=aliases) as rig:
        async with session_on(rig) as session:
            for alias in aliases:
                await session.set_model(alias)
                sent = await model_sent(rig, session)
                assert sent.startswith("gemini-") and alias in sent


@pytest.mark.parametrize("version", CLAUDES)
async def test_under_observe_claudes_swap_in_plan_mode_is_a_substitution(find_cli, version):
    with find_cli(version).rig(gateway="observe") as rig:
        async with session_on(rig, model="haiku", config_options={"mode": "plan"}) as session:
            async with session.stream("hi") as turn:
                [news] = [event async for event in turn if isinstance(event, ModelSubstituted)]
            assert (turn.result.text, turn.result.substituted) == (ANSWER, True)
            assert turn.result.model == news.model == rig.stub.turns[-1].model
            assert "sonnet" in news.model

            await session.set_config_option("mode", "default")
            assert "haiku" in await model_sent(rig, session)


async def test_so_is_claudes_own_fallback_model(find_cli):
    with find_cli("claude").rig(gateway="observe") as rig:
        (rig.home / ".claude").mkdir()
        (rig.home / ".claude/settings.json").write_text(json.dumps({"fallbackModel": ["haiku"]}))
        async with session_on(rig, model="sonnet") as session:
            rig.stub.script(HttpError(404, times=None, model="claude-sonnet-5-5"))
            result = await session.prompt("hi")
            assert (result.text, result.substituted) == (ANSWER, True)
            assert result.model == rig.stub.turns[-1].model == "claude-haiku-5-5"

            rig.stub.script()
            assert await model_sent(rig, session) == "claude-sonnet-5-5"


@pytest.mark.parametrize(
    ("version", "remapped", "lite"),
    [
        ("gemini-0.72", "gemini-3.5-flash", "gemini-3.5-flash-lite"),
        ("gemini-0.47", "gemini-2.5-flash", "gemini-3.1-flash-lite"),
    ],
)
async def test_so_are_geminis_remap_and_fallback(find_cli, version, remapped, lite):
    with find_cli(version).rig(gateway="observe") as rig:
        async with session_on(rig, model=remapped) as session:
            result = await session.prompt("hi")
            assert result.substituted
            assert result.model == rig.stub.turns[-1].model != remapped

            await session.set_model(lite)
            rig.stub.script(DailyQuota(model=lite, times=None))
            result = await session.prompt("hi")
            assert (result.text, result.substituted) == (ANSWER, True)
            assert result.model == rig.stub.turns[-1].model != lite

            rig.stub.script()
            assert await model_sent(rig, session) == lite
            assert "/about" not in rig.stub.turns[-1].text


@pytest.mark.parametrize("version", CODEXES)
async def test_codexs_rate_limit_is_an_error_and_no_answer(find_cli, version):
    with find_cli(version).rig() as rig:
        async with session_on(rig, model="gpt-5.5") as session:
            rig.stub.script(HttpError(429, times=None))
            with raises("rate_limited", "429") as caught:
                await session.prompt("hi")
            assert (caught.value.partial.text, caught.value.retryable) == ("", True)

            rig.stub.script()
            assert await model_sent(rig, session) == "gpt-5.5"
