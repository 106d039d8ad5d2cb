"""From a line to a message, with the commonest events built in the same pass."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from acp_bridge._transport.framing import salvage, with_valid_text
from acp_bridge._values import dig
from acp_bridge.events import Commands, ContextUsage, Event, Notice, Plan, Text, Thought

DIRECT: dict[str, type[Event]] = {
    "agent_message_chunk": Text,
    "agent_thought_chunk": Thought,
    "plan": Plan,
    "notice": Notice,
    "usage_update": ContextUsage,
    "available_commands_update": Commands,
}
"""The updates that are an event as they stand. Any other stays a dict."""
TOOL_UPDATES = ("tool_call", "tool_call_update")

_BRACE = ord("{")


@cache
def _validator() -> SchemaValidator:
    """Parsing with `json` first and validating after would halve the event rate."""
    anything = core_schema.any_schema()

    def or_anything(schema: core_schema.CoreSchema) -> core_schema.CoreSchema:
        return core_schema.union_schema([schema, anything], mode="left_to_right")

    def fields(**schemas: core_schema.CoreSchema) -> dict[str, core_schema.TypedDictField]:
        return {name: core_schema.typed_dict_field(schema) for name, schema in schemas.items()}

    for event in DIRECT.values():
        event.model_rebuild()
    direct = {name: event.__pydantic_core_schema__ for name, event in DIRECT.items()}
    tools = dict.fromkeys(TOOL_UPDATES, anything)  # named, since a miss builds an error first
    update = or_anything(core_schema.tagged_union_schema({**direct, **tools}, "sessionUpdate"))
    params = core_schema.typed_dict_schema(fields(sessionId=anything, update=update))
    envelope = fields(
        id=anything, method=anything, params=or_anything(params), result=anything, error=anything
    )
    return SchemaValidator(core_schema.typed_dict_schema(envelope, total=False))


class Decoder:
    def __init__(self, nesting: int, on_noise: Callable[[bytes], None]) -> None:
        self._parse = _validator().validate_json
        self._nesting = nesting
        self._on_noise = on_noise
        self._half = ""

    def decode(self, line: bytes) -> Sequence[dict[str, Any]]:
        """The messages in a line: as a rule, one."""
        if _BRACE not in line:  # a failed parse costs too much for a flood of short lines
            if line:
                self._on_noise(line)
            return ()
        try:
            message = self._parse(line)
        except ValidationError:
            return self._repair(line)
        if "params" in message or "result" in message or b'"jsonrpc"' in line:
            return (message,)
        self._on_noise(line)  # a structured log, which may well have an `id` or a `method`
        return ()

    def _repair(self, line: bytes) -> list[dict[str, Any]]:
        messages, noise = salvage(line, self._nesting)
        if noise.strip():
            self._on_noise(noise.encode())
        for message in messages:
            self._join_halves(dig(message, "params", "update", "content"))
        return [with_valid_text(message) for message in messages]

    def _join_halves(self, content: Any) -> None:
        """JavaScript agents may cut a chunk between the two halves of an emoji."""
        if isinstance(text := dig(content, "text"), str) and text:
            if "\udc00" <= text[0] <= "\udfff":
                text = self._half + text
            self._half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
            content["text"] = text.removesuffix(self._half)
