"""The pytest plugin, in a project of a user's."""

import re
import subprocess
import sys
import tomllib

from tests.support import ROOT

PLUGIN = "acp_bridge.testing.plugin"


def test_the_documented_tests_pass(tmp_path, monkeypatch):
    [example] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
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
