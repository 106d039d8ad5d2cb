"""Which update is which event, and the updates that need state or repair."""

from typing import Any, TypeVar

from pydantic import ValidationError

from acp_bridge._acp.settings import Settings
from acp_bridge._model.values import dig, size_of
from acp_bridge.events import (
    Attachment,
    Commands,
    ContextUsage,
    Event,
    Notice,
    OptionsChanged,
    Plan,
    Text,
    Thought,
    ToolCall,
    Unknown,
)

E = TypeVar("E", bound=Event)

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

_FINISHED = ("completed", "failed")
# Without these an event would say something untrue, such as that the plan is empty.
_SUBSTANCE: dict[type[Event], tuple[str, ...]] = {
    Plan: ("entries",),
    Commands: ("availableCommands",),
}


class Tools:
    """The merged state of each tool call. An update replaces fields, so none accumulates."""

    def __init__(self) -> None:
        self._known: dict[str, dict[str, Any]] = {}
        """The fields that the updates to each call have stated so far."""
        self._sizes: dict[str, int] = {}
        self.calls: dict[str, ToolCall] = {}
        self.size = 0
        """The sum of each call's largest update, in bytes."""

    def merge(self, update: dict[str, Any], size: int | None = None) -> ToolCall:
        """The whole call, with this update laid over the earlier ones.

        `size` is that of the update's line, if the caller knows it.
        """
        news = _without_nulls(update)
        call_id = news["toolCallId"] = str(news.get("toolCallId", ""))
        if "kind" in news:  # On the wire it is the tool's kind, and not the event's.
            news["tool_kind"] = news.pop("kind")
        known = self._known.get(call_id, {})
        self.calls[call_id] = call = _lenient(ToolCall, known, news)
        self._known[call_id] = known | news
        size = size or size_of(update)
        largest = self._sizes.get(call_id, 0)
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
        if self._known:
            self._known = {call_id: self._known[call_id] for call_id in self.unfinished}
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


def _lenient(kind: type[E], known: dict[str, Any], fields: dict[str, Any]) -> E:
    """The event with `fields` laid over `known`. A malformed one is taken out of `fields`."""
    while True:
        try:
            return kind.model_validate(known | fields)
        except ValidationError as error:
            malformed = {str(problem["loc"][0]) for problem in error.errors()} & fields.keys()
            if not malformed or not malformed.isdisjoint(_SUBSTANCE.get(kind, ())):
                raise
            for key in malformed:
                del fields[key]


def _without_nulls(update: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in update.items() if value is not None}
