"""Reading and writing the generated tables in the docs.

The page shows only the outcomes that are no pass. It also names the versions that were run and, in
a comment, the scenarios, so that a new one of either is never taken to have passed.
"""

import re
from pathlib import Path

from acp_bridge.testing._scenarios import SCENARIOS
from conformance.versions import EVERY
from fake_providers._profiles import VERSIONS

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "conformance.md"
FAKES = {
    f"{profile}-{version.removesuffix('.0')}": (profile, version)
    for profile, versions in VERSIONS.items()
    for version in versions
}
ROWS = [*(cli.id for cli in EVERY), *FAKES]
_VERSIONS, _EXCEPTIONS = ["agent", "versions"], ["scenario", "on", "outcome", "why"]
_HABITS = "by itself"  # its first heading
_SCENARIOS_RUN = re.compile(r"(?<=<!-- Scenarios run: ).*(?= -->)")


def read():
    """The outcome in each cell, by row and scenario."""
    _, *agents = _lines(_VERSIONS)
    rows = [f"{agent}-{version}" for agent, versions in agents for version in versions.split(", ")]
    names = _SCENARIOS_RUN.search(PAGE.read_text())[0].split(", ")
    cells = {(row, name): "pass" for row in rows for name in names}
    return cells | {cell: outcome for cell, (outcome, _) in _exceptions().items()}


def reasons():
    """Why each cell that is no pass is none."""
    return {cell: why for cell, (_, why) in _exceptions().items()}


def habits():
    """What each agent does uncorrected, by row and situation."""
    header, *rows = _lines([_HABITS])
    return {
        (row[0], situation): cell
        for row in rows
        for situation, cell in zip(header[1:], row[1:], strict=True)
    }


def write(outcomes, whys):
    """Cells that were not run keep what they say."""
    cells, whys = read() | outcomes, reasons() | whys
    versions, grouped = {}, {}
    for row in ROWS:
        agent, _, version = row.rpartition("-")
        versions.setdefault(agent, []).append(version)
    for name in SCENARIOS:
        for row in ROWS:
            if (outcome := cells.get((row, name), "not run")) != "pass":
                grouped.setdefault((name, outcome, whys.get((row, name), "")), []).append(row)
    PAGE.write_text(_SCENARIOS_RUN.sub(", ".join(SCENARIOS), PAGE.read_text()))
    _replace(_VERSIONS, ([agent, ", ".join(each)] for agent, each in versions.items()))
    lines = ([name, ", ".join(rows), *verdict] for (name, *verdict), rows in grouped.items())
    _replace(_EXCEPTIONS, lines)


def write_habits(found):
    cells = habits() | found
    situations = list(dict.fromkeys(situation for _, situation in found))
    rows = [cli.id for cli in EVERY if (cli.id, situations[0]) in cells]
    _replace([_HABITS, *situations], ([row, *(cells[row, s] for s in situations)] for row in rows))


def _exceptions():
    _, *lines = _lines(_EXCEPTIONS)
    return {(row, name): verdict for name, rows, *verdict in lines for row in rows.split(", ")}


def _find(header, text):
    """A table is known by its first heading."""
    return re.search(rf"^\| {header[0]} \|.*\n(?:\|.*\n)*", text, re.MULTILINE)


def _lines(header):
    first, _, *rows = _find(header, PAGE.read_text())[0].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (first, *rows)]


def _replace(header, rows):
    text = PAGE.read_text()
    table = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))
    start, end = _find(header, text).span()
    PAGE.write_text(text[:start] + table + text[end:])
