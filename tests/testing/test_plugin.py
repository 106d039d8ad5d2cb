"""The pytest plugin, in a project of a user's."""

import subprocess
import sys
import tomllib

import pytest

from tests.docs.pages import blocks
from tests.support import ROOT

PLUGIN = "acp_bridge.testing.plugin"


@pytest.mark.slow
def test_the_documented_tests_pass(tmp_path, monkeypatch):
    example, _ = blocks("guides/testing.md", "py")  # The other needs a real agent.
    (tmp_path / "test_mine.py").write_text(example)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "anyio.pytest_plugin", "-p", PLUGIN, "-Werror"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert not (tmp_path / "fake").exists() and not (tmp_path / "state").exists()


def test_pytest_finds_the_plugin_by_itself():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert list(project["entry-points"]["pytest11"].values()) == [PLUGIN]


def test_loading_it_loads_no_fake_stub_or_scenario():
    code = f"import sys, {PLUGIN}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.startswith(("fake_", "acp_bridge.testing._"))]


USES_A_FIXTURE_LATE = """
import sys

def test_nothing_is_loaded_yet():
    ours = {name for name in sys.modules if name.startswith(("acp_bridge", "fake_", "pydantic"))}
    assert ours == {"acp_bridge", "acp_bridge.testing", "acp_bridge.testing.plugin"}

def test_a_fixture_works(acp_provider):
    assert acp_provider.name == "fake"
"""


@pytest.mark.parametrize(
    ("flags", "conftest"),
    [([], ""), (["-p", PLUGIN], ""), ([], f"pytest_plugins = [{PLUGIN!r}]")],
    ids=["entry point", "flag", "conftest"],
)
@pytest.mark.slow
def test_however_it_is_named_it_loads_once_and_costs_nothing_until_used(tmp_path, flags, conftest):
    (tmp_path / "test_mine.py").write_text(USES_A_FIXTURE_LATE)
    (tmp_path / "conftest.py").write_text(conftest)
    command = [sys.executable, "-m", "pytest", "-Werror", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr


def test_every_public_name_loads_on_first_use():
    code = "import acp_bridge as b; assert {*b.__all__} <= {*dir(b)}; from acp_bridge import *"
    subprocess.run([sys.executable, "-c", code], check=True)
