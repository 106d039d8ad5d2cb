"""The page on editors: its settings start an agent, and its command runs."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.as_agent.clients import acpx_path
from tests.as_agent.editor import editor
from tests.cli_support import config_file, environment
from tests.support import ROOT

PAGE = (ROOT / "docs/guides/editors.md").read_text()


def test_the_settings_start_an_agent(fake, cwd, tmp_path):
    [settings] = re.findall(r"^```json\n(.*?)^```", PAGE, re.M | re.S)
    [server] = json.loads(settings)["agent_servers"].values()
    assert (server["command"], server["args"][0]) == ("acp-bridge", "agent")
    config_file(tmp_path, "[providers.fake]")
    env = environment(PATH=os.defpath, HOME=str(tmp_path), ACP_BRIDGE_CACHE_DIR=str(tmp_path))
    with editor(*server["args"][1:], env=env) as client:
        assert client.say(client.new(cwd)[0], "hi") == "fake-small heard: hi"


@pytest.mark.slow
def test_acpx_runs_the_command(fake, cwd, tmp_path):
    [command] = re.findall(r"^    acpx (.*)", PAGE, re.M)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [acpx_path(), *shlex.split(command)],
        env=environment(PATH=path, HOME=str(tmp_path)),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.strip()) == (0, "fake-large heard: hi"), done.stderr
