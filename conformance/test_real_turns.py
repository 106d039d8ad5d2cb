"""The rest of a turn: permissions, MCP, system prompts, attachments, questions and usage."""

import base64
import json
import sys

import pytest

from acp_bridge import Image, McpServer, Resource
from conformance.real import ANSWER, models_of, session_on
from fake_providers.stubs import McpCall, Text, ToolCall, WriteFile
from tests.support import raises

pytestmark = pytest.mark.anyio

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="  # noqa: E501
ZOO = """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("zoo")

@server.tool()
def count(animal: str) -> str:
    "Count the animals of one kind."
    return f"{os.environ['ZOO']} has {len(animal)} of {animal}"

server.run()
"""


async def test_a_write_is_blocked_by_default_and_happens_when_granted(current_cli):
    with current_cli.rig() as rig:
        notes = rig.cwd / "notes.txt"
        for permissions in (None, "all"):
            rig.stub.script(WriteFile(notes, "hello\n"))
            async with session_on(rig, permissions=permissions) as session:
                result = await session.prompt("Take notes.")
            if permissions:
                assert (notes.read_text(), result.denied, result.text) == ("hello\n", (), ANSWER)
            else:
                [denied] = result.denied
                assert "notes.txt" in denied.model_dump_json()
                assert not notes.exists()


async def test_an_mcp_tool_and_the_system_prompt_hold_across_a_resume(cli):
    zoo = McpServer(name="zoo", command=sys.executable, args=["-c", ZOO], env={"ZOO": "Oslo"})
    with cli.rig(mcp_servers=[zoo], system_prompt="Speak like a zookeeper.") as rig:
        async with session_on(rig, permissions="all") as session:
            for animal in ("walrus", "eel"):
                await session.suspend()
                rig.stub.script(McpCall("zoo", "count", {"animal": animal}))
                assert (await session.prompt("Count them.")).text == ANSWER
                sent = rig.stub.turns[-1].text
                assert f"Oslo has {len(animal)} of {animal}" in sent
                assert sent.count("Speak like a zookeeper.") == 1


async def test_attachments_arrive_and_usage_is_counted_per_turn(current_cli):
    image = Image(data=base64.b64decode(PIXEL), mime_type="image/png")
    diary = Resource(uri="file:///diary.txt", text="The walrus slept.")
    with current_cli.rig() as rig:
        rig.stub.script(*(Text("Yes.", 1000 * n, 10 * n) for n in (1, 2, 3)))
        async with session_on(rig, model=models_of(current_cli)[0][0]) as session:
            results = [await session.prompt(["See?", image, diary]), await session.prompt("Sure?")]
            await session.suspend()
            results.append(await session.prompt("Still?"))
        assert "image/png" in json.dumps(rig.stub.turns[0].body)
        assert PIXEL in json.dumps(rig.stub.turns[0].body)
        assert "The walrus slept." in rig.stub.turns[0].text
    for n, usage in enumerate((result.usage for result in results), 1):
        assert (usage.input_tokens, usage.output_tokens) == (1000 * n, 10 * n)
        assert 1000 * n <= usage.context_used < usage.context_size
        assert usage.currency == "USD"
        assert usage.cost == pytest.approx(results[0].usage.cost * n)
    if current_cli.name == "claude":
        assert results[0].usage.cost == pytest.approx(0.0021)


async def test_claudes_question_goes_to_the_callback(find_cli):
    options = [{"label": label, "description": label} for label in ("Walrus", "Narwhal")]
    question = {"question": "Which?", "header": "Animal", "multiSelect": False, "options": options}
    asked = []

    def answer(form):
        asked.append(form)
        return {next(iter(form.requested_schema["properties"])): "Narwhal"}

    with find_cli("claude").rig() as rig:
        rig.stub.script(ToolCall("AskUserQuestion", {"questions": [question]}))
        async with session_on(rig, on_elicitation=answer) as session:
            assert (await session.prompt("Ask me.")).text == ANSWER
        assert [form.message for form in asked] == ["Which?"]
        assert '"Which?"="Narwhal"' in rig.stub.turns[-1].text


@pytest.mark.parametrize(
    ("version", "choices", "words"),
    [
        ("claude", {"config_options": {"mode": "auto"}}, "auto mode"),
        ("codex", {"model": "gpt-9"}, "Model metadata"),
        ("codex-1.10", {"model": "gpt-9"}, "Model metadata"),
    ],
)
async def test_a_warning_is_a_notice_and_no_part_of_the_answer(find_cli, version, choices, words):
    with find_cli(version).rig() as rig:
        async with session_on(rig, **choices) as session:
            result = await session.prompt("hi")
    assert result.text == ANSWER
    assert words in str(result.notices)


async def test_the_answer_to_a_codex_command_is_no_warning(find_cli):
    with find_cli("codex").rig() as rig:
        async with session_on(rig, model="gpt-5.5") as session:
            assert "gpt-5.5" in (await session.prompt("/status")).text


async def test_geminis_mode_marker_is_a_notice_and_no_part_of_the_answer(find_cli):
    with find_cli("gemini").rig() as rig:
        rig.stub.script(ToolCall("enter_plan_mode", {"reason": "To think."}))
        async with session_on(rig, permissions="all") as session:
            result = await session.prompt("Plan it.")
            with raises("not_applied", "GEMINI_CLI_TRUST_WORKSPACE"):
                await session.set_config_option("mode", "yolo")
    assert result.text == ANSWER
    assert [notice.text for notice in result.notices] == ["The mode is now plan."]
