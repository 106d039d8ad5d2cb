"""The stubs as an HTTP client sees them. The conformance suite runs the real CLIs against them."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from fake_providers import stubs
from fake_providers.stubs import (
    AnthropicStub,
    DailyQuota,
    GeminiStub,
    HttpError,
    McpCall,
    OpenAIStub,
    Shell,
    Stall,
    Text,
    ToolCall,
    WriteFile,
)
from tests.support import ROOT


def anthropic_request(model, turn):
    body = {
        "model": model,
        "stream": True,
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": "user", "content": "Hi"}],
        "output_config": {"effort": "high"},
        "tools": [{"name": "look"}] if turn else [],
    }
    return "/v1/messages?beta=true", {"x-api-key": "secret"}, body


def openai_request(model, turn):
    schema = {"type": "object", "properties": {"title": {"type": "string"}}}
    body = {
        "model": model,
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
        "reasoning": {"effort": "high"},
        "tools": [{"type": "function", "name": "look"}],
        "text": None if turn else {"format": {"schema": schema}},
    }
    return "/responses", {"Authorization": "Bearer secret"}, body


def gemini_request(model, turn):
    schema = {"type": "OBJECT", "properties": {"title": {"type": "STRING"}}}
    body = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
        "generationConfig": {"thinkingConfig": {"thinkingLevel": "HIGH"}},
        "tools": [{"functionDeclarations": [{"name": "look"}]}],
    }
    if not turn:
        body["generationConfig"] = {"responseJsonSchema": schema}
    method = "streamGenerateContent?alt=sse" if turn else "generateContent"
    return f"/v1beta/models/{model}:{method}", {"x-goog-api-key": "secret"}, body


REQUESTS = {
    AnthropicStub: anthropic_request,
    OpenAIStub: openai_request,
    GeminiStub: gemini_request,
}


@pytest.fixture(params=REQUESTS)
def stub(request):
    with request.param() as stub:
        yield stub


def connect(stub):
    return HTTPConnection(urlsplit(stub.url).netloc, timeout=30)


def send(stub, connection, model="large", turn=True):
    path, headers, body = REQUESTS[type(stub)](model, turn)
    connection.request("POST", urlsplit(stub.url).path + path, json.dumps(body), headers)


def ask(stub, **request):
    with closing(connect(stub)) as connection:
        send(stub, connection, **request)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_request_is_recorded_with_what_the_model_would_see(stub):
    ask(stub)
    [turn] = stub.turns
    assert (turn.model, turn.effort, turn.key) == ("large", "high", "secret")
    assert (turn.text, turn.tools) == ("Be brief.\nHi", ("look",))


def test_steps_play_in_order_and_then_the_default_answers(stub):
    stub.script(Text("first words"), HttpError(500, times=2), Text("last words"))
    statuses, bodies = zip(*(ask(stub) for _ in range(5)), strict=True)
    assert statuses == (200, 500, 500, 200, 200)
    assert "first words" in bodies[0]
    assert "last words" in bodies[3]
    assert Text().text in bodies[4]


def test_a_side_request_is_answered_without_using_up_the_script(stub):
    stub.script(HttpError(429))
    status, body = ask(stub, turn=False)
    assert status == 200
    assert r"{\"title\": " in body
    assert (len(stub.requests), stub.turns) == (1, [])
    assert ask(stub)[0] == 429


def test_an_error_for_one_model_lets_others_pass_until_the_script_is_replaced(stub):
    stub.script(HttpError(404, times=None, model="gone"), Text("fallback"))
    assert "fallback" in ask(stub, model="other")[1]
    assert [ask(stub, model="gone")[0] for _ in range(3)] == [404] * 3
    stub.script()
    assert ask(stub, model="gone")[0] == 200


def test_a_daily_quota_differs_from_a_rate_limit(stub):
    stub.script(HttpError(429), DailyQuota())
    limit, quota = ask(stub), ask(stub)
    assert limit[0] == quota[0] == 429
    assert json.loads(limit[1])["error"] != json.loads(quota[1])["error"]


def test_the_manual_names_every_export_and_member(stub):
    page = (ROOT / "docs/reference/fakes.md").read_text()
    ask(stub)
    names = [*stubs.__all__, *dir(stub), *vars(stub.turns[0])]
    assert [n for n in names if not n.startswith("_") and not re.search(f"`{n}[`(]", page)] == []


def test_an_error_that_would_never_play_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        HttpError(500, times=0)


@pytest.mark.parametrize(
    ("step", "names"),
    [
        (Shell("echo marker"), ("Bash", "exec_command", "run_shell_command")),
        (WriteFile("/marker"), ("Write", "exec_command", "write_file")),
        (McpCall("zoo", "feed", {"a": "marker"}), ("mcp__zoo__feed", "feed", "mcp_zoo_feed")),
        (ToolCall("look", {"at": "marker"}), ("look", "look", "look")),
    ],
)
def test_an_action_becomes_a_call_of_the_clis_own_tool(stub, step, names):
    stub.script(step)
    _, body = ask(stub)
    assert f'"name": "{dict(zip(REQUESTS, names, strict=True))[type(stub)]}"' in body
    assert "marker" in body


def test_a_stall_holds_only_its_own_request_and_ends_with_the_stub():
    with AnthropicStub() as stub:
        stub.script(Stall())
        stalled = connect(stub)
        send(stub, stalled, model="slow")
        assert stub.wait_for_turn().model == "slow"
        assert ask(stub)[0] == 200
    with closing(stalled), pytest.raises(ConnectionError):
        stalled.getresponse()


def test_waiting_for_a_turn_that_never_comes_times_out(stub):
    ask(stub)
    with pytest.raises(TimeoutError, match="1 of 2 turns"):
        stub.wait_for_turn(2, timeout=0)


def test_a_body_that_is_not_json_is_refused(stub):
    with closing(connect(stub)) as connection:
        connection.request("POST", "/v1/messages", b"\xff")
        assert connection.getresponse().status == 400
    assert stub.requests == []
