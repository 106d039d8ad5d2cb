"""Each scenario can fail, and none passes on what nobody saw."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from acp_bridge import Provider, Timeouts
from acp_bridge.testing import _scenarios
from acp_bridge.testing._scenarios import SCENARIOS
from acp_bridge.testing._subject import Subject
from acp_bridge.testing._trial import run
from tests.support import ROOT

pytestmark = pytest.mark.anyio

FAKE = [sys.executable, "-m", "fake_providers", "fake"]
FAULTY = [sys.executable, str(ROOT / "tests" / "faulty_agent.py")]
STUBBED = {"api": "openai", "env": {"ACME_URL": "{url}", "ACME_KEY": "{key}"}}
IGNORES_THE_SWITCH = {
    "rules": [{"on": "session/set_config_option", "match": "fake-small", "steps": [{"do": "skip"}]}]
}
LIES = {"rules": [{"run": "fake-small", "report": "fake-large"}]}


def faulty(fault, **witness):
    return Subject(Provider(name="acme", command=[*FAULTY, fault]), **witness)


def scripted(folder, script):
    (folder / "script.json").write_text(json.dumps(script))
    return [*FAKE, "--script", str(folder / "script.json")]


async def play(name, subject):
    return await run(name, SCENARIOS[name], subject)


@pytest.mark.parametrize(
    ("scenario", "fault", "detail"),
    [
        ("first turn", "ignores the model", "acme/large was chosen, but the stub saw small"),
        ("live switch", "ignores the switch", "acme/small was chosen, but the stub saw large"),
        ("options", "ignores the effort", "effort high was chosen, but the stub saw low"),
        ("resume", "forgets on resume", "the conversation was lost in the restart"),
        ("fork", "shares a fork's history", "the source saw its fork's turn"),
        ("API errors", "hides API errors", "HTTP 429 was passed off as an answer"),
        (
            "usage",
            "adds up its usage",
            "tokens in and out were (260, 11), but it reported (380, 45)",
        ),
        ("shutdown", "leaves a daemon", "a process outlived the session"),
    ],
)
async def test_a_scenario_fails_on_its_fault_and_only_then(scenario, fault, detail, monkeypatch):
    assert (await play(scenario, faulty("nothing", **STUBBED))).outcome == "pass"
    monkeypatch.setattr(_scenarios, "_GONE_SECONDS", 0.3)
    verdict = await play(scenario, faulty(fault, **STUBBED))
    assert (verdict.outcome, verdict.detail) == ("fail", detail)
    assert verdict.trace[0]["message"]["method"] == "initialize"


@pytest.mark.parametrize(
    ("scenario", "script", "outcome", "detail"),
    [
        (
            "cancel",
            {"rules": [{"on": "session/cancel", "steps": [{"do": "skip"}]}]},
            "fail",
            "ignored",
        ),
        ("permissions", {"options": {"mode": ["auto"]}}, "fail", "it wrote without asking"),
        ("options", LIES, "fail", "fake-large was reported, but the fake saw fake-small"),
        ("options", {"options": {"effort": None}}, "not offered", "no choice of effort"),
        ("first turn", {"offer": "neither"}, "not offered", "no choice of model"),
        ("live switch", {"options": {"model": ["only"]}}, "not offered", "no choice of model"),
        ("resume", {"without": ["resume", "load"]}, "handed over", "the bridge's transcript"),
        ("fork", {"without": ["fork"]}, "handed over", "the bridge's transcript"),
    ],
)
async def test_a_fake_is_judged_by_its_record(tmp_path, scenario, script, outcome, detail):
    command, timeouts = scripted(tmp_path, script), Timeouts(cancel=0.3, stop=0.3)
    verdict = await play(
        scenario, Subject(Provider(name="fake", command=command, timeouts=timeouts))
    )
    assert verdict.outcome == outcome
    assert detail in verdict.detail


@pytest.mark.slow
async def test_without_a_witness_only_what_the_system_shows_can_pass():
    outcomes = {name: (await play(name, faulty("nothing"))).outcome for name in SCENARIOS}
    assert outcomes == dict.fromkeys(SCENARIOS, "unverified") | {"shutdown": "pass"}


async def test_the_stub_cannot_vouch_for_the_permissions_of_an_agent_it_does_not_know():
    assert (await play("permissions", faulty("nothing", **STUBBED))).outcome == "unverified"


def conformance(*arguments):
    command = [sys.executable, "-m", "pytest", "conformance", "-rs", "-p", "no:cacheprovider"]
    return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("script", "detail"),
    [(IGNORES_THE_SWITCH, "not_applied"), (LIES, "fake-large was chosen, but the fake saw")],
)
@pytest.mark.slow
def test_pytest_catches_the_agent_that_it_is_given(tmp_path, script, detail):
    command = shlex.join(scripted(tmp_path, script))
    done = conformance("--agent", command, "-k", "switch or shutdown")
    assert done.returncode == 1
    assert "1 failed, 1 passed, 24 deselected" in done.stdout
    assert detail in done.stdout


@pytest.mark.slow
def test_pytest_takes_an_agents_api_and_variables_and_skips_what_is_no_pass():
    page = (ROOT / "docs/reference/conformance.md").read_text().replace("\\\n", "")
    [documented] = re.findall(r"^    pytest conformance (.*--agent .*)", page, re.M)
    ours = documented.replace("python agent.py", f"{sys.executable} tests/faulty_agent.py nothing")
    done = conformance(*shlex.split(ours), "-k", "switch or permissions")
    assert "1 passed, 1 skipped" in done.stdout
    assert "unverified: the stub does not know this agent's tools" in done.stdout


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-real"], 1)])
@pytest.mark.slow
def test_a_missing_cli_is_a_skip_unless_real_ones_are_required(
    monkeypatch, tmp_path, flags, status
):
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path))
    done = conformance("-m", "real", "-k", "test_real_cli and usage", *flags)
    assert done.returncode == status
    assert "is missing: run `python -m conformance.install`" in done.stdout
    assert " passed" not in done.stdout
