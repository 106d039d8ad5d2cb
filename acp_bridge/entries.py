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
    seq: int
    """Counts from 1, with no gap."""
    turn_id: str | None
    """The submitted turn that it belongs to."""
    event: SerializeAsAny[Event]


class Failure(Value):
    """A `BridgeError`, as data."""

    kind: str
    message: str
    retryable: bool = False
    prompt_sent: bool = False
    code: int | None = None
    data: Any = None
    partial: Result | None = None

    @classmethod
    def of(cls, error: BridgeError) -> Self:
        return cls(**{name: getattr(error, name) for name in cls.model_fields})

    def error(self) -> BridgeError:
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
    """One turn of `Session.history`. It has a result or an error."""

    id: str
    prompt: str = ""
    """Its text, with attachments named."""
    steering: tuple[str, ...] = ()
    """The messages that were added while it ran."""
    started_at: datetime | None = None
    """When the prompt was sent. None if that is not known."""
    result: Result | None = None
    error: Failure | None = None


class Rewound(Event):
    """The session has gone back to an earlier turn."""

    kind: Literal["rewound"] = "rewound"
    turn_id: str | None
    """The turn that is now the last. None if the session is back at its start."""
    undone: tuple[str, ...] = ()
    """The ids of the turns that it no longer has."""
    restored: tuple[FileChange, ...] = ()
    """What putting the files back has done to each."""
    left_out: tuple[str, ...] = ()
    """Paths that those turns changed, and that stay as they are since no checkpoint has them."""
    overwritten: str | None = None
    """A directory with a copy of each file that was replaced or deleted."""


class TurnStarted(Event):
    """A submitted prompt is going to the provider."""

    kind: Literal["turn_started"] = "turn_started"
    prompt: str
    """Its text, with attachments named."""


class TurnEnded(Event):
    """A submitted turn's outcome, and its last entry. It has a result or an error."""

    kind: Literal["turn_ended"] = "turn_ended"
    result: Result | None = None
    error: Failure | None = None


class Question(Event):
    """The provider waits for `Session.answer`: leave for a tool call, or a form's values."""

    kind: Literal["question"] = "question"
    question_id: str
    tool_call: ToolCall | None = None
    options: tuple[PermissionOption, ...] = ()
    forbidden_options: tuple[str, ...] = ()
    """The ids of those that a server without `--allow-writes` would refuse as an answer."""
    message: str | None = None
    requested_schema: dict[str, Any] | None = None
    """The form, as JSON Schema."""


class QuestionEnded(Event):
    """A question can no longer be answered."""

    kind: Literal["question_ended"] = "question_ended"
    question_id: str
    reason: Literal["answered", "timeout", "withdrawn"]
