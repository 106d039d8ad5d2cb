"""The OpenAI Responses API, as Codex uses it."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from uuid import uuid4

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

_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_TASK_NAME = "task_of_the_stub"


class OpenAIStub(Stub):
    """A stub of OpenAI's Responses API, for codex. Its `url` is the base URL, and ends in `/v1`."""

    _base_path = "/v1"

    def _read(self, path: str, headers: Mapping[str, str], body: Json) -> Request:
        kind = json.loads(headers.get("x-codex-turn-metadata", "{}")).get("request_kind", "turn")
        # The newest models get their tools as input items.
        holders = [body, *(item for item in body.get("input", []) if isinstance(item, dict))]
        tools = [tool for holder in holders for tool in holder.get("tools", [])]
        return Request(
            path=path,
            headers=headers,
            body=body,
            model=body.get("model"),
            effort=(body.get("reasoning") or {}).get("effort"),
            key=bearer_token(headers),
            text=text_in(body.get("instructions"), body.get("input")),
            tools=tuple(_tool_names(tools)),
            is_turn=path.endswith("/responses") and kind == "turn" and not _schema(body),
            is_compaction=kind == "compaction",
        )

    def _native_call(self, request: Request, step: Action) -> ToolCall:
        if isinstance(step, McpCall):
            return ToolCall(f"mcp__{step.server}.{step.tool}", step.arguments)
        if isinstance(step, SubAgent):
            task = {"task_name": _TASK_NAME, "message": step.prompt, "fork_turns": "none"}
            return ToolCall("collaboration.spawn_agent", task)
        if isinstance(step, ReadFile):
            return ToolCall("exec_command", {"cmd": shlex.join(["cat", os.fspath(step.path)])})
        if isinstance(step, Shell):
            return ToolCall("exec_command", {"cmd": step.command} | _escalation(request))
        lines = "".join(f"+{line}\n" for line in step.content.splitlines())
        patch = f"*** Begin Patch\n*** Add File: {os.fspath(step.path)}\n{lines}*** End Patch"
        return ToolCall("exec_command", {"cmd": f"apply_patch <<'PATCH'\n{patch}\nPATCH"})

    def _unscripted(self, request: Request) -> ToolCall | None:
        """Codex runs a sub-agent in the background, so its parent must be made to wait."""
        items = [item for item in request.body.get("input", []) if isinstance(item, dict)]
        calls = [item for item in items if item.get("type") == "function_call"]
        if calls and _TASK_NAME in calls[-1].get("arguments", ""):
            return ToolCall("collaboration.wait_agent")
        return None

    def _answer_aside(self, request: Request) -> Response:
        schema = _schema(request.body)
        return self._answer(request, Text(json.dumps(example_of(schema)) if schema else "Stub"))

    def _answer(self, request: Request, step: Text | ToolCall) -> Response:
        counts = step if isinstance(step, Text) else step.after
        events = _message(counts.text) if counts is step or counts.text else []
        if isinstance(step, ToolCall):
            ids = {"id": f"item_{uuid4().hex}", "call_id": f"call_{uuid4().hex}"}
            events.append({"type": "response.output_item.done", "item": ids | _call(request, step)})
        read = counts.input_tokens + counts.cached_tokens
        written = counts.output_tokens + counts.thought_tokens
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": counts.thought_tokens},
            "total_tokens": read + written,
        }
        response = {"id": f"resp_{uuid4().hex}", "model": request.model}
        ending: Json = {"status": "completed", "usage": usage}
        if counts.cut:
            ending |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return event_stream(
            [
                {"type": "response.created", "response": response},
                *events,
                {"type": f"response.{ending['status']}", "response": response | ending},
            ]
        )

    def _fail(self, request: Request, error: HttpError) -> Response:
        quota = isinstance(error, DailyQuota)
        code = "insufficient_quota" if quota else _ERROR_CODES.get(error.status, "server_error")
        message = f"The stub was told to answer {error.status}."
        detail = {"type": code, "code": code, "message": message}
        return Response(json.dumps({"error": detail}), error.status)


def _message(text: str) -> list[Json]:
    item: Json = {"id": f"item_{uuid4().hex}", "type": "message", "role": "assistant"}
    content = [{"type": "output_text", "text": text}]
    return [
        {"type": "response.output_item.added", "item": item | {"content": []}},
        {"type": "response.output_text.delta", "item_id": item["id"], "delta": text},
        {"type": "response.output_item.done", "item": item | {"content": content}},
    ]


def _call(request: Request, step: ToolCall) -> Json:
    arguments = json.dumps(dict(step.arguments))
    if "exec" in request.tools and step.name not in request.tools:
        # The newest models reach most tools only from JavaScript that they hand to `exec`.
        code = f"text(await tools.{step.name.replace('.', '__')}({arguments}))"
        return {"type": "custom_tool_call", "name": "exec", "input": code}
    namespace, _, name = step.name.rpartition(".")
    call = {"type": "function_call", "name": name, "arguments": arguments}
    return call | {"namespace": namespace} if namespace else call


def _escalation(request: Request) -> Json:
    """With full access there is no sandbox to leave, and codex refuses a call that asks to."""
    latest_mode = request.text.rpartition("`sandbox_mode` is ")[2]
    if latest_mode.startswith("`danger-full-access`"):
        return {}
    return {"sandbox_permissions": "require_escalated", "justification": "The script says so."}


def _schema(body: Json) -> Json | None:
    """Titles and approval reviews ask for structured output; turns do not."""
    schema: Json | None = ((body.get("text") or {}).get("format") or {}).get("schema")
    return schema


def _tool_names(tools: list[Json]) -> Iterator[str]:
    for tool in tools:
        if tool["type"] == "namespace":
            prefix = "" if tool["name"] == "functions" else f"{tool['name']}."
            yield from (prefix + name for name in _tool_names(tool["tools"]))
        else:
            yield tool.get("name") or tool["type"]
