"""The OpenAI Chat Completions API, which most other agents can be pointed at."""

import json
from collections.abc import Mapping
from uuid import uuid4

from ._server import Json, Request, Response, Stub, bearer_token, event_stream, text_in
from ._steps import DailyQuota, HttpError, Text, ToolCall

_ERROR_CODES = {
    400: "invalid_request_error",
    401: "invalid_api_key",
    404: "model_not_found",
    429: "rate_limit_exceeded",
}
# Agents that retry mostly honour these, and otherwise wait for seconds.
_RETRY_SOON = {"retry-after-ms": "10", "retry-after": "1"}


class ChatStub(Stub):
    """A stub of the Chat Completions API. Its `url` is the base URL, and ends in `/v1`."""

    _base_path = "/v1"

    def _read(self, path: str, headers: Mapping[str, str], body: Json) -> Request:
        tools = tuple(tool.get("function", tool).get("name") for tool in body.get("tools") or ())
        return Request(
            path=path,
            headers=headers,
            body=body,
            model=body.get("model"),
            effort=body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort"),
            key=bearer_token(headers),
            text=text_in(body.get("messages")),
            tools=tools,
            is_turn=bool(tools) and path.endswith("/chat/completions"),
        )

    def _answer_aside(self, request: Request) -> Response:
        return self._answer(request, Text("Stub"))

    def _answer(self, request: Request, step: Text | ToolCall) -> Response:
        said = step if isinstance(step, Text) else step.after
        message: Json = {"role": "assistant", "content": said.text}
        if isinstance(step, ToolCall):
            function = {"name": step.name, "arguments": json.dumps(dict(step.arguments))}
            call = {"index": 0, "id": f"call_{uuid4().hex}", "type": "function"}
            message["tool_calls"] = [call | {"function": function}]
        reason = "length" if said.cut else "stop" if step is said else "tool_calls"
        ending = {"index": 0, "finish_reason": reason}
        reply = {"id": f"chatcmpl-{uuid4().hex}", "created": 1, "model": request.model}
        if not request.body.get("stream"):
            whole = {"choices": [ending | {"message": message}], "usage": _usage(said)}
            return Response(json.dumps(reply | {"object": "chat.completion"} | whole))
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [ending | {"delta": {}}]},
            {"choices": [], "usage": _usage(said)},
        ]
        stream = event_stream(reply | {"object": "chat.completion.chunk"} | c for c in chunks)
        return Response(f"{stream.body}data: [DONE]\n\n", content_type=stream.content_type)

    def _fail(self, request: Request, error: HttpError) -> Response:
        quota = isinstance(error, DailyQuota)
        code = "insufficient_quota" if quota else _ERROR_CODES.get(error.status, "server_error")
        message = f"The stub was told to answer {error.status}."
        detail = {"type": code, "code": code, "message": message}
        return Response(json.dumps({"error": detail}), error.status, headers=_RETRY_SOON)


def _usage(counts: Text) -> Json:
    """This API counts cached input within the input, and thoughts within the output."""
    read = counts.input_tokens + counts.cached_tokens
    written = counts.output_tokens + counts.thought_tokens
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": counts.thought_tokens},
    }
