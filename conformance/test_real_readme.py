"""The README's commands for a real provider, as a user types them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from acp_bridge.testing._scenarios import SCENARIOS
from conformance.real import ANSWER

README = Path(__file__).parents[1] / "README.md"


@pytest.mark.timeout(900)
def test_run_doctor_and_verify_find_the_cli_on_the_path(find_cli):
    cli = find_cli("claude")
    with cli.rig() as rig:
        env = {name: value for name, value in rig.provider.env.items() if value is not None}
        env["PATH"] = os.pathsep.join([os.path.dirname(cli.executable), os.environ["PATH"]])
        run, doctor, verify = [
            subprocess.run(
                [sys.executable, "-m", "acp_bridge", *shlex.split(arguments)],
                env=env,
                cwd=rig.cwd,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            for arguments in re.findall(r"^acp-bridge (.*)", README.read_text(), re.M)
        ]
        [sent] = rig.stub.turns
    assert [each.returncode for each in (run, doctor, verify)] == [0, 0, 0], verify.stdout
    assert (run.stdout.strip(), "sonnet" in sent.model, sent.model in run.stderr) == (
        ANSWER,
        True,
        True,
    )
    assert cli.package.version in doctor.stdout
    assert len(re.findall(r"\s{2}pass\s", verify.stdout)) == len(SCENARIOS)
