"""What the scenarios "sub-agent" and "compaction" leave out, on the CLIs that mix their output."""

import pytest
from pydantic import BaseModel

from conformance.real import session_on
from fake_providers.stubs import Events, HttpError, ReadFile, Shell, SubAgent, Text
from tests.support import raises

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]


class Review(BaseModel):
    verdict: str


def fenced(verdict):
    return Text(f'```json\n{{"verdict": "{verdict}"}}\n```')


def in_pieces(*pieces, ends=True):
    choices = [{"index": 0, "delta": {"role": "assistant", "content": piece}} for piece in pieces]
    if ends:
        choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    return Events([{"id": "reply", "model": "stub-a", "choices": [each]} for each in choices])


@pytest.mark.parametrize("name", ["copilot", "qwen"])
async def test_the_output_is_the_parents_verdict(find_cli, name):
    with find_cli(name).rig() as rig:
        (notes := rig.cwd / "notes.txt").write_text("walrus")
        rig.stub.script(SubAgent(), ReadFile(notes), fenced("ship"), fenced("hold"))
        async with (
            session_on(rig, permissions="all") as session,
            session.stream("Review it.", output=Review) as turn,
        ):
            pieces = [event async for event in turn if event.kind == "text"]
    result = turn.result
    assert (result.output, result.text) == (Review(verdict="hold"), fenced("hold").text)
    task, read = result.tool_calls
    assert (task.parent_id, read.parent_id) == (None, task.id)
    assert "".join(p.text for p in pieces if p.parent_id == task.id) == fenced("ship").text
    assert {use.role for use in result.models} == {"main", "subagent"}


async def test_copilots_remarks_and_failures_are_told_from_the_models_words(find_cli):
    pieces = ("Warning: ", "it leaks. ", "Info: it is old. ", "Error: it fails.")
    with find_cli("copilot").rig(gateway="off") as rig:
        async with session_on(rig, permissions="all") as session:
            cut = in_pieces("Abandoned", ends=False)
            rig.stub.script(SubAgent(), HttpError(400), cut, in_pieces(*pieces))
            result = await session.prompt("Review it.")
            assert result.text == "".join(pieces)
            assert [notice.severity for notice in result.notices] == ["warning", "info"]

            rig.stub.script(HttpError(400))
            with raises("provider_error", "told to answer 400"):
                await session.prompt("Fail.")


@pytest.mark.parametrize("name", ["codex", "kimi"])
async def test_a_call_that_a_sub_agent_asks_about_is_not_its_parents(find_cli, name):
    with find_cli(name).rig() as rig:
        rig.stub.script(SubAgent("Judge."), Shell("touch ran"), Text("Ship."), Text("Hold."))
        async with session_on(rig, permissions=lambda request: True) as session:
            first, *later = (await session.prompt("Ask for a verdict.")).tool_calls
        assert (rig.cwd / "ran").exists()
        assert [call.parent_id for call in later if call.parent_id] == [first.id]
