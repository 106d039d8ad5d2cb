"""Every scenario on every fake and real CLI, or on the agent given with `--agent`."""

import json
import re

import pytest

from acp_bridge import Provider
from acp_bridge.testing._scenarios import SCENARIOS
from acp_bridge.testing._subject import Subject
from acp_bridge.testing._trial import run
from conformance import table
from conformance.versions import SHARED_ENV, WITH_LOOK_ALIKE
from fake_providers import Fake

pytestmark = pytest.mark.anyio

NO_WAY_OF_ITS_OWN = "it has no safe way of its own, and is given the transcript"


@pytest.fixture(params=SCENARIOS)
def play(request, record_property):
    """Runs one scenario. Whatever is neither a pass nor a failure is a skip, with its reason."""

    async def play(subject, row=None):
        name = request.param
        verdict = await run(name, SCENARIOS[name], subject)
        if row:
            record_property("cell", [row, name, verdict.outcome])
            why = NO_WAY_OF_ITS_OWN if verdict.outcome == "handed over" else verdict.detail
            record_property("why", [row, name, " ".join(why.replace("|", "/").split())])
        if verdict.outcome == "fail":
            print(*map(json.dumps, verdict.trace), sep="\n")
            pytest.fail(verdict.detail, pytrace=False)
        if row and not request.config.getoption("--write-table"):
            stale = f"The table in {table.PAGE.name} is stale. Run again with --write-table."
            assert table.read().get((row, name)) == verdict.outcome, stale
        if verdict.outcome != "pass":
            pytest.skip(f"{verdict.outcome}: {verdict.detail}")

    return play


@pytest.mark.parametrize("row", table.FAKES)
@pytest.mark.slow
async def test_fake(row, play, tmp_path):
    fake = Fake(tmp_path, *table.FAKES[row])
    await play(Subject(Provider(name=fake.profile, command=fake.command)), row)


@pytest.mark.parametrize("name", ["cancelled command", "shutdown"])
async def test_an_agent_that_says_much_before_its_command_passes(name, tmp_path, monkeypatch):
    """Qwen sends half a megabyte just after its start, in whichever turn is running by then."""
    script = Fake.script
    much = {"think": "walrus " * 1000, "count": 200}

    def script_with_thoughts(fake, *rules, **settings):
        script(fake, *({**rule, "steps": [much, *rule["steps"]]} for rule in rules), **settings)

    monkeypatch.setattr(Fake, "script", script_with_thoughts)
    provider = Provider(name="fake", command=Fake(tmp_path).command)
    verdict = await run(name, SCENARIOS[name], Subject(provider))
    assert verdict.outcome == "pass", verdict.detail


async def test_ask_fails_if_the_turn_ends_before_the_question(tmp_path, monkeypatch):
    script = Fake.script

    def script_without_stalls(fake, *rules, **settings):
        script(fake, *(rule for rule in rules if {"do": "stall"} not in rule["steps"]), **settings)

    monkeypatch.setattr(Fake, "script", script_without_stalls)
    provider = Provider(name="fake", command=Fake(tmp_path).command)
    verdict = await run("ask", SCENARIOS["ask"], Subject(provider))
    assert (verdict.outcome, verdict.detail) == (
        "fail",
        "the turn did not outlast the question, and ended as end_turn",
    )


async def test_real_cli(any_cli, play):
    await play(Subject(any_cli.provider, env=SHARED_ENV), any_cli.id)


async def test_agent(agent, play):
    await play(agent)


def test_the_table_has_every_provider_and_scenario_and_no_other():
    cells = table.read()
    assert list(cells) == [(row, name) for row in table.ROWS for name in SCENARIOS]
    assert set(cells.values()) <= {"pass", "not offered", "handed over"}


def test_each_cell_that_is_no_pass_says_why():
    unmet = {cell for cell, outcome in table.read().items() if outcome != "pass"}
    assert {cell for cell, why in table.reasons().items() if why} == unmet


@pytest.fixture
def page(tmp_path, monkeypatch):
    """A copy of the page, for `table` to write."""
    (copy := tmp_path / "page.md").write_text(table.PAGE.read_text())
    monkeypatch.setattr(table, "PAGE", copy)
    return copy


def test_writing_changes_only_the_cells_that_were_run(page):
    text, before, cell = page.read_text(), table.read(), ("fake-1.0", "fork")
    table.write({cell: "not offered"}, {cell: "it cannot"})
    assert (table.read(), table.reasons()[cell]) == (before | {cell: "not offered"}, "it cannot")
    table.write({cell: "pass"}, {cell: "it can"})
    assert page.read_text() == text


def test_a_new_scenario_or_version_is_not_taken_to_have_passed(page, monkeypatch):
    before = table.read()
    monkeypatch.setattr(table, "SCENARIOS", [*SCENARIOS, "novel"])
    monkeypatch.setattr(table, "ROWS", [*table.ROWS, "fake-9.9"])
    assert table.read() == before
    table.write({}, {})
    added = {cell: outcome for cell, outcome in table.read().items() if cell not in before}
    assert {("fake-1.0", "novel"), ("fake-9.9", "fork")} <= added.keys()
    assert set(added.values()) == {"not run"}


def test_the_page_describes_every_scenario():
    assert re.findall(r"^- \*\*(.*?)\.\*\*", table.PAGE.read_text(), re.M) == list(SCENARIOS)


def test_each_fake_has_the_outcomes_of_its_real_cli():
    cells = table.read()
    real = {cell: outcome for cell, outcome in cells.items() if f"fake-{cell[0]}" in table.FAKES}
    assert {row for row, _ in real} == {cli.id for cli in WITH_LOOK_ALIKE}
    real |= {(row, "sandbox"): "not offered" for row, _ in real}  # Fakes are not confined.
    assert {(row, name): cells[f"fake-{row}", name] for row, name in real} == real
