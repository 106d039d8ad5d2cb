"""What each built-in provider's file makes of its CLI's ways, on the look-alikes."""

from functools import partial

import pytest

from acp_bridge import Image, Resource
from acp_bridge._providers.bases import BASES
from fake_providers import Fake
from tests.faults import lookalike_session
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio


@pytest.fixture
def start(bridge, cwd):
    return partial(lookalike_session, bridge, cwd)


@pytest.mark.parametrize(
    ("base", "chosen", "ran", "same"),
    [
        ("claude", "default", "claude-opus-5-5", True),
        ("claude", "sonnet", "claude-sonnet-5-5", True),
        ("claude", "sonnet", "claude-3-7-sonnet-20250219", True),
        ("claude", "sonnet[1m]", "claude-sonnet-4-6", True),
        ("claude", "opusplan", "claude-sonnet-5-5", True),
        ("claude", "claude-sonnet-4-6[1m]", "claude-sonnet-4-6", True),
        ("claude", "claude-haiku-4-5", "claude-haiku-4-5-20251001", True),
        ("claude", "claude-opus-4-0", "claude-opus-4-20250514", True),
        ("claude", "claude-3-5-haiku-latest", "claude-3-5-haiku-20241022", True),
        ("claude", "claude-opus-4-5@20251101", "claude-opus-4-5-20251101", True),
        ("claude", "us.anthropic.claude-opus-4-5-20251101-v1:0", "claude-opus-4-5-20251101", True),
        ("claude", "claude-sonnet-4-5", "anthropic/claude-sonnet-4.5", True),
        ("claude", "haiku", "claude-sonnet-5-5", False),
        ("claude", "opusplan", "claude-haiku-5-5", False),
        ("claude", "claude-opus-4", "claude-opus-4-5", False),
        ("claude", "claude-opus-4-0", "claude-opus-4-1-20250805", False),
        ("claude", "claude-opus-4-5-20251101", "claude-opus-4-7", False),
        ("claude", "claude-3-5-sonnet-20240620", "claude-3-5-sonnet-20241022", False),
        ("codex", "gpt-5.4", "gpt-5.4", True),
        ("codex", "gpt-5.4", "gpt-5.4-mini", False),
        ("gemini", "auto", "gemini-3.8-flash", True),
        ("gemini", "auto-gemini-3", "gemini-3.8-flash", True),
        ("gemini", "pro", "gemini-3.1-pro-preview-customtools", True),
        ("gemini", "flash", "gemini-3-flash-preview", True),
        ("gemini", "flash-lite", "gemini-3.5-flash-lite", True),
        ("gemini", "flash", "gemini-3.5-flash-lite", False),
        ("gemini", "flash-lite", "gemini-3.8-flash", False),
        ("gemini", "gemini-3.5-flash", "gemini-3.8-flash", False),
    ],
)
def test_an_alias_or_a_dated_id_is_no_other_model(base, chosen, ran, same):
    assert BASES[base].routing.same_model(chosen, ran) == same


async def test_codex_is_given_a_model_and_an_effort_apart(start):
    fake, session = await start("codex", model="gpt-5.5/high")
    assert (session.model, session.config_options) == ("gpt-5.5", {"effort": "high"})
    await session.prompt("hi")
    await session.set_model("gpt-5.5[low]")
    await session.prompt("hi")
    assert [(t.model, t.effort) for t in fake.turns] == [("gpt-5.5", "high"), ("gpt-5.5", "low")]


async def test_claudes_model_is_set_by_a_call_and_not_left_to_meta(start):
    fake, session = await start("claude", model="haiku")
    await session.prompt("hi")
    assert "haiku" not in str(fake.requests("session/new")[0]["_meta"])
    assert fake.requests("session/set_config_option")[0]["value"] == "haiku"
    assert fake.turns[0].model.startswith("claude-haiku")


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [
        ("claude", "sonnet", {"mode": "plan", "effort": "low"}),
        ("codex", "gpt-5.5", {"mode": "workspace-write", "effort": "high"}),
        ("gemini", "gemini-2.5-pro", {"mode": "plan"}),
    ],
)
async def test_what_a_resume_reverts_is_set_again(start, name, model, options):
    fake, session = await start(name, model=model, config_options=options)
    await session.prompt("one")
    await session.suspend()
    await session.prompt("two")
    turn = fake.turns[1]
    assert (turn.pid, turn.history[0], model in turn.model) == (fake.starts[1].pid, "one", True)
    assert (turn.mode, turn.effort) == (options["mode"], options.get("effort"))


async def test_an_effort_that_only_the_new_model_has_is_set_after_it(start):
    fake, session = await start("codex", model="gpt-5.5")
    await session.start()
    with raises("unknown_option", "It offers: low, medium, high, xhigh"):
        await session.set_config_option("effort", "max")
    await session.configure(model="gpt-6-sol", config_options={"effort": "max"})
    await session.prompt("hi")
    assert [(turn.model, turn.effort) for turn in fake.turns] == [("gpt-6-sol", "max")]


async def test_a_mode_that_gemini_refuses_in_an_untrusted_folder_says_how_to_trust_it(start):
    trust, yolo = "GEMINI_CLI_TRUST_WORKSPACE", {"mode": "yolo"}
    fake, session = await start("gemini", config_options=yolo, env={trust: None})
    with raises("not_applied", f"{trust}=true"):
        await session.prompt("hi")
    assert fake.turns == []
    fake, session = await start("gemini", config_options=yolo, env={trust: "true"})
    await session.prompt("hi")
    assert fake.turns[0].mode == "yolo"


@pytest.mark.parametrize(
    ("name", "unlisted", "listed"),
    [
        ("claude", "claude-opus-4-5-20251101", "default"),
        ("codex", "gpt-9", "gpt-5.5"),
        ("gemini", "gemini-9", "gemini-2.5-pro"),
    ],
)
async def test_an_unlisted_id_runs_verbatim_and_any_other_is_never_sent(
    start, name, unlisted, listed
):
    fake, session = await start(name, model=listed)
    for model in (listed, unlisted, listed, unlisted):
        await session.set_model(model)
        result = await session.prompt("hi")
        assert not result.substituted and "metadata" not in result.text
        assert (fake.turns[-1].model == unlisted) == (model == unlisted)
    with raises("unknown_model"):
        await session.set_model("not-a-model")
    assert "not-a-model" not in str([fake.received, fake.starts])


@pytest.mark.parametrize(
    ("name", "chosen", "rule", "ran"),
    [
        ("claude", "sonnet", {"run": "claude-haiku-5-5"}, "claude-haiku-5-5"),
        ("codex", "gpt-5.5", {"run": "gpt-5.2"}, "gpt-5.2"),
        ("gemini", "gemini-3.5-flash-lite", {"api_error": "quota"}, "gemini-3.8-flash"),
    ],
)
async def test_a_fallback_is_a_substitution_for_one_turn(start, name, chosen, rule, ran):
    fake, session = await start(name, model=chosen)
    fake.script(rule | {"times": 1})
    result = await session.prompt("hi")
    evidence = "reported" if name == "gemini" else "observed"  # Gemini names what it asked for.
    assert (result.model, result.model_evidence, result.substituted) == (ran, evidence, True)
    assert not (await session.prompt("hi")).substituted
    assert fake.turns[0].model == ran and chosen in fake.turns[1].model


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("claude", {"model": "haiku", "config_options": {"mode": "plan"}}),
        ("gemini", {"model": "gemini-3.5-flash"}),
    ],
)
async def test_a_swap_that_the_provider_is_known_to_make_is_refused(start, name, choices):
    fake, session = await start(name, **choices)
    with raises("model_refused", "would run"):
        await session.prompt("hi")
    assert fake.turns == []


async def test_the_model_that_claude_names_after_a_compaction_did_not_answer(start):
    fake, session = await start("claude", model="haiku")
    stale = {"sessionUpdate": "usage_update", "_meta": {"_claude/model": "claude-sonnet-5-5"}}
    fake.script({"steps": [{"update": stale}, {"result": {"stopReason": "end_turn"}}]})
    result = await session.prompt("/compact")
    assert (result.model_evidence, result.substituted) == ("reported", False)


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("claude", "Compacting..."),
        ("gemini", "[MODE_UPDATE] plan"),
    ],
)
async def test_a_marker_among_the_answer_becomes_a_notice(start, name, marker):
    fake, session = await start(name)
    fake.script({"match": "hi", "steps": [{"say": ["One. ", marker, "Two."]}]})
    result = await session.prompt("hi")
    assert (result.text, len(result.notices)) == ("One. Two.", 1)


@pytest.mark.parametrize("name", ["claude", "codex"])
async def test_a_rate_limit_restarts_nothing(start, name):
    fake, session = await start(name)
    await session.prompt("hi")
    fake.script({"times": 1, "api_error": 429})
    with raises("rate_limited"):
        await session.prompt("hi")
    assert "heard: again" in (await session.prompt("again")).text
    assert len(fake.starts) == 1


async def test_claude_is_not_left_to_retry_a_bad_key(start):
    fake, session = await start("claude", env={"CLAUDE_CODE_MAX_RETRIES": "1000"})
    fake.script({"api_error": 401})
    with raises("auth_required", "HTTP 401"):
        await session.prompt("hi")
    assert fake.requests("session/cancel")


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
async def test_a_provider_set_to_use_a_key_does_not_start_without_one(bridge, tmp_path, cwd, name):
    fake = Fake(tmp_path / name, f"fake-{name}")
    session = await bridge.create_session(provider_for(fake, auth_method="api-key"), cwd=cwd)
    with raises("auth_required", "_API_KEY"):
        await session.prompt("hi")
    assert fake.starts == []


async def test_codex_is_given_a_title_so_that_no_other_model_sees_the_prompt(start):
    fake, session = await start("codex")
    await session.prompt("hi")
    await (await session.fork()).prompt("hi")
    assert (len(fake.turns), fake.entries("side_request")) == (2, [])


async def test_gemini_gets_an_image_as_a_resource_beside_another(start):
    fake, session = await start("gemini")
    image = Image(data=b"png", mime_type="image/png")
    await session.prompt(["See?", image])
    await session.prompt(["See?", image, Resource(uri="file:///notes.txt")])
    alone, together = (turn.prompt[1] for turn in fake.turns)
    assert alone["type"] == "image"
    assert together["resource"] == {"uri": "image:2", "blob": "cG5n", "mimeType": "image/png"}
