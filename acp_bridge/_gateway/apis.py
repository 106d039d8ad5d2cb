"""The model APIs: which paths run a model, and where model, effort, tokens and ending stand.

Any JSON may arrive, so nothing here assumes a shape. What is not found is None.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from acp_bridge._gateway.prices import Terms
from acp_bridge._model.usage import Role, Usage
from acp_bridge._model.values import dig, objects, valid_text

WORTH_READING = re.compile(
    rb'"(?:model|usage|error|response\.(?:failed|refusal)|refusal)|[rR]eason"'
)
"""Is found in every event of which `read` or `is_failure` makes anything. Most are only text."""

# Why an answer stopped, in the words of any of the APIs, in lower case.
_CUT = {
    "length",
    "max_output_tokens",
    "max_tokens",
    "model_context_window_exceeded",
    "model_length",
}
_FILTERED = {
    "blocklist",
    "content_filter",
    "image_prohibited_content",
    "image_safety",
    "model_armor",
}
_FILTERED |= {"prohibited_content", "recitation", "refusal", "safety", "sensitive", "spii"}


class Stated(NamedTuple):
    """What one event, or a whole reply, says."""

    model: str | None
    counts: Any
    stop_reason: str | None
    """`end_turn`, `max_tokens` or `refusal`."""
    service_tier: str | None = None


@dataclass(frozen=True)
class Share:
    """The tokens that one model took in a request."""

    usage: Usage
    terms: Terms = field(default_factory=Terms)
    model: str | None = None
    """None for the model that answers."""
    role: Role | None = None
    """None for the request's own."""


class Api(ABC):
    endpoint: re.Pattern[str]
    """Matches the paths that run a model. Counting tokens does not."""

    def model(self, path: str, request: Any) -> str | None:
        return _text(dig(request, "model"))

    def tool_models(self, request: Any) -> tuple[str, ...]:
        """The models that the request's tools name, which the API would run itself."""
        named = (_text(tool.get("model")) for tool in objects(dig(request, "tools")))
        return tuple(filter(None, named))

    @abstractmethod
    def effort(self, request: Any) -> str | None: ...

    @abstractmethod
    def read(self, event: Any) -> Stated: ...

    def is_failure(self, event: Any) -> bool:
        """A stream that began with status 200 can still end in an error."""
        failed = dig(event, "type") in ("error", "response.failed")
        return failed or bool(dig(event, "error"))

    @abstractmethod
    def shares(self, counts: dict[str, Any]) -> list[Share]:
        """The API's counts, in parts that do not overlap. The answering model's come first."""

    def error(self, status: int, message: str) -> dict[str, Any]:
        detail = {"type": "invalid_request_error", "code": "acp_bridge_refused", "message": message}
        return {"error": detail}


class Messages(Api):
    endpoint = re.compile(r"/v1/messages$")

    def effort(self, request: Any) -> str | None:
        return _text(dig(request, "output_config", "effort"))

    def read(self, event: Any) -> Stated:
        starts = dig(event, "type") == "message_start"
        message = event.get("message") if starts else event
        model, counts = _text(dig(message, "model")), dig(message, "usage")
        if starts and isinstance(counts, dict):
            # Its output count is a placeholder, which must not stand for a reply that is cut short.
            counts = counts | {"output_tokens": None}
        for block in objects([dig(event, "content_block"), *objects(dig(event, "content"))]):
            if block.get("type") == "fallback":
                model = _text(dig(block, "to", "model")) or model
        reason = dig(event, "delta", "stop_reason") or dig(event, "stop_reason")
        return Stated(_fallback_model(counts) or model, counts, _stop_reason(reason))

    def shares(self, counts: dict[str, Any]) -> list[Share]:
        """The top-level counts are the answering model's. Only `iterations` has the rest."""
        shares, fallback = [self._share(counts, counts)], _fallback_model(counts)
        for step in objects(counts.get("iterations")):
            kind, model = step.get("type"), _text(step.get("model"))
            if kind not in ("message", "fallback_message"):  # such as an advisor's
                role: Role = "compaction" if kind == "compaction" else "side"
                shares.append(replace(self._share(step, counts), model=model, role=role))
            elif fallback and model not in (None, fallback):  # This model declined.
                shares.append(replace(self._share(step, counts), model=model))
        return shares

    def _share(self, step: dict[str, Any], counts: dict[str, Any]) -> Share:
        thoughts = _count(step, "output_tokens_details", "thinking_tokens")
        usage = _usage(
            input_tokens=_count(step, "input_tokens"),
            cached_read_tokens=_count(step, "cache_read_input_tokens"),
            cached_write_tokens=_count(step, "cache_creation_input_tokens"),
            output_tokens=_less(_count(step, "output_tokens"), thoughts),
            thought_tokens=thoughts,
        )
        terms = Terms(
            hour_long_writes=_count(step, "cache_creation", "ephemeral_1h_input_tokens") or 0,
            web_searches=_count(step, "server_tool_use", "web_search_requests") or 0,
            service=_service(counts),
        )
        return Share(usage, terms)

    def error(self, status: int, message: str) -> dict[str, Any]:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


class Responses(Api):
    endpoint = re.compile(r"/responses(/compact)?$")

    def effort(self, request: Any) -> str | None:
        return _text(dig(request, "reasoning", "effort"))

    def read(self, event: Any) -> Stated:
        response = dig(event, "response") or event
        reason = dig(response, "incomplete_details", "reason")
        if not reason and dig(response, "status") == "completed":
            reason = "completed"
        items = objects(dig(response, "output"))
        kinds = [part.get("type") for item in items for part in objects(item.get("content"))]
        if "refusal" in kinds or dig(event, "type") == "response.refusal.done":
            reason = "refusal"
        model, tier = _text(dig(response, "model")), _text(dig(response, "service_tier"))
        return Stated(model, dig(response, "usage"), _stop_reason(reason), tier)

    def shares(self, counts: dict[str, Any]) -> list[Share]:
        return [_openai_share(counts, "input_tokens", "output_tokens")]


class ChatCompletions(Api):
    endpoint = re.compile(r"/chat/completions$")

    def effort(self, request: Any) -> str | None:
        return _text(dig(request, "reasoning_effort") or dig(request, "reasoning", "effort"))

    def read(self, event: Any) -> Stated:
        choice = _first(dig(event, "choices"))
        # Groq and Moonshot each have a place of their own for a stream's counts.
        counts = dig(event, "usage") or dig(event, "x_groq", "usage") or choice.get("usage")
        refuses = dig(choice, "delta", "refusal") or dig(choice, "message", "refusal")
        reason = _stop_reason("refusal" if refuses else choice.get("finish_reason"))
        return Stated(_text(dig(event, "model")), counts, reason, _text(dig(event, "service_tier")))

    def shares(self, counts: dict[str, Any]) -> list[Share]:
        return [_openai_share(counts, "prompt_tokens", "completion_tokens")]


class GenerateContent(Api):
    """Under a Google login the model is in the body, and `request` and `response` wrap the rest."""

    endpoint = re.compile(r"(?:/models/(.+))?:(?:generateContent|streamGenerateContent)$")

    def model(self, path: str, request: Any) -> str | None:
        found = self.endpoint.search(path)
        return _text(found and found[1]) or super().model(path, request)

    def effort(self, request: Any) -> str | None:
        thinking = dig(dig(request, "request") or request, "generationConfig", "thinkingConfig")
        level = _text(dig(thinking, "thinkingLevel"))
        if level:
            return level.lower()
        budget = dig(thinking, "thinkingBudget")
        return str(budget) if type(budget) is int else None

    def read(self, event: Any) -> Stated:
        event = dig(event, "response") or event
        model = _text(dig(event, "modelVersion"))
        counts = dig(event, "usageMetadata")
        reason = _first(dig(event, "candidates")).get("finishReason")
        if dig(event, "promptFeedback", "blockReason"):
            reason = "refusal"
        tier = _text(dig(counts, "serviceTier"))
        return Stated(model and model.removeprefix("models/"), counts, _stop_reason(reason), tier)

    def shares(self, counts: dict[str, Any]) -> list[Share]:
        cached = _count(counts, "cachedContentTokenCount")
        prompt = _less(_count(counts, "promptTokenCount"), cached)
        fetched = _count(counts, "toolUsePromptTokenCount")
        output = _count(counts, "candidatesTokenCount")
        if output is None and "totalTokenCount" in counts:  # It leaves out a count of 0.
            output = 0
        usage = _usage(
            input_tokens=(prompt or 0) + fetched if fetched else prompt,
            cached_read_tokens=cached,
            output_tokens=output,
            thought_tokens=_count(counts, "thoughtsTokenCount"),
        )
        return [Share(usage, Terms(service=_service(counts)))]

    def error(self, status: int, message: str) -> dict[str, Any]:
        return {"error": {"code": status, "status": "FAILED_PRECONDITION", "message": message}}


_APIS = (Messages(), Responses(), ChatCompletions(), GenerateContent())


def api_at(path: str) -> Api | None:
    """The API that a POST to this path speaks; None if it runs no model that we can read."""
    return next((api for api in _APIS if api.endpoint.search(path)), None)


def stated_cost(counts: dict[str, Any]) -> float | None:
    """What the API says that the whole request costs, in US dollars. OpenRouter does."""
    costs = [counts.get("cost")]
    if counts.get("is_byok") is True:  # `cost` is then only the reseller's fee.
        costs.append(dig(counts, "cost_details", "upstream_inference_cost"))
    amounts = [cost for cost in costs if isinstance(cost, int | float) and 0 <= cost < 1e15]
    return sum(amounts) if len(amounts) == len(costs) else None


def _openai_share(counts: dict[str, Any], read: str, written: str) -> Share:
    """The servers of these APIs disagree on what the parts include. The total settles it."""
    prompt, output = _count(counts, read), _count(counts, written)
    cached = _count(counts, f"{read}_details", "cached_tokens")
    for name in ("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"):
        cached = _count(counts, name) if cached is None else cached
    stored = _count(counts, f"{read}_details", "cache_write_tokens")
    thoughts = _count(counts, f"{written}_details", "reasoning_tokens")
    if prompt is not None and output is not None:
        surplus = _less(_count(counts, "total_tokens"), prompt, output) or 0
        if surplus == (cached or 0) + (stored or 0):
            prompt += surplus
        elif surplus:  # Gemini and xAI leave the thinking out of the output.
            output += surplus
            thoughts = thoughts or surplus
        # A cache that was written for this request and then read has the same tokens in both.
        cached = cached and min(cached, prompt)
        stored = stored and min(stored, prompt - (cached or 0))
        thoughts = thoughts and min(thoughts, output)
    usage = _usage(
        input_tokens=_less(prompt, cached, stored),
        cached_read_tokens=cached,
        cached_write_tokens=stored,
        output_tokens=_less(output, thoughts),
        thought_tokens=thoughts,
    )
    return Share(usage, Terms(service=_service(counts)))


def _fallback_model(counts: Any) -> str | None:
    """The model that Anthropic's server fell back on. It need not send a block for that."""
    steps = [s for s in objects(dig(counts, "iterations")) if s.get("type") == "fallback_message"]
    return _text(steps[-1].get("model")) if steps else None


def _service(counts: dict[str, Any]) -> dict[str, str]:
    stated = {name: _text(counts.get(name)) for name in ("speed", "service_tier")}
    return {name: value for name, value in stated.items() if value}


def _stop_reason(stated: object) -> str | None:
    reason = (_text(stated) or "").lower()
    if reason in _CUT:
        return "max_tokens"
    if reason in _FILTERED:
        return "refusal"
    return "end_turn" if reason else None


def _first(items: Any) -> dict[str, Any]:
    return next(iter(objects(items)), {})


def _usage(**parts: int | None) -> Usage:
    known = [count for count in parts.values() if count is not None]
    return Usage.model_validate(parts | {"total_tokens": sum(known) if known else None})


def _less(whole: int | None, *parts: int | None) -> int | None:
    return None if whole is None else max(0, whole - sum(part or 0 for part in parts))


def _count(counts: dict[str, Any], *path: str) -> int | None:
    count = dig(counts, *path)
    return count if type(count) is int and 0 <= count < 2**53 else None


def _text(value: object) -> str | None:
    return valid_text(value) if isinstance(value, str) and value else None
