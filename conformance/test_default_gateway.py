"""With default settings: the chosen model runs, and the gateway breaks nothing that works."""

import json
import shlex
import sys

import pytest

from acp_bridge import BridgeError
from acp_bridge._providers.bases import BASES
from conformance.real import ANSWER, session_on
from fake_providers.stubs import DailyQuota, HttpError, Shell, Text
from tests.support import raises, until

pytestmark = pytest.mark.anyio

# Claude has no gateway on Anthropic's own address, and neither has any agent under a login.
with_and_without = pytest.mark.parametrize("gateway", ["auto", "off"])
OWN_CALL = """
import os, sys, urllib.request
print(*os.environ.values())
url = os.environ.get(sys.argv[1]) or sys.argv[2]
body, headers = b'{"model": "the-tools-own"}', {"authorization": "Bearer the-tools-key"}
urllib.request.urlopen(urllib.request.Request(url + "/responses", body, headers))
"""


def settle_in(rig, name, settings):
    path = rig.home / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.mark.parametrize(
    "name", ["claude", "codex", "gemini", "opencode", "copilot", "qwen", "kimi"]
)
async def test_the_totals_are_the_stubs_and_a_tool_has_only_its_own_key(find_cli, name):
    cli = find_cli(name)
    with cli.rig() as rig:
        variable = BASES[name].base_url_variable
        call = shlex.join([sys.executable, "-c", OWN_CALL, variable, rig.stub.url])
        rig.stub.script(Shell(call), Text())
        async with session_on(rig, permissions="all") as session:
            result = await session.prompt("Run the tests.")
            assert (result.model_evidence, result.substituted) == ("witnessed", False)
            [own] = [r for r in rig.stub.requests if r.body.get("model") == "the-tools-own"]
            assert own.headers["authorization"] == "Bearer the-tools-key"
            assert rig.key not in str(own.headers)
            each = Text.input_tokens + Text.output_tokens
            await until(lambda: session.usage.total_tokens == each * (len(rig.stub.requests) - 1))
        assert str(rig.home) in rig.stub.turns[-1].text  # The tool did print its variables.
        assert {request.key for request in rig.stub.turns if request is not own} == {rig.key}
        assert not any(rig.key in request.text for request in rig.stub.requests)


@with_and_without
async def test_claude_runs_no_other_model_or_effort_whatever_its_settings_say(find_cli, gateway):
    with find_cli("claude").rig(gateway=gateway) as rig:
        settings = {"fallbackModel": ["haiku"], "maxEffortLevel": "medium"}
        settle_in(rig, ".claude/settings.json", settings)
        async with session_on(rig, model="sonnet") as session:
            rig.stub.script(HttpError(404, times=None, model="claude-sonnet-5-5"))
            with pytest.raises(BridgeError, match=r"404|may not exist"):
                await session.prompt("hi")
            assert {turn.model for turn in rig.stub.turns} == {"claude-sonnet-5-5"}

            rig.stub.script()
            asked = len(rig.stub.turns)
            await session.set_config_option("effort", "high")
            with raises("model_refused", '"medium" .* because of maxEffortLevel'):
                await session.prompt("hi")
            await session.configure(model="haiku", config_options={"effort": None, "mode": "plan"})
            with raises("model_refused", 'Sonnet in place of "haiku" in the mode "plan"'):
                await session.prompt("hi")
            assert len(rig.stub.turns) == asked

            await session.set_config_option("mode", "default")
            assert (await session.prompt("hi")).text == ANSWER
            assert "haiku" in rig.stub.turns[-1].model


@with_and_without
async def test_an_alias_that_the_users_settings_map_means_that_model(find_cli, gateway):
    with find_cli("claude").rig(gateway=gateway) as rig:
        settings = {
            "env": {"ANTHROPIC_DEFAULT_SONNET_MODEL": "glm-9"},
            "modelOverrides": {"claude-haiku-5-5": "small-deployment"},
        }
        settle_in(rig, ".claude/settings.json", settings)
        async with session_on(rig) as session:
            for alias, meant in (("sonnet", "glm-9"), ("haiku", "small-deployment")):
                await session.set_model(alias)
                result = await session.prompt("hi")
                assert (rig.stub.turns[-1].model, result.substituted) == (meant, False)


@with_and_without
@pytest.mark.parametrize(
    ("version", "remapped", "lite"),
    [
        ("gemini-0.72", "gemini-3.5-flash", "gemini-3.5-flash-lite"),
        ("gemini-0.47", "gemini-2.5-flash", "gemini-3.1-flash-lite"),
    ],
)
async def test_gemini_neither_remaps_nor_falls_back(find_cli, gateway, version, remapped, lite):
    with find_cli(version).rig(gateway=gateway) as rig:
        async with session_on(rig, model=remapped) as session:
            with raises("model_refused", remapped):
                await session.prompt("hi")
            await session.set_model(lite)
            rig.stub.script(DailyQuota(model=lite, times=None))
            with pytest.raises(BridgeError) as caught:
                await session.prompt("hi")
            assert caught.value.retryable

            rig.stub.script()
            assert (await session.prompt("hi")).text == ANSWER
            assert {turn.model for turn in rig.stub.turns} == {lite}


async def test_qwen_sends_its_key_to_the_address_that_its_own_settings_name(find_cli):
    with find_cli("qwen").rig() as rig, type(rig.stub)() as theirs:
        listed = [{"id": "stub-b", "envKey": "OPENAI_API_KEY", "baseUrl": theirs.url}]
        settle_in(rig, ".qwen/settings.json", {"modelProviders": {"openai": listed}})
        async with session_on(rig, model="stub-b") as session:
            result = await session.prompt("hi")
        assert (result.text, result.notices) == (ANSWER, ())
        assert [(turn.model, turn.key) for turn in theirs.turns] == [("stub-b", rig.key)]


async def test_qwen_does_not_fall_back(find_cli):
    with find_cli("qwen").rig() as rig:
        listed = [{"id": "stub-c", "envKey": "OPENAI_API_KEY", "baseUrl": rig.stub.url}]
        settings = {"modelFallbacks": "stub-c", "modelProviders": {"openai": listed}}
        settle_in(rig, ".qwen/settings.json", settings)
        rig.stub.script(HttpError(503, times=None, model="stub-b", headers={"retry-after": "0.01"}))
        async with session_on(rig, model="stub-b") as session:
            with raises("provider_error", "503"):
                await session.prompt("hi")
        assert {turn.model for turn in rig.stub.turns} == {"stub-b"}


async def test_opencodes_own_names_for_a_model_and_an_effort_mean_those(find_cli):
    entry = {"id": "vendor-7", "reasoning": True, "variants": {"deep": {"reasoningEffort": "high"}}}
    with find_cli("opencode").rig() as rig:
        settings = {"provider": {"endpoint": {"models": {"fast": entry}}}}
        settle_in(rig, ".config/opencode/opencode.json", settings)
        async with session_on(rig, model="fast", config_options={"effort": "deep"}) as session:
            result = await session.prompt("hi")
        assert (result.model_evidence, result.substituted) == ("witnessed", False)
        assert [(turn.model, turn.effort) for turn in rig.stub.turns] == [("vendor-7", "high")]


async def test_an_agent_that_looks_at_the_path_of_its_address_finds_the_same(find_cli):
    with find_cli("copilot").rig(env={"COPILOT_PROVIDER_TYPE": "azure"}) as rig:
        url = rig.stub.url.replace("/v1", "/openai/v1")
        async with session_on(rig, rig.provider.model_copy(update={"base_url": url})) as session:
            assert (await session.prompt("hi")).model_evidence == "witnessed"
        assert [turn.path for turn in rig.stub.turns] == ["/openai/v1/chat/completions"]
