"""From a well-formed update's line straight to its event, in one pass of pydantic.

Parsing with `json` first and validating after would halve the event rate.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Protocol

from pydantic import AliasPath, ValidationError
from pydantic_core import SchemaValidator, core_schema

from acp_bridge._acp.template import Template
from acp_bridge._acp.updates import DIRECT, TOOL_UPDATES, Tools, ToolUpdate
from acp_bridge._transport.framing import Line
from acp_bridge._util.json import encode
from acp_bridge.events import ContextUsage, Event, Text, Thought

# As the official SDKs write it. Leaving this part out saves a tenth of the parsing.
_HEAD = b'{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":%b,"update":'
# The parser's depth of 200 does not count the two levels of an envelope that it is not shown.
_SHALLOW_BYTES = 2 * (200 - 2)


class EventListener(Protocol):
    @property
    def on_event(self) -> Callable[[Event], None]: ...


class FastLane:
    """For the updates of one session."""

    def __init__(
        self, session_id: str | None, tools: Tools, on_usage: Callable[[ContextUsage], None]
    ) -> None:
        self._session_id = session_id
        self._tools = tools
        self._on_usage = on_usage
        self._head = _HEAD % encode(session_id)
        self._envelope = len(self._head) + len(b"}}")
        self._text: Template | None = None
        self._thought: Template | None = None

    def take(self, lines: Iterable[Line], listener: EventListener) -> Iterator[Line]:
        """Give the listener their events, and yield the lines that are for the `Decoder`."""
        for line in lines:
            if line and (
                event := (self._text and self._text.fill(line))
                or (self._thought and self._thought.fill(line))
                or self._parse(line)
            ):
                listener.on_event(event)
            else:
                yield line

    def _parse(self, line: bytes) -> Event | None:
        parse_update, parse_line = _parsers()
        size = len(line) - self._envelope
        update = line.removeprefix(self._head).removesuffix(b"}}") if size < _SHALLOW_BYTES else b""
        try:
            if len(update) == size:  # both ends came off; `startswith` is slower
                event: Event = parse_update(update)
            elif b"session/update" in line and (
                (parsed := parse_line(line))["session"] == self._session_id
            ):
                event = parsed["update"]
            else:
                return None
        except ValidationError:
            return None
        if type(event) is ToolUpdate:
            return self._tools.take(event, len(line))
        if type(event) is ContextUsage:
            self._on_usage(event)
        elif type(event) is Text:
            self._text = Template.of(line, event)
        elif type(event) is Thought:
            self._thought = Template.of(line, event)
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
