"""The same story through two ACP clients from other projects.

Each chooses a model before the first turn, grants a write, switches to another provider's model,
and goes on in a new process. The caller scripts the write, and judges by what the models saw.
"""

import asyncio
import json
import os
import shlex
import subprocess
import sys

import acp
import psutil
import pytest

from acp_bridge._providers.install import installed
from conformance.versions import ACPX, CACHE
from tests.cli_support import wait_for

PROMPTS = ["Write down the walrus.", "What was it?", "And once more?"]


class _SdkClient:
    def __init__(self):
        self.questions = 0
        self.updates = []

    async def request_permission(self, options, **_):
        self.questions += 1
        allow = next(option for option in options if option.kind == "allow_once")
        outcome = acp.schema.AllowedOutcome(outcome="selected", option_id=allow.option_id)
        return acp.RequestPermissionResponse(outcome=outcome)

    async def session_update(self, update, **_):
        self.updates.append(update)


def through_sdk(arguments, env, cwd, first, second):
    command, client = [sys.executable, "-m", "acp_bridge", "agent", *arguments], _SdkClient()

    async def say(agent, session, text):
        block = acp.schema.TextContentBlock(type="text", text=text)
        assert (await agent.prompt(session_id=session, prompt=[block])).stop_reason == "end_turn"

    async def story():
        async with acp.spawn_agent_process(client, *command, env=env) as (agent, _):
            await agent.initialize(protocol_version=1)
            session = (await agent.new_session(cwd=str(cwd), mcp_servers=[])).session_id
            for model, text in zip((first, second), PROMPTS, strict=False):
                await agent.set_config_option(session_id=session, config_id="model", value=model)
                await say(agent, session, text)
            await agent.close_session(session_id=session)
        client.updates.clear()
        async with acp.spawn_agent_process(client, *command, env=env) as (agent, _):
            await agent.initialize(protocol_version=1)
            loaded = await agent.load_session(cwd=str(cwd), session_id=session, mcp_servers=[])
            assert loaded.config_options[0].current_value == second
            await say(agent, session, PROMPTS[2])

    asyncio.run(story())
    replayed = [update.session_update for update in client.updates[:3]]
    assert replayed == ["user_message_chunk", "tool_call", "agent_message_chunk"]
    assert client.questions == 1


def acpx_path():
    acpx = installed(ACPX, CACHE)
    if not (acpx or os.environ.get("ACP_BRIDGE_REQUIRE_CLIENTS")):
        pytest.skip("acpx is missing: run `python -m conformance.install`.")
    return acpx


def through_acpx(acpx, arguments, env, cwd, first, second):
    agent = shlex.join([sys.executable, "-m", "acp_bridge", "agent", *arguments])

    def is_running():
        """acpx keeps the agent in the background until it has been idle for a moment."""
        found = psutil.process_iter(["cwd", "cmdline"])
        return any(p.info["cwd"] == str(cwd) and "acp_bridge" in p.info["cmdline"] for p in found)

    def run(*words):
        flags = ["--agent", agent, "--approve-all", "--ttl", "0.2", "--format", "json"]
        done = subprocess.run(
            [acpx, *flags, *words],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        wait_for(lambda: not is_running())
        return [json.loads(line).get("method") for line in done.stdout.splitlines()]

    run("--model", first, "sessions", "new")
    assert "session/request_permission" in run("prompt", PROMPTS[0])
    run("set", "model", second)
    run("prompt", PROMPTS[1])
    methods = run("prompt", PROMPTS[2])
    assert {"session/load", "session/resume"} & set(methods) and "session/new" not in methods
