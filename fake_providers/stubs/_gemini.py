"""The Gemini API, as Gemini CLI uses it."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus

from ._server import Json, Request, Response, Stub, bearer_token, event_stream, example_of, text_in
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
from ._tools import call_with_examples

_STATUS_NAMES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}
_DAILY_QUOTA = {
    "@type": "type.googleapis.com/google.rpc.QuotaFailure",
    "violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}],
}


class GeminiStub(Stub):
    """A stub of the Gemini API. Give its `url` to gemini as `GOOGLE_GEMINI_BASE_URL`."""

    def _read(self, path: str, headers: Mapping[str, str], body: Json) -> Request:
        thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
        tools = tuple(
            function["name"]
            for group in body.get("tools", [])
            for function in group.get("functionDeclarations", [])
        )
        return Request(
            path=path,
            headers=headers,
            body=body,
            model=path.partition("/models/")[2].rpartition(":")[0] or None,
            effort=thinking.get("thinkingLevel", "").lower() or None,
            key=headers.get("x-goog-api-key") or bearer_token(headers),
            text=text_in(body.get("systemInstruction"), body.get("contents")),
            tools=tools,
            is_turn=bool(tools) and _streams(path),
        )

    def _native_call(self, request: Request, step: Action) -> ToolCall:
        if isinstance(step, McpCall):
            return ToolCall(f"mcp_{step.server}_{step.tool}", step.arguments)
        if isinstance(step, SubAgent):
            return ToolCall("invoke_agent", {"agent_name": "cli_help", "prompt": step.prompt})
        if isinstance(step, ReadFile):
            return ToolCall("read_file", {"file_path": os.fspath(step.path)})
        if isinstance(step, Shell):
            return ToolCall("run_shell_command", {"command": step.command})
        return ToolCall("write_file", {"file_path": os.fspath(step.path), "content": step.content})

    def _answer_aside(self, request: Request) -> Response:
        if ":countTokens" in request.path:
            return Response(json.dumps({"totalTokens": Text.input_tokens}))
        schema = request.body.get("generationConfig", {}).get("responseJsonSchema")
        return self._answer(request, Text(json.dumps(example_of(schema)) if schema else "Stub"))

    def _answer(self, request: Request, step: Text | ToolCall) -> Response:
        if isinstance(step, Text) and "complete_task" in request.tools:  # how a sub-agent ends
            step = replace(call_with_examples(request.body, "complete_task"), after=step)
        said = step if isinstance(step, Text) else step.after
        parts: list[Json] = [{"text": said.text}] if said.text or said is step else []
        if isinstance(step, ToolCall):
            parts.append({"functionCall": {"name": step.name, "args": dict(step.arguments)}})
        prompt_tokens = said.input_tokens + said.cached_tokens
        reason = "MAX_TOKENS" if said.cut else "STOP"
        reply = {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason}],
            "modelVersion": request.model,
            "usageMetadata": {
                "promptTokenCount": prompt_tokens,
                "cachedContentTokenCount": said.cached_tokens,
                "candidatesTokenCount": said.output_tokens,
                "thoughtsTokenCount": said.thought_tokens,
                "totalTokenCount": prompt_tokens + said.output_tokens + said.thought_tokens,
            },
        }
        return event_stream([reply]) if _streams(request.path) else Response(json.dumps(reply))

    def _fail(self, request: Request, error: HttpError) -> Response:
        message = f"The stub was told to answer {error.status}."
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            # Like Google's, it names no status. Gemini CLI 0.47 passes on nothing but these words.
            message = "Resource has been exhausted."
        detail = {
            "code": error.status,
            "status": _STATUS_NAMES.get(error.status, "INTERNAL"),
            "message": message,
            "details": [_DAILY_QUOTA] if isinstance(error, DailyQuota) else [],
        }
        return Response(json.dumps({"error": detail}), error.status)


def _streams(path: str) -> bool:
    return ":streamGenerateContent" in path
