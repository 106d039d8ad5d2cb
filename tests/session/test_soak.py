"""A short soak. The long one is `python -m tests.soak`."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.slow
def test_random_faults_leave_no_hang_wrong_model_or_leak(backend):
    # In a process of its own, where nothing else holds memory, descriptors or threads.
    size = ["--turns=120", "--restarts=12", "--rounds=2", f"--backend={backend}"]
    command = [sys.executable, "-m", "tests.soak", *size]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    report = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert sum(json.loads(report["outcomes"]).values()) == 120
