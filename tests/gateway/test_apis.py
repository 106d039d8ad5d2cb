"""What the gateway reads from each API's requests and replies."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_bridge import Usage
from acp_bridge._gateway import prices
from acp_bridge._gateway import reply as replies
from acp_bridge._gateway.apis import api_at
from acp_bridge._gateway.names import is_another_model
from acp_bridge._gateway.reply import Reply
from acp_bridge._model.usage import total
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
    return reply.model, total(share.usage for share in reply.shares)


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


async def reported(path, *events, model="asked"):
    """What the gateway reports of a stream, which must reach the client as it is."""
    await prices.load()
    async with api(stream(events)) as (url, _), front(url) as f:
        assert (await f.post(path, {"model": model})).content == stream(events)
    return f.requests[0]


@pytest.mark.parametrize(
    ("counts", "parts"),
    [
        ({"total_tokens": 109}, (35, None, None, 12, 62)),
        (
            {"total_tokens": 109, "completion_tokens_details": {"reasoning_tokens": 62}},
            (35, None, None, 12, 62),
        ),
        (
            {"prompt_tokens_details": {"cached_tokens": 30, "cache_write_tokens": 30}},
            (0, 30, 5, 12, None),
        ),
        (
            {"total_tokens": 147, "prompt_tokens_details": {"cached_tokens": 100}},
            (35, 100, None, 12, None),
        ),
        ({"total_tokens": 47, "prompt_cache_hit_tokens": 30}, (5, 30, None, 12, None)),
    ],
)
def test_chat_counts_add_up_to_the_apis_total(counts, parts):
    counts = {"prompt_tokens": 35, "completion_tokens": 12} | counts
    for event in (
        {"usage": counts},
        {"x_groq": {"usage": counts}},
        {"choices": [{"usage": counts}]},
    ):
        _, usage = read("/chat/completions", stream([event]))
        cache = (usage.cached_read_tokens, usage.cached_write_tokens)
        assert (usage.input_tokens, *cache, usage.output_tokens, usage.thought_tokens) == parts
        assert usage.total_tokens == counts.get("total_tokens", 47)


@pytest.mark.parametrize(
    ("path", "event", "reason"),
    [
        ("/v1/messages", {"delta": {"stop_reason": "max_tokens"}}, "max_tokens"),
        ("/v1/messages", {"stop_reason": "model_context_window_exceeded"}, "max_tokens"),
        ("/v1/messages", {"stop_reason": "refusal"}, "refusal"),
        ("/v1/messages", {"stop_reason": "tool_use"}, "end_turn"),
        ("/responses", {"incomplete_details": {"reason": "max_output_tokens"}}, "max_tokens"),
        (
            "/responses",
            {"response": {"incomplete_details": {"reason": "content_filter"}}},
            "refusal",
        ),
        ("/responses", {"output": [{"content": [{"type": "refusal"}]}]}, "refusal"),
        ("/chat/completions", {"choices": [{"finish_reason": "length"}]}, "max_tokens"),
        ("/chat/completions", {"choices": [{"finish_reason": "content_filter"}]}, "refusal"),
        ("/chat/completions", {"choices": [{"delta": {"refusal": "No."}}]}, "refusal"),
        ("/chat/completions", {"choices": [{"delta": {"refusal": None}}]}, None),
        (":generateContent", {"candidates": [{"finishReason": "MAX_TOKENS"}]}, "max_tokens"),
        (":generateContent", {"candidates": [{"finishReason": "SAFETY"}]}, "refusal"),
        (":generateContent", {"promptFeedback": {"blockReason": "OTHER"}}, "refusal"),
    ],
)
def test_why_an_answer_stopped(path, event, reason):
    reply = Reply(api_at(path))
    reply.feed(stream([event]))
    assert reply.stop_reason == reason


@pytest.mark.anyio
async def test_speed_cache_lifetime_and_searches_set_the_price():
    async def cost(**counts):
        event = {"usage": {"input_tokens": 0, "output_tokens": 0} | counts}
        seen = await reported("/v1/messages", event, model="claude-opus-5")
        return seen.usage.cost

    plain = await cost(input_tokens=1000)
    assert await cost(input_tokens=1000, speed="fast") == pytest.approx(2 * plain)
    assert await cost(cache_creation_input_tokens=1000) == pytest.approx(1.25 * plain)
    hour = {"ephemeral_1h_input_tokens": 1000}
    assert await cost(cache_creation_input_tokens=1000, cache_creation=hour) == 2 * plain
    searched = await cost(input_tokens=1000, server_tool_use={"web_search_requests": 1})
    assert searched == pytest.approx(plain + 0.01)


@pytest.mark.anyio
async def test_the_apis_own_cost_comes_before_the_price_of_a_vendors_model():
    async def cost(**stated):
        event = {"usage": {"prompt_tokens": 1000, "completion_tokens": 0} | stated}
        seen = await reported("/chat/completions", event, model="anthropic/claude-sonnet-4.5")
        return seen.usage.cost, seen.usage.cost_estimated

    assert await cost() == (0.003, True)
    assert await cost(cost=0.5) == (0.5, None)
    own_key = {"is_byok": True, "cost_details": {"upstream_inference_cost": 0.25}}
    assert await cost(cost=0.5, **own_key) == (0.75, None)


@pytest.mark.anyio
async def test_the_address_tells_whose_price_holds():
    await prices.load()
    model, usage = "llama-3.3-70b-versatile", Usage(input_tokens=1000)
    assert prices.estimate(model, usage, url="https://api.groq.com/openai/v1")
    assert prices.estimate(model, usage, url="http://127.0.0.1:8080/v1") is None


@pytest.mark.anyio
@pytest.mark.parametrize("events", [CASES["messages"][2][:1], [{"model": "answered"}]])
async def test_a_reply_without_its_last_counts_is_incomplete(events):
    seen = await reported("/v1/messages", *events)
    assert seen.usage.incomplete


@pytest.mark.anyio
@pytest.mark.parametrize(
    "last",
    [
        {"error": {"message": "It broke off."}},
        {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}},
        {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 10}},
    ],
)
async def test_an_answer_whose_tokens_are_not_all_stated_is_incomplete(last):
    seen = await reported("/chat/completions", {"choices": [{"delta": {"content": "Hi"}}]}, last)
    assert seen.usage.incomplete


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("asked", "answered"), [("deepseek-r1:8b", "deepseek-r1:8b"), ("gpt-4o", "/models/tiny.gguf")]
)
async def test_a_model_on_ones_own_machine_has_no_price(asked, answered):
    event = {"model": answered, "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
    seen = await reported("/chat/completions", event, model=asked)
    assert (seen.usage.total_tokens, seen.usage.cost) == (1010, None)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("asked", "answered", "differs"),
    [
        ("gpt-5.6", "gpt-5.6-sol", False),
        ("anthropic/claude-sonnet-4.6", "anthropic/claude-4.6-sonnet-20260217", False),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514", False),
        ("gemini-2.5-pro-preview-03-25", "gemini-2.5-pro", False),
        ("gpt-35-turbo", "gpt-3.5-turbo-0125", False),
        ("deepseek-reasoner", "deepseek-v4-flash", False),
        ("deepseek-v4-flash", "deepseek-chat", False),
        ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet-20241022", False),
        ("gpt-4o", "/models/Qwen3-8B-Q4_K_M.gguf", False),
        ("production", "gpt-5.4-2026-03-05", False),
        ("gpt-5.4", "team-east", False),
        ("gpt-5.4", "gpt-5.4-mini", True),
        ("gpt-5.4", "gpt-4.5", True),
        ("gpt-6-sol", "gpt-6-luna", True),
        ("gpt-5.1-codex", "gpt-5.1", True),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", True),
        ("claude-opus-9", "claude-haiku-9", True),
        ("qwen3-coder-plus", "qwen3-coder-flash", True),
        ("google/gemini-2.0-flash-exp:free", "x-ai/grok-4", True),
    ],
)
async def test_only_a_name_known_to_be_another_models_differs(asked, answered, differs):
    await prices.load()
    assert is_another_model(asked, answered) == differs


NAMES = st.sampled_from(
    [
        *("type", "model", "usage", "message", "response", "request", "reasoning", "effort"),
        *(*RESPONSES, *CHAT, *GOOGLE, *GOOGLE["usageMetadata"], "cached_tokens"),
        *("total_tokens", "iterations", "choices", "candidates", "content", "output", "cost"),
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
        parts = usage.model_dump(exclude_none=True, exclude={"incomplete"})
        assert parts.pop("total_tokens", 0) == sum(parts.values())
        assert all(count >= 0 for count in parts.values())
        for text in (model, api_at(path).model(path, value), api_at(path).effort(value)):
            assert text is None or text.encode()
