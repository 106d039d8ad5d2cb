"""Reading and writing the table of outcomes in docs/testing.md."""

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
_TABLE = re.compile(r"^\| provider \|.*\n(?:\|.*\n)*", re.MULTILINE)


def read():
    """The outcome in each cell, by row and scenario."""
    lines = _TABLE.search(PAGE.read_text())[0].splitlines()
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {
        (row[0], scenario): outcome
        for row in rows
        for scenario, outcome in zip(header[1:], row[1:], strict=True)
    }


def write(outcomes):
    """Cells that were not run keep what they say."""
    cells = read() | outcomes
    lines = [
        ["provider", *SCENARIOS],
        ["---"] * (len(SCENARIOS) + 1),
        *([row, *(cells.get((row, name), "not run") for name in SCENARIOS)] for row in ROWS),
    ]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    PAGE.write_text(_TABLE.sub(table, PAGE.read_text(), count=1))
