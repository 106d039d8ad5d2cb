"""What the gateway reads from each API's requests and replies."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_bridge import Usage
from acp_bridge._gateway import reply as replies
from acp_bridge._gateway.apis import api_at
from acp_bridge._gateway.reply import Reply
from tests.gateway.support import api, front

PARTS = {"input_tokens": 100, "cached_read_tokens": 30, "output_tokens": 7, "thought_tokens": 5}
USAGE = Usage(**PARTS, total_tokens=142)
ANTHROPIC = {"input_tokens": 100, "cache_read_input_tokens": 30, "output_tokens": 1}
ANTHROPIC_END = {"output_tokens": 12, "output_tokens_details": {"thinking_tokens": 5}}
RESPONSES = {
    "input_tokens": 130,
    "input_tokens_details": {"cached_tokens": 30},
    "output_tokens": 12,
    "output_tokens_details": {"reasoning_tokens": 5},
}
CHAT = {
    "prompt_tokens": 130,
    "prompt_tokens_details": {"cached_tokens": 30},
    "completion_tokens": 12,
    "completion_tokens_details": {"reasoning_tokens": 5},
}
GOOGLE = {
    "modelVersion": "answered",
    "usageMetadata": {
        "promptTokenCount": 130,
        "cachedContentTokenCount": 30,
        "candidatesTokenCount": 7,
        "thoughtsTokenCount": 5,
    },
}
THINKING = {"generationConfig": {"thinkingConfig": {"thinkingLevel": "HIGH"}}}
# A path, a request, the events of a stream, and the same reply in one piece.
CASES = {
    "messages": (
        "/v1/messages",
        {"model": "asked", "output_config": {"effort": "high"}},
        [
            {"type": "message_start", "message": {"model": "answered", "usage": ANTHROPIC}},
            {"type": "message_delta", "usage": ANTHROPIC_END | {"input_tokens": None}},
        ],
        {"type": "message", "model": "answered", "usage": ANTHROPIC | ANTHROPIC_END},
    ),
    "responses": (
        "/v1/responses",
        {"model": "asked", "reasoning": {"effort": "high"}},
        [
            {"type": "response.created", "response": {"model": "asked", "usage": None}},
            {"type": "response.completed", "response": {"model": "answered", "usage": RESPONSES}},
        ],
        {"model": "answered", "usage": RESPONSES},
    ),
    "chat": (
        "/v1/chat/completions",
        {"model": "asked", "reasoning_effort": "high"},
        [{"model": "answered", "usage": None}, {"choices": [], "usage": CHAT}, "[DONE]"],
        {"model": "answered", "usage": CHAT},
    ),
    "gemini": (
        "/v1beta/models/asked:streamGenerateContent",
        THINKING,
        [{"usageMetadata": {"promptTokenCount": 130, "candidatesTokenCount": 2}}, GOOGLE],
        [GOOGLE],
    ),
    "gemini with a login": (
        "/v1internal:generateContent",
        {"model": "asked", "request": THINKING},
        [{"response": GOOGLE}],
        {"response": GOOGLE},
    ),
}


def stream(events, newline="\n"):
    data = (each if each == "[DONE]" else json.dumps(each) for each in events)
    frames = "".join(f": comment\nevent: x\ndata: {each}\n\n" for each in data)
    return frames.replace("\n", newline).encode()


def read(path, *chunks):
    reply = Reply(api_at(path))
    for chunk in chunks:
        reply.feed(chunk)
    reply.finish()
    return reply.model, reply.usage


@pytest.mark.anyio
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("name", CASES)
async def test_model_effort_and_tokens_are_reported(name, streamed):
    path, request, events, whole = CASES[name]
    body = stream(events) if streamed else json.dumps(whole, indent=2).encode()
    async with api(body) as (url, _), front(url) as f:
        assert (await f.post(path, request)).content == body
    [seen] = f.requests
    assert (seen.model, seen.answered_by, seen.effort) == ("asked", "answered", "high")
    assert (seen.status, seen.usage) == (200, USAGE)


@pytest.mark.anyio
async def test_a_header_that_names_the_model_outranks_the_body():
    path, request, events, _ = CASES["responses"]
    async with (
        api(stream(events), headers=[("openai-model", "served")]) as (url, _),
        front(url) as f,
    ):
        await f.post(path, request)
    assert f.requests[0].answered_by == "served"


def test_tokens_written_to_the_cache_are_a_part_of_their_own():
    anthropic = {"input_tokens": 1, "cache_creation_input_tokens": 20, "output_tokens": 3}
    openai = {"input_tokens": 21, "input_tokens_details": {"cache_write_tokens": 20}}
    wanted = Usage(input_tokens=1, cached_write_tokens=20, output_tokens=3, total_tokens=24)
    assert read("/v1/messages", stream([{"usage": anthropic}]))[1] == wanted
    assert read("/responses", stream([{"usage": openai | {"output_tokens": 3}}]))[1] == wanted


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", CASES)
def test_any_split_of_a_stream_reads_the_same(name, newline):
    path, _, events, _ = CASES[name]
    body, chance = stream(events, newline), random.Random(0)
    for pieces in (2, 5, 50, len(body)):
        cuts = sorted(chance.sample(range(len(body)), pieces))
        chunks = [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(path, *chunks) == ("answered", USAGE)


def test_an_event_over_the_limit_is_skipped_and_the_next_is_read(monkeypatch):
    monkeypatch.setattr(replies, "MAX_EVENT_BYTES", 1000)
    events = [{"model": "unread", "text": "x" * 1000}, {"usage": CHAT}]
    assert read("/chat/completions", stream(events)) == (None, USAGE)


NAMES = st.sampled_from(
    [
        *("type", "model", "usage", "message", "response", "request", "reasoning", "effort"),
        *(*RESPONSES, *CHAT, *GOOGLE, *GOOGLE["usageMetadata"], "cached_tokens"),
    ]
)
ODD = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["message_start", "\ud800", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)


@given(ODD)
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@pytest.mark.slow
def test_json_of_any_shape_gives_counts_that_add_up(value):
    for path, *_ in CASES.values():
        model, usage = read(path, stream([value]))
        parts = usage.model_dump(exclude_none=True)
        assert parts.pop("total_tokens", 0) == sum(parts.values())
        assert all(count >= 0 for count in parts.values())
        for text in (model, api_at(path).model(path, value), api_at(path).effort(value)):
            assert text is None or text.encode()
