"""What the manual promised at the last release, and that every face has all of the API."""

import inspect

import pytest

from acp_bridge import Bridge, Session
from tests.support import ROOT
from tests.surface import surface

RELEASED = set((ROOT / "tests/released.txt").read_text().splitlines())
PYTHON_ONLY = {"tools"}  # functions


@pytest.fixture(scope="module")
def current():
    return surface()


def test_nothing_that_was_released_is_gone(current):
    assert sorted(line for line in RELEASED - current if " requires " not in line) == []


def test_nothing_that_was_released_requires_more(current):
    added = [line for line in current - RELEASED if " requires " in line]
    assert sorted(line for line in added if line.partition(" requires ")[0] in RELEASED) == []


@pytest.mark.parametrize("cls", [Bridge, Session])
def test_json_rpc_has_every_method_and_parameter(current, cls):
    wanted = set()
    for name, method in inspect.getmembers(cls, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            names = set(inspect.signature(method).parameters) - {"self"} - PYTHON_ONLY
            names = {"session_id" if each == "id_or_name" else each for each in names}
            wanted |= {f"rpc {name}", *(f"rpc {name} takes {each}" for each in names)}
    assert sorted(wanted - current) == []
