"""The model APIs: which paths run a model, and where model, effort and tokens stand.

Any JSON may arrive, so nothing here assumes a shape. What is not found is None.
"""

import re
from abc import ABC, abstractmethod
from typing import Any

from acp_bridge._model.usage import Usage
from acp_bridge._model.values import dig, objects, valid_text

WORTH_READING = re.compile(rb'"(?:model|usage|error|response\.failed)')
"""Is found in every event of which `read` or `is_failure` makes anything. Most are only text."""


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

    def read(self, event: Any) -> tuple[str | None, Any]:
        """The model and the counts that an event, or a whole reply, states."""
        return _text(dig(event, "model")), dig(event, "usage")

    def is_failure(self, event: Any) -> bool:
        """A stream that began with status 200 can still end in an error."""
        failed = dig(event, "type") in ("error", "response.failed")
        return failed or bool(dig(event, "error"))

    @abstractmethod
    def usage(self, counts: dict[str, Any]) -> Usage:
        """The API's counts as parts that do not overlap."""

    def error(self, status: int, message: str) -> dict[str, Any]:
        detail = {"type": "invalid_request_error", "code": "acp_bridge_refused", "message": message}
        return {"error": detail}


class Messages(Api):
    endpoint = re.compile(r"/v1/messages$")

    def effort(self, request: Any) -> str | None:
        return _text(dig(request, "output_config", "effort"))

    def read(self, event: Any) -> tuple[str | None, Any]:
        if dig(event, "type") != "message_start":
            return super().read(event)
        model, counts = super().read(event.get("message"))
        # Its output count is a placeholder, which must not stand for a reply that is cut short.
        return model, counts | {"output_tokens": None} if isinstance(counts, dict) else None

    def usage(self, counts: dict[str, Any]) -> Usage:
        thoughts = _count(counts, "output_tokens_details", "thinking_tokens")
        return _usage(
            input_tokens=_count(counts, "input_tokens"),
            cached_read_tokens=_count(counts, "cache_read_input_tokens"),
            cached_write_tokens=_count(counts, "cache_creation_input_tokens"),
            output_tokens=_less(_count(counts, "output_tokens"), thoughts),
            thought_tokens=thoughts,
        )

    def error(self, status: int, message: str) -> dict[str, Any]:
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


class Responses(Api):
    endpoint = re.compile(r"/responses(/compact)?$")

    def effort(self, request: Any) -> str | None:
        return _text(dig(request, "reasoning", "effort"))

    def read(self, event: Any) -> tuple[str | None, Any]:
        return super().read(dig(event, "response") or event)

    def usage(self, counts: dict[str, Any]) -> Usage:
        return _openai_usage(counts, "input_tokens", "output_tokens")


class ChatCompletions(Api):
    endpoint = re.compile(r"/chat/completions$")

    def effort(self, request: Any) -> str | None:
        return _text(dig(request, "reasoning_effort") or dig(request, "reasoning", "effort"))

    def usage(self, counts: dict[str, Any]) -> Usage:
        return _openai_usage(counts, "prompt_tokens", "completion_tokens")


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

    def read(self, event: Any) -> tuple[str | None, Any]:
        event = dig(event, "response") or event
        model = _text(dig(event, "modelVersion"))
        return model and model.removeprefix("models/"), dig(event, "usageMetadata")

    def usage(self, counts: dict[str, Any]) -> Usage:
        cached = _count(counts, "cachedContentTokenCount")
        prompt = _less(_count(counts, "promptTokenCount"), cached)
        fetched = _count(counts, "toolUsePromptTokenCount")
        return _usage(
            input_tokens=(prompt or 0) + fetched if fetched else prompt,
            cached_read_tokens=cached,
            output_tokens=_count(counts, "candidatesTokenCount"),
            thought_tokens=_count(counts, "thoughtsTokenCount"),
        )

    def error(self, status: int, message: str) -> dict[str, Any]:
        return {"error": {"code": status, "status": "FAILED_PRECONDITION", "message": message}}


_APIS = (Messages(), Responses(), ChatCompletions(), GenerateContent())


def api_at(path: str) -> Api | None:
    """The API that a POST to this path speaks; None if it runs no model that we can read."""
    return next((api for api in _APIS if api.endpoint.search(path)), None)


def _openai_usage(counts: dict[str, Any], read: str, written: str) -> Usage:
    cached = _count(counts, f"{read}_details", "cached_tokens")
    stored = _count(counts, f"{read}_details", "cache_write_tokens")
    thoughts = _count(counts, f"{written}_details", "reasoning_tokens")
    return _usage(
        input_tokens=_less(_count(counts, read), cached, stored),
        cached_read_tokens=cached,
        cached_write_tokens=stored,
        output_tokens=_less(_count(counts, written), thoughts),
        thought_tokens=thoughts,
    )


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
