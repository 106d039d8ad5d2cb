"""The Anthropic Messages API, as Claude Code uses it."""

import json
import os
from collections.abc import Mapping
from http import HTTPStatus
from uuid import uuid4

from ._server import Json, Request, Response, Stub, bearer_token, event_stream, text_in
from ._steps import (
    Action,
    DailyQuota,
    HttpError,
    McpCall,
    ReadFile,
    Shell,
    SubAgent,
    Text,
    ToolCall,
)

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class AnthropicStub(Stub):
    """A stub of Anthropic's Messages API. Give its `url` to claude as `ANTHROPIC_BASE_URL`."""

    def _read(self, path: str, headers: Mapping[str, str], body: Json) -> Request:
        tools = tuple(tool["name"] for tool in body.get("tools", []))
        return Request(
            path=path,
            headers=headers,
            body=body,
            model=body.get("model"),
            effort=body.get("output_config", {}).get("effort"),
            key=headers.get("x-api-key") or bearer_token(headers),
            text=text_in(body.get("system"), body.get("messages")),
            tools=tools,
            is_turn=bool(tools) and "count_tokens" not in path,
        )

    def _native_call(self, request: Request, step: Action) -> ToolCall:
        if isinstance(step, McpCall):
            return ToolCall(f"mcp__{step.server}__{step.tool}", step.arguments)
        if isinstance(step, SubAgent):
            task = {"description": "Help", "prompt": step.prompt, "run_in_background": False}
            return ToolCall("Agent", task)
        if isinstance(step, ReadFile):
            return ToolCall("Read", {"file_path": os.fspath(step.path)})
        if isinstance(step, Shell):
            return ToolCall("Bash", {"command": step.command})
        return ToolCall("Write", {"file_path": os.fspath(step.path), "content": step.content})

    def _answer_aside(self, request: Request) -> Response:
        if "count_tokens" in request.path:
            return Response(json.dumps({"input_tokens": Text.input_tokens}))
        # claude asks for a title again and again until it gets this shape.
        return self._answer(request, Text(json.dumps({"title": "Stub"})))

    def _answer(self, request: Request, step: Text | ToolCall) -> Response:
        said = step if isinstance(step, Text) else step.after
        blocks: list[Json] = [{"type": "text", "text": said.text}]
        if isinstance(step, ToolCall):
            call = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": step.name}
            blocks = [*(blocks if said.text else ()), call | {"input": dict(step.arguments)}]
        stop_reason = "end_turn" if isinstance(step, Text) else "tool_use"
        if said.cut:
            stop_reason = "max_tokens"
        usage = {
            "input_tokens": said.input_tokens,
            "cache_read_input_tokens": said.cached_tokens,
            "output_tokens": said.output_tokens + said.thought_tokens,  # the API has one count
        }
        ending = {"stop_reason": stop_reason, "stop_sequence": None}
        message: Json = {
            "id": f"msg_{uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": [],
            "usage": usage | {"output_tokens": 0},
        }
        if not request.body.get("stream"):
            return Response(json.dumps(message | ending | {"content": blocks, "usage": usage}))
        return event_stream(
            [
                {"type": "message_start", "message": message},
                *(event for at, block in enumerate(blocks) for event in _streamed(at, block)),
                {"type": "message_delta", "delta": ending, "usage": usage},
                {"type": "message_stop"},
            ]
        )

    def _fail(self, request: Request, error: HttpError) -> Response:
        message, headers = f"The stub was told to answer {error.status}.", {}
        if isinstance(error, DailyQuota):
            message, headers = "You have reached your usage limit.", {"x-should-retry": "false"}
        elif error.status == HTTPStatus.NOT_FOUND:
            message = f"model: {request.model}"
        detail = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message}
        body = json.dumps({"type": "error", "error": detail})
        return Response(body, error.status, headers=headers)


def _streamed(index: int, block: Json) -> list[Json]:
    if block["type"] == "text":
        opening, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        opening = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return [
        {"type": "content_block_start", "index": index, "content_block": opening},
        {"type": "content_block_delta", "index": index, "delta": delta},
        {"type": "content_block_stop", "index": index},
    ]
