"""What a session keeps: its past turns, its log's entries, and the events that only the log has."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import SerializeAsAny

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import FileChange, PermissionOption, Result
from acp_bridge._model.values import Value
from acp_bridge.events import Event, ToolCall

__all__ = [
    "Entry",
    "Failure",
    "PastTurn",
    "Question",
    "QuestionEnded",
    "Rewound",
    "TurnEnded",
    "TurnStarted",
]


class Entry(Value):
    """One entry of a session's log, as `Session.follow` gives it."""

    seq: int
    """Its number, which counts from 1 with no gap. To resume, give it to `follow` as `after`.

    When a restore or an import replaces a session, the new log counts from beyond the end of the
    old one.
    """
    turn_id: str | None
    """The id of the submitted turn that it belongs to, or None if it belongs to none."""
    event: SerializeAsAny[Event]
    """An event of `acp_bridge.events` or of this module, with your keys masked."""


class Failure(Value):
    """A `BridgeError` as data, in the history and the log."""

    kind: str
    """Which error it is, such as `rate_limited`."""
    message: str
    """What happened, for people."""
    retryable: bool = False
    """Whether trying again may help."""
    prompt_sent: bool = False
    """Whether the agent was given the prompt, and so may have acted on it."""
    code: int | None = None
    """The agent's own JSON-RPC error code, if it gave one."""
    data: Any = None
    """The agent's or the bridge's details."""
    partial: Result | None = None
    """What the turn had produced."""

    @classmethod
    def of(cls, error: BridgeError) -> Self:
        """Turn an exception into data.

        Args:
            error: The exception. Its `remedy` is not kept.

        Returns:
            A failure with the same fields.
        """
        return cls(**{name: getattr(error, name) for name in cls.model_fields})

    def error(self) -> BridgeError:
        """Turn the data back into an exception.

        Returns:
            A `BridgeError` with the same fields, for you to raise.
        """
        kind: Any = self.kind
        error = BridgeError(
            kind, self.message, retryable=self.retryable, code=self.code, data=self.data
        )
        error.prompt_sent, error.partial = self.prompt_sent, self.partial
        return error


def failure_of(error: Exception, *, prompt_sent: bool) -> Failure:
    """Another exception than the bridge's own may hold anything, so only its class is named."""
    if not isinstance(error, BridgeError):
        text = f"The turn ended with {type(error).__name__}. Its host's log has the details."
        return Failure(kind="provider_error", message=text, prompt_sent=prompt_sent)
    return Failure.of(error).model_copy(update={"prompt_sent": prompt_sent or error.prompt_sent})


class PastTurn(Value):
    """One turn of `Session.history`. It has either a result or an error.

    The keys that the bridge passed are masked. A tool's `output` is kept up to
    `Limits.tool_output_chars`. A longer one loses its middle, says so in its text, and has
    `output_truncated`. Any other field of the call that is larger than that, such as `raw_output`,
    is left out.

    With `keep_transcript=False` no text is kept: no prompt, answer, notice, error message, command
    or output. The ids, models, usage, each call's status and the paths in `changes` are. A turn
    that is known only from a transcript, as those of older releases are, has its text and model,
    and the `stop_reason` `unknown`.
    """

    id: str
    """The turn's id, which is its result's `turn_id`."""
    prompt: str = ""
    """The prompt's text, with attachments named."""
    steering: tuple[str, ...] = ()
    """The messages that `Session.steer` added while it ran."""
    started_at: datetime | None = None
    """When the prompt was sent.

    It is None for a submitted turn whose host died, and for a turn from an older release.
    """
    result: Result | None = None
    """Its result, which a cancelled turn has too. Its `output` is plain JSON data."""
    error: Failure | None = None
    """Its error, whose `partial` has what the turn had produced."""


class Rewound(Event):
    """The session has gone back to an earlier turn.

    `Session.rewind` returns it, and adds it to the log, where it belongs to no turn.
    """

    kind: Literal["rewound"] = "rewound"
    turn_id: str | None
    """The turn that is now the last. None if the session is back at its start."""
    undone: tuple[str, ...] = ()
    """The ids of the turns that are gone."""
    restored: tuple[FileChange, ...] = ()
    """What putting the files back has done to each path. It is empty without `files=True`."""
    left_out: tuple[str, ...] = ()
    """Paths that those turns changed, and that stay as they are since no checkpoint has them."""
    overwritten: str | None = None
    """A directory with a copy of each file that the rewind replaced or deleted.

    To get one back, copy it from there. The copies stay until they are pruned or the session is
    purged, and with `persist=False` until the bridge closes.
    """


class TurnStarted(Event):
    """A submitted prompt is going to the agent. A turn that fails before then has no such entry."""

    kind: Literal["turn_started"] = "turn_started"
    prompt: str
    """The prompt's text, with attachments named."""


class TurnEnded(Event):
    """A submitted turn's outcome, and its last entry. It has a result or an error."""

    kind: Literal["turn_ended"] = "turn_ended"
    result: Result | None = None
    """The result, if the turn finished or was cancelled."""
    error: Failure | None = None
    """The error, if the turn failed."""


class Question(Event):
    """The agent waits for `Session.answer`: for permission to run a tool, or for a form.

    The first kind has `tool_call` and `options`, and the second `message` and `requested_schema`.
    """

    kind: Literal["question"] = "question"
    question_id: str
    """What to give to `Session.answer`."""
    tool_call: ToolCall | None = None
    """The call that the agent wants to make."""
    options: tuple[PermissionOption, ...] = ()
    """The answers that it offers."""
    forbidden_options: tuple[str, ...] = ()
    """The ids of the options that a server without `--allow-writes` would refuse as an answer."""
    message: str | None = None
    """What the agent says to the user about the form."""
    requested_schema: dict[str, Any] | None = None
    """The form, as JSON Schema."""


class QuestionEnded(Event):
    """A question can no longer be answered."""

    kind: Literal["question_ended"] = "question_ended"
    question_id: str
    """The id of the `Question`."""
    reason: Literal["answered", "timeout", "withdrawn"]
    """Whether it was answered, refused after `Timeouts.question`, or withdrawn, as by a cancel."""
