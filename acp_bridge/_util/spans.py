"""OpenTelemetry spans, by the GenAI conventions. They cost nothing unless the host traces.

The library only uses the host's tracer provider. Text that a person or a model wrote is left out
unless the conventions' own variable asks for it, and so are error messages, which may quote it.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from acp_bridge._model.content import Block, as_text
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import AgentInfo, Result, Usage
from acp_bridge._util.secrets import Secrets
from acp_bridge._version import __version__
from acp_bridge.events import Event, ModelRequest, PermissionDecided, ToolCall

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURING = ("true", "span_only", "span_and_event")

Attributes = dict[str, Any]

current_turn: ContextVar["TurnSpan | None"] = ContextVar("acp_bridge_turn_span", default=None)


def tracer() -> "Tracer | None":
    """None until the host has set a tracer provider, for which it must have imported the API."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return provider.get_tracer("acp_bridge", __version__)


def about(name: str, vendor: str | None, session_id: str, model: str | None) -> Attributes:
    """What every span of a session says. `name` is its provider's."""
    return {
        "gen_ai.agent.name": name,
        "gen_ai.provider.name": vendor or name,
        "gen_ai.conversation.id": session_id,
        "gen_ai.request.model": model,
    }


@contextmanager
def start_span(tracer: "Tracer", session: Attributes) -> Iterator["Span"]:
    with _agent_span(tracer, "create_agent", session) as span:
        yield span


def note_start(span: "Span", agent: AgentInfo | None, origin: str, was_spare: bool) -> None:
    version = agent.version if agent else None
    found = {"acp_bridge.conversation": origin, "acp_bridge.spare": was_spare}
    span.set_attributes(_known({"gen_ai.agent.version": version, **found}))


@contextmanager
def turn_span(
    tracer: "Tracer", session: Attributes, turn_id: str, prompt: Sequence[Block]
) -> Iterator["TurnSpan"]:
    with _agent_span(tracer, "invoke_agent", session | {"acp_bridge.turn.id": turn_id}) as span:
        token = current_turn.set(turn := TurnSpan(tracer, span, session, prompt))
        try:
            yield turn
        except BridgeError as error:
            if error.partial:
                turn.note_result(error.partial)
            raise
        finally:
            current_turn.reset(token)
            turn.end_open_calls()


class TurnSpan:
    """Makes the spans within one turn out of its events."""

    def __init__(
        self, tracer: "Tracer", span: "Span", session: Attributes, prompt: Sequence[Block]
    ) -> None:
        from opentelemetry.trace import set_span_in_context

        self._tracer = tracer
        self._span = span
        self._parent = set_span_in_context(span)  # events arrive in the process's own task
        self._session = session
        self._prompt = prompt
        self._secrets = Secrets()
        self._captures = os.environ.get(_CAPTURE, "").lower() in _CAPTURING
        self._open_calls: dict[str, Span] = {}
        self._ended_calls: set[str] = set()

    def note_sent(self, model: str | None, secrets: Secrets) -> None:
        """Only now is it known what to mask, and which choice holds for the turn."""
        self._secrets = secrets
        self._span.set_attributes(_known({"gen_ai.request.model": model}))
        if self._captures:
            self._capture(self._span, "input.messages", [_message("user", as_text(self._prompt))])

    def on_event(self, event: Event) -> None:
        if type(event) is ToolCall:
            self._on_tool_call(event)
        elif type(event) is PermissionDecided:
            if span := self._span_of(event.tool_call):
                span.set_attribute("acp_bridge.permission.granted", event.granted)
        elif type(event) is ModelRequest:
            self._on_model_request(event)

    def note_result(self, result: Result) -> None:
        found = {
            "gen_ai.response.model": result.model,
            "gen_ai.response.finish_reasons": [result.stop_reason],
            "acp_bridge.model.evidence": result.model_evidence,
            "acp_bridge.model.substituted": result.substituted,
        }
        self._span.set_attributes(_known(found | _usage(result.usage)))
        if self._captures:
            answer = _message("assistant", result.text) | {"finish_reason": result.stop_reason}
            self._capture(self._span, "output.messages", [answer])

    def end_open_calls(self) -> None:
        """They may run on in the background."""
        for span in self._open_calls.values():
            span.end()

    def _span_of(self, call: ToolCall) -> "Span | None":
        if call.id in self._ended_calls:
            return None
        if call.id not in self._open_calls:
            first = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.id": call.id}
            self._open_calls[call.id] = self._tracer.start_span(
                "execute_tool", self._parent, attributes=first
            )
        # Not its title, which is often the command or the path.
        span, name = self._open_calls[call.id], call.name or call.tool_kind
        span.update_name(f"execute_tool {name}")
        span.set_attributes({"gen_ai.tool.name": name, "acp_bridge.tool.kind": call.tool_kind})
        return span

    def _on_tool_call(self, call: ToolCall) -> None:
        if (span := self._span_of(call)) and call.status in ("completed", "failed"):
            if call.status == "failed":
                _mark_failed(span, "tool_error")
            if self._captures:
                self._capture(span, "tool.call.arguments", call.raw_input)
                self._capture(span, "tool.call.result", call.raw_output or call.content)
            self._ended_calls.add(call.id)
            self._open_calls.pop(call.id).end()

    def _on_model_request(self, request: ModelRequest) -> None:
        from opentelemetry.trace import SpanKind

        found = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": request.model,
            "gen_ai.response.model": request.answered_by,
            "http.response.status_code": request.status,
            "acp_bridge.request.role": request.role,
            "acp_bridge.request.effort": request.effort,
        }
        span = self._tracer.start_span(
            f"chat {request.model or ''}".strip(),
            self._parent,
            SpanKind.CLIENT,
            _known(self._session | found | _usage(request.usage)),
            start_time=time.time_ns() - int(request.seconds * 1e9),  # it is told of as it ends
        )
        if request.refused or (request.status or 0) >= 400:
            _mark_failed(span, "refused" if request.refused else str(request.status))
        span.end()

    def _capture(self, span: "Span", name: str, value: object) -> None:
        if value:
            text = json.dumps(self._secrets.mask_json(value), ensure_ascii=False)
            span.set_attribute(f"gen_ai.{name}", text)


@contextmanager
def _agent_span(tracer: "Tracer", operation: str, attributes: Attributes) -> Iterator["Span"]:
    from opentelemetry.trace import SpanKind

    with tracer.start_as_current_span(
        f"{operation} {attributes['gen_ai.agent.name']}",
        kind=SpanKind.CLIENT,
        attributes=_known({"gen_ai.operation.name": operation, **attributes}),
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            _mark_failed(
                span, error.kind if isinstance(error, BridgeError) else type(error).__name__
            )
            raise


def _mark_failed(span: "Span", kind: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _usage(usage: Usage) -> Attributes:
    """The conventions' two totals include the parts that `Usage` keeps apart."""
    inputs = (usage.input_tokens, usage.cached_read_tokens, usage.cached_write_tokens)
    return {
        "gen_ai.usage.input_tokens": _total(*inputs),
        "gen_ai.usage.output_tokens": _total(usage.output_tokens, usage.thought_tokens),
        "gen_ai.usage.cache_read.input_tokens": usage.cached_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cached_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.thought_tokens,
        "acp_bridge.usage.cost": usage.cost,
        "acp_bridge.usage.currency": usage.currency,
        "acp_bridge.usage.incomplete": usage.incomplete or None,
    }


def _total(*counts: int | None) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
