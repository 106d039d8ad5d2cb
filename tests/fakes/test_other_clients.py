"""ACP clients from other projects can drive a fake."""

import asyncio
import os
import re
import shlex
import subprocess
import sys

import acp
import pytest

from acp_bridge._providers.install import installed
from conformance.versions import ACPX, CACHE
from fake_providers import Fake
from tests.support import ROOT

MANUAL = ROOT / "docs/reference/fakes.md"
SCRIPT = {"steps": [{"permission": "Write", "write": "out.txt", "content": "hi"}, {"say": "Done."}]}


class SdkClient:
    def __init__(self):
        self.said = asyncio.Queue()

    async def request_permission(self, options, **_):
        allow = next(option for option in options if option.kind == "allow_once")
        outcome = acp.schema.AllowedOutcome(outcome="selected", option_id=allow.option_id)
        return acp.RequestPermissionResponse(outcome=outcome)

    async def session_update(self, update, **_):
        if update.session_update == "agent_message_chunk":
            self.said.put_nowait(update.content.text)


@pytest.mark.parametrize(
    ("profile", "model", "runs"),
    [
        ("fake", "fake-large", "fake-large"),
        ("fake-claude", "sonnet", "claude-sonnet-5-5"),
        ("fake-codex", "gpt-5.5", "gpt-5.5"),
        ("fake-gemini", None, "gemini-3.8-flash"),
    ],
)
def test_the_official_python_sdk_runs_a_turn(tmp_path, profile, model, runs):
    fake = Fake(tmp_path / "fake", profile)
    fake.script(SCRIPT)

    async def turn():
        client = SdkClient()
        async with acp.spawn_agent_process(client, *fake.command, env=fake.env) as (agent, _):
            await agent.initialize(protocol_version=1)
            session = (await agent.new_session(cwd=str(tmp_path), mcp_servers=[])).session_id
            if model:
                await agent.set_config_option(session_id=session, config_id="model", value=model)
            block = acp.schema.TextContentBlock(type="text", text="go")
            reply = await agent.prompt(session_id=session, prompt=[block])
            return reply.stop_reason, await client.said.get()

    assert asyncio.run(turn()) == ("end_turn", "Done.")
    assert [(turn.model, turn.text) for turn in fake.turns] == [(runs, "go")]
    assert (tmp_path / "out.txt").read_text() == "hi"


@pytest.mark.slow
def test_acpx_runs_the_manuals_command(fake, tmp_path):
    if not (acpx := installed(ACPX, CACHE)):
        pytest.skip("acpx is missing: run `python -m conformance.install`.")
    [command] = re.findall(r"^    (acpx .*)", MANUAL.read_text(), re.M)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    fake.script(SCRIPT)
    run = subprocess.run(
        [acpx, *shlex.split(command)[1:]],
        env={**fake.env, "PATH": path, "HOME": str(tmp_path)},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stdout.strip()) == (0, "Done."), run.stderr
    assert [(turn.model, turn.text) for turn in fake.turns] == [("fake-large", "hi")]
    assert (tmp_path / "out.txt").read_text() == "hi"
