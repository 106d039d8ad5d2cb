"""The Chat Completions stub, and how every stub finds the tools of an agent it does not know."""

import json
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from fake_providers.stubs import (
    AnthropicStub,
    ChatStub,
    GeminiStub,
    McpCall,
    OpenAIStub,
    Shell,
    Text,
    WriteFile,
)


def schema(*required, **optional):
    properties = {name: {"type": "string"} for name in required} | optional
    return {"type": "object", "properties": properties, "required": list(required)}


TOOLS = {
    "todo_write": schema("content"),
    "read_terminal": schema("id"),
    "edit_file": schema("path", "text"),
    "create_file": schema("fileName", "file_text"),
    "run_terminal_cmd": schema("cmd", "reason", seconds={"type": "integer"}),
    "zoo-feed": schema(),
}


def post(stub, path, body):
    headers = {"Authorization": "Bearer secret"}
    request = Request(stub.url + path, json.dumps(body).encode(), headers)
    with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
        return response.read().decode()


def chat(stub, tools=TOOLS, **fields):
    offered = [{"function": {"name": name, "parameters": s}} for name, s in tools.items()]
    body = {"model": "large", "messages": [{"role": "user", "content": "Hi"}], "tools": offered}
    return post(stub, "/chat/completions", body | fields)


def test_a_turn_is_recorded_and_streamed_with_its_counts():
    with ChatStub() as stub:
        stub.script(Text("Hello", 100, 7, cached_tokens=30, thought_tokens=4))
        chat(stub, tools={})  # a title leaves the script alone
        *frames, last = chat(stub, stream=True, reasoning_effort="low").split("\n\n")[:-1]
    [turn] = stub.turns
    assert (turn.model, turn.effort, turn.key, turn.text) == ("large", "low", "secret", "Hi")
    said, ending, counts = (json.loads(frame.removeprefix("data: ")) for frame in frames)
    assert said["choices"][0]["delta"]["content"] == "Hello"
    assert ending["choices"][0]["finish_reason"] == "stop"
    assert (counts["usage"]["prompt_tokens"], counts["usage"]["completion_tokens"]) == (130, 11)
    assert last == "data: [DONE]"


@pytest.mark.parametrize(
    ("step", "name", "arguments"),
    [
        (WriteFile("/a", "b"), "create_file", {"fileName": "/a", "file_text": "b"}),
        (Shell("ls"), "run_terminal_cmd", {"cmd": "ls", "reason": "Stub"}),
        (McpCall("zoo", "feed", {"a": 1}), "zoo-feed", {"a": 1}),
    ],
)
def test_an_action_becomes_a_call_that_fits_the_agents_own_schema(step, name, arguments):
    with ChatStub() as stub:
        stub.script(step)
        [call] = json.loads(chat(stub))["choices"][0]["message"]["tool_calls"]
        assert stub.has_tool_for(step)
    assert call["function"]["name"] == name
    assert json.loads(call["function"]["arguments"]) == arguments


def test_an_action_that_no_tool_fits_is_answered_with_text():
    with ChatStub() as stub:
        stub.script(Shell("ls"))
        reply = json.loads(chat(stub, tools={"look": schema("path")}))
        assert not stub.has_tool_for(Shell("ls"))
    assert "tool_calls" not in reply["choices"][0]["message"]


ARGV = schema(command={"type": "array"})


@pytest.mark.parametrize(
    ("kind", "path", "tool"),
    [
        (AnthropicStub, "/v1/messages", {"name": "my_shell", "input_schema": ARGV}),
        (OpenAIStub, "/responses", {"type": "function", "name": "my_shell", "parameters": ARGV}),
        (
            GeminiStub,
            "/v1beta/models/large:streamGenerateContent",
            {"functionDeclarations": [{"name": "my_shell", "parametersJsonSchema": ARGV}]},
        ),
    ],
)
def test_the_other_stubs_find_an_unknown_agents_tools_too(kind, path, tool):
    with kind() as stub:
        stub.script(Shell("ls"))
        reply = post(stub, path, {"model": "large", "tools": [tool]}).replace("\\", "")
    assert '"name": "my_shell"' in reply
    assert '["sh", "-c", "ls"]' in reply
