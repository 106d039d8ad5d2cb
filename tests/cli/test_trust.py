"""What the command line does in a folder that has settings of its own."""

import pytest

from acp_bridge.testing._lived_in import LIVED_IN, MARKER, furnish
from tests.cli_support import cli, config_file, json_lines

TRUSTING = "[providers.fake-claude]\ntrust_folder = true"


@pytest.fixture
def folder(fake, cwd):
    furnish(LIVED_IN["claude"], LIVED_IN["claude"].meddling, cwd, "http://localhost:1")
    return cwd


@pytest.mark.parametrize(
    ("flags", "config", "runs"),
    [
        ([], "", False),
        (["--trust-folder"], "", True),
        ([], TRUSTING, True),
        (["--no-trust-folder"], TRUSTING, False),
        (["--permissions", "all"], "", True),
        (["--permissions", "all", "--no-trust-folder"], "", False),
    ],
)
def test_its_hook_runs_only_with_trust(folder, tmp_path, flags, config, runs):
    config_file(tmp_path, config)
    done = cli("run", "fake-claude", "hi", *flags, cwd=folder)
    assert (folder / MARKER).exists() == runs
    if not runs:
        assert str(folder / ".claude/settings.json") in done.stderr
        assert "--trust-folder" in done.stderr


def test_a_session_does_not_remember_trust(folder):
    cli("run", "fake-claude", "hi", "--session", "s", "--trust-folder", cwd=folder)
    (folder / MARKER).unlink()
    cli("run", "fake-claude", "hi", "--session", "s", cwd=folder)
    assert not (folder / MARKER).exists()


def test_listing_models_runs_no_hook_unless_trusted(folder):
    cli("models", "fake-claude", cwd=folder)
    assert not (folder / MARKER).exists()
    cli("models", "fake-claude", "--trust-folder", cwd=folder)
    assert (folder / MARKER).exists()


def test_doctor_says_what_a_run_would_do_here(folder, tmp_path):
    def finding(*flags):
        found = json_lines("doctor", "fake-claude", *flags, cwd=folder)
        return next(line for line in found if line["check"] == "folder")

    untrusted = finding()
    assert untrusted["status"] == "warning" and "--trust-folder" in untrusted["fix"]
    assert str(folder / ".claude/settings.json") in untrusted["detail"]
    assert finding("--trust-folder")["detail"].startswith("trusted")
    assert not (folder / MARKER).exists()
    assert "nothing is kept out" not in cli("doctor", "fake-claude", cwd=folder).stdout
    assert "nothing is kept out" in cli("doctor", "fake-claude", cwd=tmp_path).stdout
