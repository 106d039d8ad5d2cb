"""Host tools and side questions on the real CLIs, beyond the scenarios, and the reviewer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from acp_bridge import Bridge
from acp_bridge.testing._trial import read_until
from conformance.real import files_holding, models_of, processes_in, session_on
from fake_providers.stubs import McpCall, Shell, Stall, Text, WriteFile

REVIEWER = Path(__file__).parents[1] / "docs" / "examples" / "reviewer.py"


@pytest.mark.anyio
async def test_under_read_a_tool_is_cancelled_outlives_a_resume_and_fails(current_cli):
    began, ended = anyio.Event(), anyio.Event()

    def look_up(number: int) -> str:
        """Find a ticket by its number."""
        raise LookupError(f"no ticket {number} for {rig.key}")

    async def wait() -> None:
        try:
            began.set()
            await anyio.sleep_forever()
        finally:
            ended.set()

    with current_cli.rig() as rig:
        async with session_on(rig, tools=[look_up, wait]) as session:
            rig.stub.script(McpCall("acpbridge", "wait"))
            async with session.stream("Remember the walrus.") as turn:
                assert await read_until(turn, began.is_set)
                await session.cancel()
            assert ended.is_set()
            await session.suspend()

            call = McpCall("acpbridge", "look_up", {"number": 7})
            rig.stub.script(call, WriteFile(rig.cwd / "x"))
            result = await session.prompt("Look it up.")
        assert "LookupError: no ticket 7 for [masked]" in rig.stub.turns[-1].text
        assert (len(result.denied), (rig.cwd / "x").exists()) == (1, False)
        if current_cli.name != "codex":  # whose default model is given only a script tool
            assert "Find a ticket by its number." in json.dumps(rig.stub.turns[-1].body["tools"])


@pytest.mark.anyio
async def test_a_side_question_is_granted_nothing_and_leaves_nothing(current_cli):
    cli, (model, on_the_wire) = current_cli, models_of(current_cli)[0]
    with cli.rig() as rig:
        async with Bridge(persist=False) as bridge:
            session = await bridge.create_session(
                rig.provider, cwd=rig.cwd, model=model, permissions="all"
            )
            (rig.cwd / "notes.txt").write_text("The badger is grey.")
            rig.stub.script(Shell("cat notes.txt"), Text())
            await session.prompt("Remember the walrus.")
            rig.stub.script(Shell("true", after=Text("Halfway there.")), Stall())
            async with session.stream("Paint the fence.") as turn:
                assert await read_until(turn, lambda: len(rig.stub.turns) >= 4)
                before, running = session.usage.total_tokens, set(processes_in(rig))
                rig.stub.script(WriteFile(rig.cwd / "x"))
                result = await session.ask("Where is the heron?")
                assert set(processes_in(rig)) <= running
                assert session.usage.total_tokens == before + result.usage.total_tokens > before
            asked = rig.stub.turns[4]
            assert asked.model.startswith(on_the_wire)
            for part in ("walrus", "Paint the fence.", "Halfway there.", "heron"):
                assert part in asked.text
            assert (len(result.denied), (rig.cwd / "x").exists()) == (1, False)
            if cli.name == "gemini":  # which can neither fork nor delete
                return
            assert "badger" in asked.text
            kept = await bridge.provider_sessions(rig.provider)
            assert [each.id for each in kept] == [session.snapshot().provider_session_id]
        if cli.name == "claude":  # codex archives what it is told to delete
            assert files_holding("the heron", rig.home) == []


def test_the_reviewer_runs_unchanged(current_cli):
    finding = {"path": "a.py", "line": 3, "problem": "It swallows an exception."}
    review = json.dumps({"verdict": "hold", "findings": [finding]})
    rule = McpCall("acpbridge", "house_rule", {"topic": "errors"})
    with current_cli.rig() as rig:
        env = {name: value for name, value in rig.provider.env.items() if value is not None}
        env["PATH"] = os.pathsep.join([os.path.dirname(current_cli.executable), os.environ["PATH"]])

        def run(*script):
            rig.stub.script(*script)
            return subprocess.run(
                [sys.executable, REVIEWER, current_cli.name],
                input="+except: pass",
                env=env | {"ACP_BRIDGE_NO_INSTALL": "1"},
                cwd=rig.cwd,
                capture_output=True,
                text=True,
            )

        done = run(rule, Text(review))
        assert (done.stdout, done.returncode) == ("a.py:3: It swallows an exception.\n", 1), done
        for part in ("+except: pass", '"verdict"', "Never swallow an exception."):
            assert part in rig.stub.turns[-1].text

        before = len(rig.stub.turns)
        dear = McpCall(rule.server, rule.tool, rule.arguments, after=Text("", input_tokens=200_001))
        assert "budget_exceeded" in run(dear, Text(review)).stderr
        assert len(rig.stub.turns) == before + 1
    assert len(REVIEWER.read_text().splitlines()) < 60
