"""The outcome of a turn, which a call returns and a failed turn's error carries."""

from typing import Any, Generic, Literal, cast

from pydantic import Field
from typing_extensions import TypeVar

from acp_bridge._model.base import Value
from acp_bridge._model.usage import ModelUse, Usage
from acp_bridge.events import Notice, ToolCall

OutputT = TypeVar("OutputT", default=Any)
ModelEvidence = Literal["witnessed", "observed", "reported", "accepted"]


class FileChange(Value):
    """What became of one file or link."""

    path: str
    """Relative to the session's directory."""
    kind: Literal["added", "modified", "deleted"]


class Result(Value, Generic[OutputT]):
    """The outcome of one turn."""

    text: str = ""
    """All the turn's messages, parted by a blank line unless white space parts them."""
    answer: str = ""
    """The last message alone."""
    output: OutputT = cast(Any, None)
    """That message as a value of the prompt's `output`. None without one, or after a cancel."""
    stop_reason: str
    """end_turn, max_tokens, max_turn_requests, refusal, cancelled, or a provider's own."""
    model: str | None = None
    """The model that ran, as far as `model_evidence` goes."""
    model_evidence: ModelEvidence | None = None
    substituted: bool = False
    """Whether that is another model than the one chosen."""
    models: tuple[ModelUse, ...] = ()
    """Each model that is known to have worked on the turn."""
    usage: Usage = Field(default_factory=Usage)
    """The sum of their tokens, with the turn's cost."""
    tool_calls: tuple[ToolCall, ...] = ()
    denied: tuple[ToolCall, ...] = ()
    """The tool calls that were refused permission."""
    notices: tuple[Notice, ...] = ()
    changes: tuple[FileChange, ...] = ()
    """What changed in the session's directory during the turn, if it has `checkpoints`."""
    turn_id: str = ""
    """Made when the turn is asked for, and unique among all turns."""
    seconds: float = 0
    """From sending the prompt to the turn's end. Waiting in line and starting are not in it."""
