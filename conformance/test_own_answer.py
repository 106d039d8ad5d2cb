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


async def test_an_answer_that_qwen_abandons_is_taken_back(find_cli):
    async def text_of(*steps):
        rig.stub.script(*steps)
        shown = ""
        async with session.stream("Answer.") as turn:
            async for event in turn:
                if event.kind == "text":
                    shown += event.text
                elif event.kind == "text_discarded":
                    shown = shown.removesuffix(event.text)
        assert shown == turn.result.text
        return shown, turn.result.usage.incomplete

    with find_cli("qwen").rig(gateway="off") as rig:
        (notes := rig.cwd / "notes.txt").write_text("walrus")
        async with session_on(rig) as session:
            # It asks for the whole answer with a higher limit, and then for the rest of that.
            cut = Text("Abandoned ", cut=True), Text("One, ", cut=True)
            assert await text_of(*cut, Text("two.", input_tokens=150)) == ("One, two.", True)
            first, again, rest = (turn.body["messages"] for turn in rig.stub.turns)
            assert first == again != rest

            await session.suspend()
            read, broken = ReadFile(notes, after=Text("I look.")), in_pieces("Lost", ends=False)
            assert await text_of(read, broken, Text("Whole.")) == ("I look.\n\nWhole.", True)
            assert await text_of(Text("All is Whole.")) == ("All is Whole.", False)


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
