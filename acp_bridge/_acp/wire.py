"""From a line to a message, or for the commonest lines straight to an event."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pydantic import AliasPath, Field, ValidationError
from pydantic_core import SchemaValidator, core_schema, from_json

from acp_bridge._json import encode
from acp_bridge._transport.framing import salvage, with_valid_text
from acp_bridge._values import dig
from acp_bridge.events import Commands, ContextUsage, Event, Notice, Plan, Text, Thought, ToolCall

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
# As the official SDKs write it. Not parsing this part saves a fifth of a chunk's time.
_HEAD = b'{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":%b,"update":'
# The parser's depth of 200 does not count the two levels of an envelope that it is not shown.
_SHALLOW_BYTES = 2 * (200 - 2)


class ToolUpdate(ToolCall):
    """What one update says of a call. On the wire, `kind` is the tool's and not the event's."""

    kind: Any = None
    tool_kind: str = Field(default="other", validation_alias="kind")


class FastLane:
    """From the well-formed updates of one session to events, each in one pass of pydantic.

    Parsing with `json` first and validating after would halve the event rate.
    """

    def __init__(self, session_id: str | None) -> None:
        self._session_id = session_id
        self._head = _HEAD % encode(session_id)
        self._envelope = len(self._head) + len(b"}}")
        self._parse_update, self._parse_line = _parsers()

    def read(self, line: bytes) -> Event | None:
        """None for a line that is for the `Decoder`."""
        event: Event | None = None
        size = len(line) - self._envelope
        update = line.removeprefix(self._head).removesuffix(b"}}") if size < _SHALLOW_BYTES else b""
        try:
            if len(update) == size:  # both ends came off; `startswith` and `endswith` are slower
                event = self._parse_update(update)
            elif b"session/update" in line:
                parsed = self._parse_line(line)
                event = parsed["update"] if parsed["session"] == self._session_id else None
        except ValidationError:
            return None
        return event


@cache
def _parsers() -> tuple[Callable[[bytes], Any], Callable[[bytes], Any]]:
    """For an update alone, and for a whole line."""
    events = DIRECT | dict.fromkeys(TOOL_UPDATES, ToolUpdate)
    for event in events.values():
        event.model_rebuild()
    kinds: dict[Any, core_schema.CoreSchema] = {
        name: event.__pydantic_core_schema__ for name, event in events.items()
    }
    update = core_schema.tagged_union_schema(kinds, "sessionUpdate")
    field, session = core_schema.typed_dict_field, core_schema.any_schema()
    line = core_schema.typed_dict_schema(
        {
            "id": field(core_schema.none_schema(), required=False),
            "method": field(core_schema.literal_schema(["session/update"])),
            "session": field(session, validation_alias=AliasPath("params", "sessionId").path),
            "update": field(update, validation_alias=AliasPath("params", "update").path),
        }
    )
    return SchemaValidator(update).validate_json, SchemaValidator(line).validate_json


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
