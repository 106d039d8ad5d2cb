"""What a session reports while it works. Match on the class, or on `kind`.

Fields that a provider adds are kept in `model_extra`; kinds that it adds arrive as `Unknown`.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasPath, ConfigDict, FailFast, Field

from acp_bridge._model.base import Value
from acp_bridge._model.usage import Role, Usage

__all__ = [
    "Attachment",
    "Command",
    "Commands",
    "ContextUsage",
    "Event",
    "HistoryHandedOver",
    "ModelRequest",
    "ModelSubstituted",
    "Notice",
    "OptionsChanged",
    "PermissionDecided",
    "Plan",
    "PlanEntry",
    "Text",
    "TextDiscarded",
    "Thought",
    "ToolCall",
    "Unknown",
]

_T = TypeVar("_T")
# An agent can send any number of bad items, and pydantic would report on each.
_Items = Annotated[tuple[_T, ...], FailFast()]


class _Open(Value):
    # The aliases let pydantic build an event straight from a line of the wire.
    model_config = ConfigDict(extra="allow", validate_by_name=True)


class Event(_Open):
    """The base of every event."""

    kind: str
    meta: dict[str, Any] | None = Field(default=None, validation_alias="_meta", repr=False)
    """The provider's own annotations."""
    origin: str = Field(default="", validation_alias="sessionUpdate", exclude=True, repr=False)
    """The name of the ACP update behind this event; empty for the bridge's own."""


class _Chunk(Event):
    text: str = Field(validation_alias=AliasPath("content", "text"))
    message_id: str | None = Field(default=None, validation_alias="messageId")
    parent_id: str | None = None
    """The tool call of the sub-agent that made it. Such text is no part of `Result.text`."""


class Text(_Chunk):
    """A piece of the answer, or with a `parent_id` of what a sub-agent says."""

    kind: Literal["text"] = "text"


class TextDiscarded(Event):
    """The provider abandoned a message. `text` is the end of the text so far: take it back."""

    kind: Literal["text_discarded"] = "text_discarded"
    text: str = ""


class Thought(_Chunk):
    """A piece of the model's reasoning."""

    kind: Literal["thought"] = "thought"


class Attachment(Event):
    """A part of the answer that is not text, such as an image, as an ACP content block."""

    kind: Literal["attachment"] = "attachment"
    content: dict[str, Any]


class ToolCall(Event):
    """All that is known of one tool call. Each event replaces the last with its `id`."""

    kind: Literal["tool_call"] = "tool_call"
    id: str = Field(validation_alias="toolCallId")
    title: str = ""
    name: str | None = None
    tool_kind: str = "other"
    """read, search, think, fetch, edit, delete, move, execute, switch_mode or other."""
    status: str = "pending"
    """pending, in_progress, completed or failed."""
    content: _Items[dict[str, Any]] = ()
    locations: _Items[dict[str, Any]] = ()
    raw_input: Any = Field(default=None, validation_alias="rawInput")
    raw_output: Any = Field(default=None, validation_alias="rawOutput")
    parent_id: str | None = None
    """The tool call of the sub-agent that made this one."""
    command: str | None = None
    """The shell command that it runs, as the model wrote it."""
    output: str | None = None
    """What it has printed or returned, as text."""
    output_truncated: bool = False
    """Whether the middle of `output` is cut out. Only the history does that."""
    exit_code: int | None = None
    """The command's. With any other than 0 the call has `failed`."""


class PermissionDecided(Event):
    """The provider asked leave for a tool call, and had its answer."""

    kind: Literal["permission_decided"] = "permission_decided"
    tool_call: ToolCall
    granted: bool


class PlanEntry(_Open):
    content: str
    priority: str | None = None
    status: str | None = None


class Plan(Event):
    """The agent's whole plan as it now stands."""

    kind: Literal["plan"] = "plan"
    entries: _Items[PlanEntry] = ()


class Notice(Event):
    """A message from the provider or the bridge that is no part of the answer."""

    kind: Literal["notice"] = "notice"
    severity: str = "info"
    """info, warning or error."""
    text: str = Field(validation_alias="title")
    description: str | None = None


class ContextUsage(Event):
    """How full the model's context is, in tokens."""

    kind: Literal["context_usage"] = "context_usage"
    used: int | None = None
    size: int | None = None


class OptionsChanged(Event):
    """The provider changed these settings by itself. Your choices return before the next turn."""

    kind: Literal["options_changed"] = "options_changed"
    values: dict[str, str | bool | None]


class Command(_Open):
    name: str
    description: str | None = None


class Commands(Event):
    """The slash commands that the provider now accepts."""

    kind: Literal["commands"] = "commands"
    commands: _Items[Command] = Field(default=(), validation_alias="availableCommands")


class ModelRequest(Event):
    """One request to the model's API, as the gateway saw it end."""

    kind: Literal["model_request"] = "model_request"
    role: Role | None = None
    model: str | None = None
    """The model that was asked for."""
    answered_by: str | None = None
    """The model that the API named in its reply."""
    effort: str | None = None
    status: int | None = None
    """The HTTP status; None if the provider hung up before there was one."""
    refused: bool = False
    """Whether the gateway kept the request from leaving the machine."""
    usage: Usage = Field(default_factory=Usage)
    seconds: float = 0


class ModelSubstituted(Event):
    """Another model answered than the one chosen."""

    kind: Literal["model_substituted"] = "model_substituted"
    chosen: str
    model: str


class HistoryHandedOver(Event):
    """The provider could not carry the conversation itself, and was given the transcript."""

    kind: Literal["history_handed_over"] = "history_handed_over"
    messages: int
    truncated: bool


class Unknown(Event):
    """An update for which the bridge has no class, whole."""

    kind: Literal["unknown"] = "unknown"
    name: str
    data: Any = None
