"""From a line to a message, or for the commonest lines straight to an event."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pydantic import AliasPath
from pydantic_core import SchemaValidator, core_schema, from_json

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
"""The updates that are an event as they stand."""
TOOL_UPDATES = ("tool_call", "tool_call_update")

_BRACE = ord("{")


@cache
def update_parser() -> Callable[[bytes], dict[str, Any] | None]:
    """The fast lane: from a well-formed update's line to its `session` and `update`, in one pass.

    Parsing with `json` first and validating after would halve the event rate. Any other line is
    for the `Decoder`: it gives None, or raises ValidationError if it is not even JSON.
    """
    for event in DIRECT.values():
        event.model_rebuild()
    kinds: dict[Any, core_schema.CoreSchema] = {
        **{name: event.__pydantic_core_schema__ for name, event in DIRECT.items()},
        **dict.fromkeys(TOOL_UPDATES, core_schema.any_schema()),
    }
    field, update = (
        core_schema.typed_dict_field,
        core_schema.tagged_union_schema(kinds, "sessionUpdate"),
    )
    fields = {
        "id": field(core_schema.none_schema(), required=False),
        "method": field(core_schema.literal_schema(["session/update"])),
        "session": field(
            core_schema.any_schema(), validation_alias=AliasPath("params", "sessionId").path
        ),
        "update": field(update, validation_alias=AliasPath("params", "update").path),
    }
    line = core_schema.typed_dict_schema(fields)
    line_or_none = core_schema.with_default_schema(line, default=None, on_error="default")
    return SchemaValidator(line_or_none).validate_json


class Decoder:
    def __init__(self, nesting: int, on_noise: Callable[[bytes], None]) -> None:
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
            message = from_json(line)
        except ValueError:
            message = None
        if type(message) is not dict:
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
