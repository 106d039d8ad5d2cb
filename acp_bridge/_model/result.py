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
    """What became of one file or link. A rename is two changes."""

    path: str
    """Its path, relative to the folder."""
    kind: Literal["added", "modified", "deleted"]
    """What happened to it. A new mode counts as `modified`."""


class Result(Value, Generic[OutputT]):
    """The outcome of one turn.

    Its `text`, `answer` and `output` are the agent's own answer, as the transcript is. Thoughts and
    a sub-agent's words are only events. A compaction is a `Notice`, or a tool call on claude and
    codex, and gemini says nothing of it. The agent's own remarks, such as that it retries, are
    notices.
    """

    text: str = ""
    """All the turn's messages.

    A message ends at a tool call, or where the agent gives a new message id. A blank line parts two
    messages, unless white space parts them already.
    """
    answer: str = ""
    """The last message alone, without the narration before a tool call."""
    output: OutputT = cast(Any, None)
    """The last message as a value of the prompt's `output`.

    It is None if the prompt had no `output`. It is None for a cancelled turn too, whatever its
    static type says.
    """
    stop_reason: str
    """Why the turn ended: `end_turn` if the agent finished, and `cancelled` after a cancel.

    An answer that the API cut short ends as `max_tokens`, and one that it filtered as `refusal`.
    Where the gateway is off, gemini and qwen give no sign of a cut. It may also be
    `max_turn_requests` or a word of the agent's own, and is `error` in a partial result.

    A turn that ends as `end_turn` with no text, attachment or tool call has a warning notice,
    unless it was a command.
    """
    model: str | None = None
    """The model that ran. None if that is unknown, or the prompt was a command that runs none."""
    model_evidence: ModelEvidence | None = None
    """How `model` is known, or None if it is not.

    - `witnessed`: the gateway saw it.
    - `observed`: the agent named it as having answered.
    - `reported`: the agent's settings read so, or it says that it asked for that model.
    - `accepted`: the bridge set it, and the agent only acknowledged the call.
    """
    substituted: bool = False
    """Whether another model answered than the one that you chose.

    The turn then has a `ModelSubstituted` event, a warning is logged, and the next turn is back on
    your model. An alias admits any model of its family, and an id without a date admits its dated
    forms. Nothing is a substitute for `default`, `auto` or no choice. Without the gateway, a
    substitution shows only if the agent gives a sign of it.
    """
    models: tuple[ModelUse, ...] = ()
    """Each model that is known to have worked on the turn, with its role and tokens."""
    usage: Usage = Field(default_factory=Usage)
    """What this turn alone used: the sum of the tokens in `models`, and the cost."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The last state of each tool call, with those of sub-agents."""
    denied: tuple[ToolCall, ...] = ()
    """The tool calls that were refused permission."""
    notices: tuple[Notice, ...] = ()
    """The turn's last 100 notices, with the bridge's own about the start before it."""
    changes: tuple[FileChange, ...] = ()
    """Each file that changed in the folder during the turn, if the session has `checkpoints`.

    It makes no difference which tool or program changed it. Edits between turns belong to no turn.
    """
    turn_id: str = ""
    """The turn's id, for `rewind`, `diff` and `fork`. It is unique among all turns."""
    seconds: float = 0
    """The time from sending the prompt to the turn's end, or 0 if it was never sent.

    Waiting for earlier turns and starting the agent are not in it.
    """
