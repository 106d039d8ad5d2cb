"""Choosing the back end as a machine would: by what works on it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from acp_bridge._sandbox import bubblewrap, landlock

PYTHON = os.path.realpath(sys.executable)
"""Not the tests' own environment, which would bring this project into the sandbox."""


def choose_backend(name, directory, monkeypatch):
    """`name` is bubblewrap, landlock or none. Without it a test is skipped, or in CI fails."""
    bwrap = shutil.which("bwrap")
    if name == "bubblewrap":
        is_there = bwrap and bubblewrap.works(bwrap, nested=True)
    else:
        is_there = name == "none" or landlock.version() >= landlock.GOVERNS_TRUNCATION
        put(directory / "broken" / "bwrap", "#!/bin/sh\nexit 1\n")
        monkeypatch.setenv("PATH", str(directory / "broken"), prepend=os.pathsep)
    if name == "none":
        monkeypatch.setattr(landlock, "version", lambda: 0)
    if not is_there:
        stop = pytest.fail if os.environ.get("ACP_BRIDGE_REQUIRE_SANDBOX") else pytest.skip
        stop(f"{name} does not work here.")
    return name


def put(path: Path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if text.startswith("#!"):
        path.chmod(0o755)
    return path


def git(directory, *arguments):
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    command = ["git", *who, "-C", directory, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def make_repository(directory):
    directory.mkdir(exist_ok=True)
    git(directory, "init", "--quiet")
    git(directory, "commit", "--allow-empty", "--message", "First")
    return directory
