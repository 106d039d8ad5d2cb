"""What a session reports while it works. Match on an event's class, or on its `kind`.

Events are frozen pydantic models. Fields that an agent adds are kept in `model_extra`, and kinds
that it adds arrive as `Unknown`.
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
    """The name of the event's class in snake case, such as `tool_call` for a `ToolCall`."""
    meta: dict[str, Any] | None = Field(default=None, validation_alias="_meta", repr=False)
    """The agent's own annotations, from ACP's `_meta`."""
    origin: str = Field(default="", validation_alias="sessionUpdate", exclude=True, repr=False)
    """The name of the ACP update behind this event. It is empty for the bridge's own events."""


class _Chunk(Event):
    text: str = Field(validation_alias=AliasPath("content", "text"))
    """This piece of text, to add to those before it."""
    message_id: str | None = Field(default=None, validation_alias="messageId")
    """The agent's id for the message that it belongs to, if the agent gives one."""
    parent_id: str | None = None
    """If a sub-agent said it, the id of the tool call that started that sub-agent."""


class Text(_Chunk):
    """A piece of the answer or, with a `parent_id`, of what a sub-agent says.

    The pieces with no `parent_id` add up to `Result.text`, less any `TextDiscarded`. The blank line
    between two messages is a `Text` too.

    A piece that has the message id of an earlier turn goes to `Session.events`, and the running
    turn has a notice. If that turn then ends well with no other text, the agent is taken to reuse
    its ids. The piece is then the answer, and that process's ids are no longer checked.
    """

    kind: Literal["text"] = "text"


class TextDiscarded(Event):
    """The agent abandoned a message that it had begun, as when it retries a broken stream."""

    kind: Literal["text_discarded"] = "text_discarded"
    text: str = ""
    """The end of the text so far. Take it off what you have shown."""


class Thought(_Chunk):
    """A piece of the model's reasoning."""

    kind: Literal["thought"] = "thought"


class Attachment(Event):
    """A part of the answer that is not text, such as an image."""

    kind: Literal["attachment"] = "attachment"
    content: dict[str, Any]
    """An ACP content block, such as `{"type": "image", "data": ..., "mimeType": ...}`."""


class ToolCall(Event):
    """All that is known of one tool call. Each event replaces the last one with its `id`.

    `command`, `output` and `exit_code` mean the same on every agent, in events, permission requests
    and results. Each is None if it is not known. Codex and gemini leave some of them off the wire,
    so a later event of the turn brings them from their logs. For an agent that you added, the
    bridge reads `rawInput.command`, the text of the call's content, `exit_code` or `exitCode` in
    `rawOutput`, and `terminal_output` and `terminal_exit` in `_meta`.
    """

    kind: Literal["tool_call"] = "tool_call"
    id: str = Field(validation_alias="toolCallId")
    """The agent's id for the call."""
    title: str = ""
    """A line about the call, for people. The model may have chosen it, so do not decide by it."""
    name: str | None = None
    """The tool's name, if the agent gives it."""
    tool_kind: str = "other"
    """What sort of tool it is.

    ACP has `read`, `search`, `think`, `fetch`, `edit`, `delete`, `move`, `execute`, `switch_mode`
    and `other`.
    """
    status: str = "pending"
    """`pending`, `in_progress`, `completed` or `failed`.

    A turn that fails or is cancelled closes its open calls as `failed`.
    """
    content: _Items[dict[str, Any]] = ()
    """What the agent shows of the call, such as text or a diff, as a tuple of ACP's dicts."""
    locations: _Items[dict[str, Any]] = ()
    """The files that it touches, as a tuple of dicts with a `path` and perhaps a `line`."""
    raw_input: Any = Field(default=None, validation_alias="rawInput")
    """The tool's arguments, in the agent's own form."""
    raw_output: Any = Field(default=None, validation_alias="rawOutput")
    """The tool's result, in the agent's own form."""
    parent_id: str | None = None
    """If a sub-agent made the call, the id of the tool call that started that sub-agent.

    Copilot and qwen send a sub-agent's text, thoughts and calls, and claude its calls. Codex and
    kimi show only the calls that they ask about, which stay `pending` and get their `parent_id` at
    the turn's end. Gemini and opencode show only the parent's call.
    """
    command: str | None = None
    """The shell command that it runs, as the model wrote it.

    Copilot drops a `cd` to the folder from its start.
    """
    output: str | None = None
    """What a command has printed on stdout and stderr, or the text that another tool returned.

    The agent's framing is taken off. Some agents trim the white space at its end, and most shorten
    a long one. Codex, copilot and opencode send it while a command runs, and on codex the events
    get rarer as it grows.
    """
    output_truncated: bool = False
    """Whether the middle of `output` is cut out. Only the history does that."""
    exit_code: int | None = None
    """The command's exit code. With any other than 0, the call has `failed`.

    Nothing that the command prints can change it. A command that was refused or cancelled has none,
    and for one that a signal killed the agents differ.
    """


class PermissionDecided(Event):
    """The agent asked for permission to run a tool, and has had its answer."""

    kind: Literal["permission_decided"] = "permission_decided"
    tool_call: ToolCall
    """The call that it asked about."""
    granted: bool
    """Whether the call was allowed."""


class PlanEntry(_Open):
    """One step of a `Plan`."""

    content: str
    """What is to be done."""
    priority: str | None = None
    """`high`, `medium` or `low`, if the agent says."""
    status: str | None = None
    """`pending`, `in_progress` or `completed`, if the agent says."""


class Plan(Event):
    """The agent's whole plan as it now stands. It replaces the last one."""

    kind: Literal["plan"] = "plan"
    entries: _Items[PlanEntry] = ()
    """The steps in order, as a tuple."""


class Notice(Event):
    """A message for the user, from the agent or the bridge, that is no part of the answer."""

    kind: Literal["notice"] = "notice"
    severity: str = "info"
    """`info`, `warning` or `error`."""
    text: str = Field(validation_alias="title")
    """The message."""
    description: str | None = None
    """More about it, if there is more."""


class ContextUsage(Event):
    """How full the model's context is, in tokens."""

    kind: Literal["context_usage"] = "context_usage"
    used: int | None = None
    """How many tokens it holds now."""
    size: int | None = None
    """How many tokens it can hold."""


class OptionsChanged(Event):
    """The agent changed settings by itself, as when it leaves plan mode.

    Your choices, or the mode that asks, are set again before the next turn, which has a notice of
    that.
    """

    kind: Literal["options_changed"] = "options_changed"
    values: dict[str, str | bool | None]
    """The new values, by option id."""


class Command(_Open):
    """One of the slash commands in `Commands`."""

    name: str
    """Its name, without the slash."""
    description: str | None = None
    """What the agent says that it does."""


class Commands(Event):
    """The slash commands that the agent now accepts. The list replaces the last one."""

    kind: Literal["commands"] = "commands"
    commands: _Items[Command] = Field(default=(), validation_alias="availableCommands")
    """The commands, as a tuple."""


class ModelRequest(Event):
    """One request to the model's API, as the gateway saw it end.

    There are none without the gateway. One that ends between turns goes to `Session.events`.
    """

    kind: Literal["model_request"] = "model_request"
    role: Role | None = None
    """What it was for: `main`, `subagent`, `compaction` or `side`. None if it could not be read."""
    model: str | None = None
    """The model that was asked for."""
    answered_by: str | None = None
    """The model that the API named in its reply."""
    effort: str | None = None
    """The effort that was asked for."""
    status: int | None = None
    """The reply's HTTP status. None if the agent hung up before there was one."""
    refused: bool = False
    """Whether the gateway kept the request from leaving the machine."""
    usage: Usage = Field(default_factory=Usage)
    """What this request alone used."""
    seconds: float = 0
    """How long it took."""


class ModelSubstituted(Event):
    """Another model answered than the one chosen."""

    kind: Literal["model_substituted"] = "model_substituted"
    chosen: str
    """The model that you chose."""
    model: str
    """The model that answered."""


class HistoryHandedOver(Event):
    """The agent could not carry the conversation itself, and was given the transcript.

    The end of the transcript, up to `Limits.history_chars`, went in front of this turn's prompt.
    The room that was left went to the commands that ran, the latest first, each with the first and
    last 1,000 characters of its output.
    """

    kind: Literal["history_handed_over"] = "history_handed_over"
    messages: int
    """How many of the transcript's messages it was given."""
    truncated: bool
    """Whether the beginning is missing, as it always is for an adopted conversation."""


class Unknown(Event):
    """An ACP update for which the bridge has no class. A later release may give it one."""

    kind: Literal["unknown"] = "unknown"
    name: str
    """The agent's name for this kind of update."""
    data: Any = None
    """The whole update."""
