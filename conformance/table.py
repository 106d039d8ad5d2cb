"""Reading and writing the generated tables in the docs."""

import re
from pathlib import Path

from acp_bridge.testing._scenarios import SCENARIOS
from conformance.versions import EVERY
from fake_providers._profiles import VERSIONS

PAGE = Path(__file__).parents[1] / "docs" / "testing.md"
FAKES = {
    f"{profile}-{version.removesuffix('.0')}": (profile, version)
    for profile, versions in VERSIONS.items()
    for version in versions
}
ROWS = [*(cli.id for cli in EVERY), *FAKES]
_OUTCOMES, _REASONS, _HABITS = "provider", "no pass in", "by itself"  # each one's first heading


def read():
    """The outcome in each cell, by row and scenario."""
    return _cells(_OUTCOMES)


def reasons():
    """Why a real CLI's cell is no pass."""
    _, *lines = _lines(_REASONS)
    return {(row, name): why for name, rows, why in lines for row in rows.split(", ")}


def habits():
    """What each CLI does uncorrected, by row and situation."""
    return _cells(_HABITS)


def write(outcomes, whys):
    """Cells that were not run keep what they say."""
    cells, whys = read() | outcomes, reasons() | whys
    rows = ([row, *(cells.get((row, name), "not run") for name in SCENARIOS)] for row in ROWS)
    _replace([_OUTCOMES, *SCENARIOS], rows)
    grouped = {}
    for name in SCENARIOS:
        for row in (cli.id for cli in EVERY):
            if cells.get((row, name)) != "pass" and (row, name) in whys:
                grouped.setdefault((name, whys[row, name]), []).append(row)
    lines = ([name, ", ".join(rows), why] for (name, why), rows in grouped.items())
    _replace([_REASONS, "on", "why"], lines)


def write_habits(found):
    cells = habits() | found
    situations = list(dict.fromkeys(situation for _, situation in found))
    rows = [cli.id for cli in EVERY if (cli.id, situations[0]) in cells]
    _replace([_HABITS, *situations], ([row, *(cells[row, s] for s in situations)] for row in rows))


def _find(heading, text):
    return re.search(rf"^\| {heading} \|.*\n(?:\|.*\n)*", text, re.MULTILINE)


def _lines(heading):
    header, _, *rows = _find(heading, PAGE.read_text())[0].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows)]


def _cells(heading):
    header, *rows = _lines(heading)
    return {
        (row[0], column): cell
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
    }


def _replace(header, rows):
    text = PAGE.read_text()
    table = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))
    start, end = _find(header[0], text).span()
    PAGE.write_text(text[:start] + table + text[end:])
