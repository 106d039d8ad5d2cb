"""Errors are classed by their cause. The shapes are those that the real CLIs send."""

import json

import pytest

from acp_bridge import BridgeError
from tests.faults import chosen_session

pytestmark = pytest.mark.anyio


def claude(said, kind=None):
    return {"code": -32603, "message": said, "data": kind and {"errorKind": kind}}


def codex(said):
    return {"code": -32603, "message": "Internal error", "data": {"message": said}}


def openai(code, said):
    detail = {"type": "invalid_request_error", "code": code, "message": said}
    return codex(json.dumps({"error": detail}))


def gemini(code, status, said):
    body = {"error": {"code": code, "status": status, "message": said}}
    return {"code": code, "message": json.dumps(body)}


# The kind, whether it is retryable, and a word of the advice.
CAUSES = {
    ("rate_limited", False, "credit"): [
        claude("Credit balance is too low", "billing_error"),
        codex("Quota exceeded. Check your plan and billing details."),
        codex("unexpected status 402 Payment Required"),
        {"code": 429, "message": "Your account is suspended due to insufficient balance."},
        {"code": -32003, "message": "Insufficient credits."},
    ],
    ("rate_limited", False, "Raise"): [
        claude("API Error: 400 You have reached your specified API usage limits.", "unknown")
    ],
    ("rate_limited", True, "Wait"): [
        claude("API Error: Request rejected (429)", "rate_limit"),
        codex("exceeded retry limit, last status: 429 Too Many Requests"),
        gemini(429, "RESOURCE_EXHAUSTED", "Over your quota, please check your plan and billing."),
        {"code": 500, "message": "Resource has been exhausted."},
        {"code": -32003, "message": "Come back on Monday."},
    ],
    ("auth_required", False, "Log in"): [
        gemini(400, "INVALID_ARGUMENT", "API key expired. Please renew the API key."),
        codex("unexpected status 401 Unauthorized: no quota for anonymous callers"),
        openai("invalid_api_key", "No."),
    ],
    ("auth_required", False, "project"): [
        gemini(403, "PERMISSION_DENIED", "The API requires a quota project."),
        codex("unexpected status 403 Forbidden: not in this region"),
    ],
    ("provider_error", False, "Send less"): [
        claude("Prompt is too long"),
        claude("Prompt is too long", "invalid_request"),
        codex("Codex ran out of room in the model's context window."),
        openai("context_length_exceeded", "No."),
        {"code": 400, "message": "the request exceeds the available context size"},
        codex("unexpected status 500: the request exceeds the available context size"),
        {"code": -32603, "message": "Session too large to compact - context exceeds model limit"},
        gemini(400, "INVALID_ARGUMENT", "The input token count (1200000) exceeds the maximum."),
    ],
    ("provider_error", False, "another model"): [
        claude("There's an issue with the selected model.", "model_not_found"),
        codex("unexpected status 404 Not Found: the service is unavailable here"),
        {"code": 500, "message": "models/gemini-9.9 is not found for API version v1beta"},
        {"code": 500, "message": "The stub was told to answer 404."},
    ],
    ("provider_error", False, "fail again"): [
        claude("API Error: 400 max_tokens: must be at least 512 here", "unknown"),
        claude("API Error: 400 tools.3: unknown field rate_limit, status 503", "unknown"),
        openai("bad_value", "must be at least 500 here"),
        gemini(400, "INVALID_ARGUMENT", "must be under 429 here"),
        codex("unexpected status 422 Unprocessable Entity"),
    ],
    ("provider_error", True, "network"): [claude("API Error: Unable to connect to API", "unknown")],
    ("provider_error", True, "Try again"): [
        {"code": 404, "message": "Session 7 not found"},
        {"code": -32004, "message": "The authentication service is busy."},
        claude("API Error: 529 The authentication service is overloaded", "server_error"),
        gemini(503, "UNAVAILABLE", "The quota service is down."),
        {"code": 500, "message": "Internal error encountered."},
    ],
    ("provider_error", False, "set-up"): [claude("The buffer holds 512 bytes")],
}


@pytest.mark.parametrize(("kind", "retryable", "advice"), CAUSES)
@pytest.mark.slow
async def test_status_and_type_come_before_words(bridge, fake, cwd, kind, retryable, advice):
    session = await chosen_session(bridge, fake, cwd)
    for error in CAUSES[kind, retryable, advice]:
        fake.script({"steps": [{"error": error}]})
        with pytest.raises(BridgeError) as caught:
            await session.prompt("hi")
        assert (caught.value.kind, caught.value.retryable) == (kind, retryable), error
        assert advice in caught.value.message.splitlines()[-1], error


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (
            claude("The response exceeded the output token maximum.", "max_output_tokens"),
            "max_tokens",
        ),
        (codex("Incomplete response returned, reason: max_output_tokens"), "max_tokens"),
        (codex("Incomplete response returned, reason: content_filter"), "refusal"),
    ],
)
async def test_an_answer_that_was_cut_or_filtered_is_no_failure(bridge, fake, cwd, error, reason):
    session = await chosen_session(bridge, fake, cwd)
    fake.script({"steps": [{"say": "Half"}, {"error": error}]})
    result = await session.prompt("hi")
    assert (result.text, result.stop_reason, result.usage.incomplete) == ("Half", reason, True)
