"""The gateway and budgets from the command line and the config file."""

import pytest

from fake_providers import Fake
from fake_providers.stubs import AnthropicStub
from tests.cli_support import cli, config_file, json_lines
from tests.gateway.test_turns import OPUS, SONNET, ask


@pytest.mark.slow
def test_flags_override_the_config_file_and_errors_name_the_flags(tmp_path):
    Fake(tmp_path / "fake", "fake-claude").script({"steps": [ask(), ask(OPUS, "subagent"), ask()]})
    run = ["run", "fake-claude", "Go.", "--model", "sonnet"]
    with AnthropicStub() as stub:
        fields = f'base_url = "{stub.url}"\nenv.ANTHROPIC_API_KEY = "dummy"\ngateway = "enforce"'
        config_file(tmp_path, f'[providers.fake-claude]\n{fields}\nallowed_models = ["*-haiku-*"]')
        assert "--allow-model GLOB" in cli(*run, status=3).stderr
        assert [request.model for request in stub.requests] == [SONNET]

        shown = cli(*run, "--allow-model", "*-opus-*", "-v").stderr
        assert f"request: {OPUS} (subagent), 200, 107 tokens" in shown
        closing, also = shown.partition("\nmodel: ")[2].splitlines()[:2]
        assert closing.startswith(f"{SONNET} (witnessed); 321 tokens, $0.00")
        assert closing.endswith(" (estimated)") and also == f"also: {OPUS} (subagent)"

        *events, last = json_lines(*run, "--gateway", "observe", "--max-tokens", "200", status=7)
        refused = [event["refused"] for event in events if event["kind"] == "model_request"]
        assert refused == [False, False, True]
        assert last["error"]["partial"]["usage"]["total_tokens"] == 214


@pytest.mark.slow
def test_a_budget_without_the_gateway(fake):
    fake.script({"steps": [{"tool": "Read"}, {"tool": "Read"}]})
    assert (
        "1 tool call" in cli("run", "fake-codex", "Go.", "--max-tool-calls", "1", status=7).stderr
    )
    assert (
        "--gateway observe" in cli("run", "fake-codex", "Go.", "--max-cost", "2", status=3).stderr
    )


@pytest.mark.slow
def test_verify_refuses_a_gateway_with_nothing_behind_it():
    assert "needs a stub" in cli("verify", "--gateway", "fake", status=2).stderr


@pytest.mark.slow
def test_the_closing_line_says_if_a_part_of_the_cost_is_unknown(tmp_path):
    steps = [ask(), ask("a-model-with-no-price", "subagent")]
    Fake(tmp_path / "fake", "fake-claude").script({"steps": steps})
    with AnthropicStub() as stub:
        fields = f'base_url = "{stub.url}"\nenv.ANTHROPIC_API_KEY = "dummy"\ngateway = "observe"'
        config_file(tmp_path, f"[providers.fake-claude]\n{fields}")
        shown = cli("run", "fake-claude", "Go.", "--model", "sonnet").stderr
    assert "; 214 tokens, $0.00" in shown and " (estimated, incomplete)\n" in shown
