"""Turns the updates that need state or repair into events."""

from typing import Any, TypeVar

from pydantic import ValidationError

from acp_bridge._acp.settings import Settings
from acp_bridge._acp.wire import DIRECT, TOOL_UPDATES
from acp_bridge._values import dig, size_of
from acp_bridge.events import Attachment, Commands, Event, OptionsChanged, Plan, ToolCall, Unknown

E = TypeVar("E", bound=Event)

_FINISHED = ("completed", "failed")
# Without these an event would say something untrue, such as that the plan is empty.
_SUBSTANCE: dict[type[Event], tuple[str, ...]] = {
    Plan: ("entries",),
    Commands: ("availableCommands",),
}


class Tools:
    """The merged state of each tool call. An update replaces fields, so none accumulates."""

    def __init__(self) -> None:
        self._fields: dict[str, dict[str, Any]] = {}
        self._sizes: dict[str, int] = {}
        self.calls: dict[str, ToolCall] = {}
        self.size = 0
        """The sum of each call's largest update, in bytes."""

    def merge(self, update: dict[str, Any], size: int | None = None) -> ToolCall:
        """With a `size`, the update is fresh from the wire and ours to change."""
        news = update if size and None not in update.values() else _without_nulls(update)
        if type(call_id := news.get("toolCallId", "")) is not str or not call_id:
            news["toolCallId"] = call_id = str(call_id)
        if "kind" in news:
            news["tool_kind"] = news.pop("kind")
        known = self._fields.get(call_id)
        fields = known | news if known else news
        try:
            call: ToolCall = ToolCall.__pydantic_validator__.validate_python(fields)
        except ValidationError:
            call = _lenient(ToolCall, known or {}, news)
            fields = (known or {}) | news
        self.calls[call_id], self._fields[call_id] = call, fields
        size, largest = size or size_of(update), self._sizes.get(call_id, 0)
        if size > largest:
            self._sizes[call_id] = size
            self.size += size - largest
        return call

    def leave_out(self, call_id: str) -> None:
        """Of the running turn's calls."""
        self.calls.pop(call_id, None)

    def fail_unfinished(self) -> list[ToolCall]:
        return [self.merge({"toolCallId": id_, "status": "failed"}) for id_ in self.unfinished]

    @property
    def unfinished(self) -> list[str]:
        return [call.id for call in self.calls.values() if call.status not in _FINISHED]

    def forget_finished(self) -> None:
        """Keeps the calls that run on in the background, whose later updates need their state."""
        self._fields = {call_id: self._fields[call_id] for call_id in self.unfinished}
        self.calls, self._sizes, self.size = {}, {}, 0


def announces_call(call: ToolCall) -> bool:
    """Whether this is the first word of a call, and not an update to it."""
    return call.origin == "tool_call"


def translate(update: Any, tools: Tools, settings: Settings) -> Event | None:
    name = str(dig(update, "sessionUpdate"))
    if name in TOOL_UPDATES:
        return tools.merge(update)
    if name in ("config_option_update", "current_mode_update"):
        changed = settings.absorb(update)
        return OptionsChanged(values=changed) if changed and not settings.changing else None
    if name == "agent_message_chunk" and dig(update, "content", "type") not in ("text", None):
        return _event(Attachment, name, update)
    if name in DIRECT:
        return _event(DIRECT[name], name, update)
    return Unknown(name=name, data=update)


def _event(kind: type[Event], name: str, update: dict[str, Any]) -> Event:
    fields = _without_nulls(update)
    fields.pop("kind", None)
    try:
        return _lenient(kind, {}, fields)
    except ValidationError:
        return Unknown(name=name, data=update)


def _lenient(kind: type[E], known: dict[str, Any], news: dict[str, Any]) -> E:
    """A malformed field must not hide the rest: it is taken out of `news`."""
    while True:
        try:
            event: E = kind.__pydantic_validator__.validate_python(known | news)
            return event
        except ValidationError as error:
            malformed = {str(problem["loc"][0]) for problem in error.errors()} & news.keys()
            if not malformed or not malformed.isdisjoint(_SUBSTANCE.get(kind, ())):
                raise
            for key in malformed:
                del news[key]


def _without_nulls(update: dict[str, Any]) -> dict[str, Any]:
    if None not in update.values():  # nearly always, and copying is quicker
        return update.copy()
    return {key: value for key, value in update.items() if value is not None}
