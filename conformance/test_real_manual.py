"""The manual's main examples, as written, on the real claude."""

import os
import subprocess
import sys

import pytest

from conformance.real import ANSWER
from fake_providers.stubs import Shell, Text
from tests.docs.pages import blocks


@pytest.fixture
def claude(find_cli):
    """Its rig, and a way to run a command as a user who has it on PATH and a key."""
    cli = find_cli("claude")
    with cli.rig() as rig:
        env = {name: value for name, value in rig.provider.env.items() if value is not None}
        folders = [os.path.dirname(program) for program in (cli.executable, sys.executable)]
        env["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])

        def run(*command, stdin="", status=0):
            options = {"env": env, "cwd": rig.cwd, "capture_output": True, "text": True}
            done = subprocess.run(command, input=stdin, **options)
            assert done.returncode == status, done.stdout + done.stderr
            return done.stdout

        yield rig, run


def test_the_quickstart(claude):
    rig, run = claude
    _, script = blocks("quickstart.md", "sh")
    assert run("sh", "-ec", script).count(ANSWER) == 2
    assert all("sonnet" in turn.model for turn in rig.stub.turns)
    assert "Explain this repo" in rig.stub.turns[1].text


def test_a_confined_edit_with_a_diff(claude):
    rig, run = claude
    rig.stub.script(Shell(f"echo 1.0 > VERSION; echo 1.0 > {rig.home}/outside"))
    printed = run(sys.executable, "-c", blocks("guides/edit-safely.md", "python")[0])
    assert "added VERSION" in printed and "+1.0" in printed
    assert not (rig.cwd / "VERSION").exists() and not (rig.home / "outside").exists()


def test_a_typed_review(claude):
    rig, run = claude
    rig.stub.script(Text('{"verdict": "hold", "reasons": ["It has no test."]}'))
    [program] = blocks("guides/review-in-ci.md", "python")
    assert run(sys.executable, "-c", program, stdin="+walrus", status=1) == "It has no test.\n"
    assert "+walrus" in rig.stub.turns[0].text


def test_a_real_agent_in_a_users_test(find_cli, monkeypatch):
    folder = os.path.dirname(find_cli("claude").executable)
    monkeypatch.setenv("PATH", os.pathsep.join([folder, os.environ["PATH"]]))
    names = {}
    exec(blocks("guides/testing.md", "py")[1], names)
    names["test_claude_writes_only_in_its_folder"]()
