"""Which update is which event, and the updates that need state or repair."""

import math
import time
from typing import Any, TypeVar

from pydantic import ValidationError

from acp_bridge._acp.call_log import CallLog
from acp_bridge._acp.calls import FINISHED, CallReader, Fields, Reading
from acp_bridge._acp.pieces import Pieces, take_piece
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

_ADDRESS = {"sessionUpdate", "toolCallId"}
_UNCOUNTED = 1  # The size to give for an update whose bytes have been counted already.
# Without these an event would say something untrue, such as that the plan is empty.
_SUBSTANCE: dict[type[Event], tuple[str, ...]] = {
    Plan: ("entries",),
    Commands: ("availableCommands",),
}


class Tools:
    """The merged state of each tool call. An update replaces fields, so only output accumulates."""

    def __init__(self, reader: CallReader | None = None, limit: float = math.inf) -> None:
        """No more than about `limit` characters are kept of a command's output."""
        self._reader = reader or CallReader()
        self._limit = limit
        self._known: dict[str, Fields] = {}
        """The fields that the updates to each call have stated so far."""
        self._sizes: dict[str, int] = {}
        self._pieces: dict[str, Pieces] = {}
        self._given_up: set[str] = set()
        """The calls that were open when their turn was cut short."""
        self._logged: dict[str, Reading] = {}
        """What the agent's log says of calls that the wire may have yet to end."""
        self.log = CallLog(self._reader)
        self.awaiting_log: dict[str, str] = {}
        """The calls that the agent's log knows more of, each with its status on the wire."""
        self.calls: dict[str, ToolCall] = {}
        self.size = 0
        """The sum of each call's largest update and of its pieces of output, in bytes."""
        self.has_watched_job = False
        """Whether one of the calls has begun a job whose end will make the agent begin a turn."""
        self.printed_at = 0.0
        """The `time.monotonic()` of the latest piece, which may have made no event."""

    def take(self, update: Fields, size: int | None = None) -> ToolCall | None:
        """As `merge`, but None if the update makes no event."""
        if not self._given_up and "_meta" not in update:  # nearly always
            return self.merge(update, size)
        news = _without_nulls(update)
        call_id = str(news.get("toolCallId", ""))
        if call_id in self._given_up:
            if news.get("sessionUpdate") == "tool_call":
                self._given_up.remove(call_id)
            elif call_id not in self._known:  # It would be taken for a call of a later turn.
                return None
        piece = take_piece(news) if "_meta" in news else None
        if piece is None:
            return self.merge(news, size)
        if call_id not in self._pieces:
            self._pieces[call_id] = Pieces(self._limit)
        pieces = self._pieces[call_id]
        pieces.add(piece, size or size_of(update))
        self.size += len(piece)
        self.printed_at = time.monotonic()
        lines = pieces.lines_to_show()
        if lines is not None:
            news["output"] = lines
        elif news.keys() <= _ADDRESS:
            return None
        return self.merge(news, _UNCOUNTED if news.keys() <= {"output", *_ADDRESS} else size)

    def merge(self, update: Fields, size: int | None = None) -> ToolCall:
        """The whole call, with this update laid over the earlier ones.

        `size` is that of the update's line, if the caller knows it.
        """
        news = _without_nulls(update)
        call_id = news["toolCallId"] = str(news.get("toolCallId", ""))
        if "kind" in news:  # On the wire it is the tool's kind, and not the event's.
            news["tool_kind"] = news.pop("kind")
        known = self._known.get(call_id, {})
        self._add_reading(known | news, news)
        self.calls[call_id] = call = _lenient(ToolCall, known, news)
        self._known[call_id] = known | news
        size = size or size_of(update)
        largest = self._sizes.get(call_id, 0)
        if size > largest:
            self._sizes[call_id] = size
            self.size += size - largest
        return call

    def complete_from_log(self, logged: dict[str, Reading], *, last: bool) -> list[ToolCall]:
        """The calls that this has changed. After the `last` look, none waits any longer."""
        self._logged |= logged
        changed = []
        for call_id, status in list(self.awaiting_log.items()):
            if not last and call_id not in self._logged:
                continue
            reading = self._logged.pop(call_id, Reading())
            if last or not reading.is_in_log:
                del self.awaiting_log[call_id]
            news = {"status": status} | _as_fields(reading)
            known = self._known[call_id]
            if any(known.get(name) != value for name, value in news.items()):
                news |= {"toolCallId": call_id, "sessionUpdate": "tool_call_update"}
                changed.append(self.merge(news))
        if last:
            self._logged = {}
        return changed

    def leave_out(self, call_id: str) -> None:
        """Of the running turn's calls."""
        self.calls.pop(call_id, None)

    def fail_unfinished(self) -> list[ToolCall]:
        unfinished = self.unfinished
        self._given_up = set(unfinished)
        return [self.merge({"toolCallId": id_, "status": "failed"}) for id_ in unfinished]

    @property
    def unfinished(self) -> list[str]:
        return [call.id for call in self.calls.values() if call.status not in FINISHED]

    def forget_finished(self) -> None:
        """Keeps the calls that run on in the background, whose later updates need their state."""
        if self._known:
            self._known = {
                call_id: known
                for call_id, known in self._known.items()
                if known.get("status") not in FINISHED and call_id not in self.awaiting_log
                if call_id in self.calls or call_id in self._pieces
            }
            self._pieces = {id_: each for id_, each in self._pieces.items() if id_ in self._known}
            self.calls, self._sizes, self.awaiting_log, self.size = {}, {}, {}, 0
            self.has_watched_job = False

    def _add_reading(self, call: Fields, news: Fields) -> None:
        """Add to `news` the command, the output and the exit code that it tells of."""
        call_id = call["toolCallId"]
        if call.get("tool_kind") == "execute":
            command = self._reader.command(call, news)
            if command is not None:
                call["command"] = news["command"] = command
        if call_id in self._pieces and call.get("status") in FINISHED:
            call["output"] = news["output"] = self._pieces.pop(call_id).whole()
        if "content" in news or "rawOutput" in news or "_meta" in news:
            reading = self._reader.result(call, news)
            if reading:
                news |= _as_fields(reading)
                self.has_watched_job |= reading.is_watched_job
            if reading and reading.is_in_log:
                self.awaiting_log[call_id] = news.get("status", "completed")
                if reading.exit_code is None:  # It is not yet known to have succeeded.
                    news["status"] = "in_progress"
        if news.get("exit_code", call.get("exit_code")):
            news["status"] = "failed"


def _as_fields(reading: Reading) -> Fields:
    fields: Fields = {"status": "failed"} if reading.failed else {}
    if reading.output is not None:
        fields["output"] = reading.output
    if reading.exit_code is not None:
        fields["exit_code"] = reading.exit_code
    if reading.command is not None:
        fields["command"] = reading.command
    return fields


def announces_call(call: ToolCall) -> bool:
    """Whether this is the first word of a call, and not an update to it."""
    return call.origin == "tool_call"


def translate(update: Any, tools: Tools, settings: Settings) -> Event | None:
    name = str(dig(update, "sessionUpdate"))
    if name in TOOL_UPDATES:
        return tools.take(update)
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
