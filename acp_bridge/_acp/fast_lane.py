"""From a well-formed update's line straight to its event, in one pass of pydantic.

Parsing with `json` first and validating after would halve the event rate.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Protocol

from pydantic import AliasPath, ValidationError
from pydantic_core import SchemaValidator, core_schema

from acp_bridge._acp.updates import DIRECT, TOOL_UPDATES, Tools
from acp_bridge._transport.framing import Line
from acp_bridge.events import ContextUsage, Event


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

    def take(self, lines: Iterable[Line], listener: EventListener) -> Iterator[Line]:
        """Give the listener their events, and yield the lines that are for the `Decoder`."""
        parse = _line_parser()
        for line in lines:
            if line is None or line.find(b"session/update") < 0:  # `in` is slower on bytes.
                yield line
                continue
            try:
                message = parse(line)
            except ValidationError:
                message = None
            if message is None or message["session"] != self._session_id:
                yield line
                continue
            event = message["update"]
            if type(event) is dict:
                event = self._tools.take(event, len(line))
                if event is None:
                    continue
            elif type(event) is ContextUsage:
                self._on_usage(event)
            listener.on_event(event)


@cache
def _line_parser() -> Callable[[bytes], Any]:
    """Parses a `session/update` notification to its session's id and its event.

    A tool's update stays a dict, since it is only a part of the call that it belongs to.
    """
    kinds: dict[Any, core_schema.CoreSchema] = {}
    for name, event in DIRECT.items():
        event.model_rebuild()
        kinds[name] = event.__pydantic_core_schema__
    for name in TOOL_UPDATES:
        kinds[name] = core_schema.any_schema()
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
    return SchemaValidator(line).validate_json
