"""`acp-bridge verify`, as a user runs it."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.docs.pages import blocks
from tests.testing.test_scenarios import FAKE, FAULTY, IGNORES_THE_SWITCH, LIES, ROOT, scripted

WITHOUT_PYTEST = (
    "import sys; sys.modules['pytest'] = None; from acp_bridge._cli import main; main()"
)


@pytest.fixture
def verify(tmp_path):
    def run(*arguments, config=""):
        (tmp_path / "config.toml").write_text(config)
        command = [sys.executable, "-c", WITHOUT_PYTEST, "verify", "--config", "config.toml"]
        return subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)

    return run


def mine(command, more=""):
    return f"[providers.mine]\ncommand = {json.dumps(command)}\n{more}"


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_the_table_shows_each_outcome_and_the_model_that_was_seen(verify, tmp_path):
    done = verify("fake-gemini")
    assert done.returncode == 0, done.stderr
    rows = [[c.strip() for c in line.split("  ") if c] for line in done.stdout.splitlines()]
    assert rows[0] == ["scenario", "outcome", "model seen", "detail"]
    assert rows[2][:3] == ["live switch", "pass", "gemini-3.5-flash-lite, gemini-3.8-flash"]
    assert (rows[3][:2], rows[5][:2]) == (["options", "not offered"], ["fork", "pass"])
    assert done.stderr == "fake-gemini: 23 pass, 3 not offered\n"
    assert [path.name for path in tmp_path.iterdir()] == ["config.toml"]


@pytest.mark.parametrize(
    ("script", "detail", "models"),
    [
        (IGNORES_THE_SWITCH, "not_applied", ["fake-large"]),
        (LIES, "fake-large was chosen, but the fake saw fake-small", ["fake-small"]),
    ],
)
@pytest.mark.slow
def test_a_mismatch_fails_and_the_report_has_its_trace(verify, tmp_path, script, detail, models):
    done = verify(
        *("mine", "--json", "--report", "report.json"),
        *("--scenario", "live switch", "--scenario", "shutdown"),
        config=mine(scripted(tmp_path, script)),
    )
    assert done.returncode == 1
    switch, _, summary = lines(done)
    assert (switch["outcome"], switch["models"]) == ("fail", models)
    assert detail in switch["detail"]
    assert summary["outcomes"] == {"fail": 1, "pass": 1}
    failed, passed = json.loads((tmp_path / "report.json").read_text())["scenarios"]
    assert "session/set_config_option" in [e["message"].get("method") for e in failed["trace"]]
    assert passed["trace"] == []


@pytest.mark.slow
def test_an_agent_that_only_says_it_switched_is_caught_by_the_stub(verify):
    done = verify(
        *("mine", "--scenario", "live switch", "--api", "openai"),
        *("--env", "ACME_URL={url}", "--env", "ACME_KEY={key}"),
        config=mine([*FAULTY, "ignores the switch"]),
    )
    assert done.returncode == 1
    assert "acme/small was chosen, but the stub saw large" in done.stdout


@pytest.mark.slow
def test_an_agent_that_nothing_witnesses_is_no_success(verify):
    done = verify("mine", "--scenario", "first turn", config=mine([*FAULTY, "nothing"]))
    assert done.returncode == 5
    assert "unverified" in done.stdout
    assert "--api" in done.stderr


@pytest.mark.slow
def test_an_agent_that_cannot_start_is_tried_once(verify):
    done = verify("mine", "--json", config=mine([*FAKE, "--version", "0"]))
    first, *others, _ = lines(done)
    assert (done.returncode, first["outcome"]) == (1, "fail")
    assert 'no version "0"' in first["detail"]
    assert {other["outcome"] for other in others} == {"unverified"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["fake", "--scenario", "froke"], 2, 'Did you mean "fork"?'),
        (["fake", "--env", "NAME"], 2, "NAME=VALUE"),
        (["fake", "--api", "openai"], 2, "has its own witness"),
        (["fake", "--report", "no/such/folder.json"], 2, "Cannot write the report"),
        (["mine", "--env", "URL={url}"], 2, "needs a stub"),
        (["mine"], 5, 'Cannot run "no-such-agent"'),
    ],
)
def test_a_mistake_is_named_and_no_scenario_is_judged(verify, arguments, status, message):
    done = verify(*arguments, config=mine(["no-such-agent"]))
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


@pytest.mark.slow
def test_the_documented_example_prints_what_the_docs_show(verify):
    (_, command), [shown] = blocks("guides/testing.md", "sh"), blocks("guides/testing.md", "text")
    assert verify(*shlex.split(command)[2:]).stdout == shown


@pytest.mark.parametrize(
    ("script", "scenario", "traits"),
    [
        ({"options": {"mode": ["auto", "careful"]}}, "permissions", {"asking_modes": ["careful"]}),
        ({"rules": [{"run": "fake-small"}]}, "live switch", None),
    ],
)
@pytest.mark.slow
def test_only_traits_that_made_a_scenario_pass_are_told(verify, tmp_path, script, scenario, traits):
    config = mine(scripted(tmp_path, script))
    assert lines(verify("mine", "--json", "--scenario", scenario, config=config))[-1].get(
        "traits"
    ) == (traits)


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        ("settings", "PATH=TEMPLATE"),
        ("../settings=config.toml", "from the agent's home"),
        ("settings=missing", "Cannot read the template missing"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(verify, file, problem):
    done = verify("fake", "--file", file)
    assert (done.returncode, done.stdout) == (2, "")
    assert problem in done.stderr


@pytest.mark.parametrize(
    ("fault", "scenario", "lines"),
    [
        ("hides API errors", "API errors", "empty_turn_fails = true"),
        ("ignores the switch", "live switch", 'restart_for = ["model"]'),
    ],
)
@pytest.mark.slow
def test_the_lines_that_mend_a_real_client_are_printed(verify, fault, scenario, lines):
    stub = ("--api", "openai", "--env", "ACME_URL={url}", "--env", "ACME_KEY={key}")
    command = [sys.executable, str(ROOT / "tests/faulty_agent.py"), fault]
    done = verify("mine", *stub, "--scenario", scenario, config=mine(command))
    assert done.returncode == 1
    assert done.stdout.endswith(f"\n[providers.mine.traits]\n{lines}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tools", "scenario", "advice"),
    [
        ("[]", "usage", "List at least one tool"),
        ('[{"type": "function", "function": {"name": "nod"}}]', "sandbox", '["~/.acme"]'),
    ],
)
def test_an_agent_without_the_usual_tools_is_told_what_to_do(
    verify, tmp_path, tools, scenario, advice
):
    source = (ROOT / "tests/quirky_agent.py").read_text()
    (agent := tmp_path / "agent.py").write_text(
        source.replace('"tools": tools', f'"tools": {tools}')
    )
    (tmp_path / "template").write_text('{"url": "{url}", "key": "{key}", "models": ["small"]}')
    flags = ["--api", "chat", "--file", ".acme/settings.json=template", "--scenario", scenario]
    done = verify("mine", *flags, config=mine([sys.executable, "-IS", str(agent)]))
    assert advice in done.stdout
