"""The values that calls take and return."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from acp_bridge._model.result import FileChange as FileChange
from acp_bridge._model.result import ModelEvidence as ModelEvidence
from acp_bridge._model.result import OutputT as OutputT
from acp_bridge._model.result import Result as Result
from acp_bridge._model.usage import ModelUse as ModelUse
from acp_bridge._model.usage import Usage as Usage
from acp_bridge._model.values import Frozen, Input, Value, valid_text
from acp_bridge.events import ToolCall

OptionValue = str | bool
_Seconds = Annotated[float, Field(gt=0, strict=True)]
_ValidText = Annotated[str, AfterValidator(valid_text)]
_Count = Annotated[int, Field(gt=0, strict=True)]

CATEGORIES = {"model": ("model",), "effort": ("thought_level", "thinking"), "mode": ("mode",)}
"""The option ids that work on every provider, and the ACP category that each stands for."""


class Timeouts(Input):
    """The deadline of each step, in seconds, to give as `Provider.timeouts`.

    `math.inf` lifts a deadline.
    """

    start: _Seconds = 60
    """From the launch of a process until the agent has opened the conversation."""
    call: _Seconds = 30
    """For one change of a setting, one `on_change` callback, or the exit of `around_process`."""
    silence: _Seconds = 300
    """For a turn to go without a word from the agent. It is six times as long while a tool runs."""
    turn: _Seconds = 6 * 3600
    """For a whole turn."""
    cancel: _Seconds = 5
    """For the agent to honour a cancel, before its process is ended."""
    stop: _Seconds = 2
    """For a process to exit after its input is closed, before it is killed."""
    unread: _Seconds = 15
    """For a stream to hold its agent back unread, before calls that wait for its turn fail."""
    question: _Seconds = 600
    """For an answer to a question in the log, before it is refused."""


class Limits(Input):
    """How much the bridge takes from an agent, hands to one and keeps, for `Bridge(limits=...)`."""

    message_bytes: _Count = 128 * 1024 * 1024
    """The size of one ACP message, in either direction."""
    nesting: Annotated[int, Field(ge=200, le=800)] = 512
    """The levels of arrays and objects in one message, from 200 to 800."""
    queued_events: _Count = 10_000
    """How many events may wait unread in one session."""
    stderr_bytes: _Count = 8192
    """How much of the end of an agent's stderr is kept for errors."""
    history_chars: _Count = 100_000
    """How much of the end of the transcript is handed to an agent."""
    queued_bytes: _Count = 64 * 1024 * 1024
    """The size of the events that may wait unread between a session's turns."""
    turn_bytes: _Count = 256 * 1024 * 1024
    """The size of one turn's text and tool calls, which are kept for its result."""
    log_bytes: _Count = 16 * 1024 * 1024
    """How much of the end of a session's log is kept for `follow`."""
    conversation_bytes: _Count = 256 * 1024 * 1024
    """The size of one conversation's files in the store, and of an archive once unpacked."""
    tool_output_chars: _Count = 16_000
    """How much of one tool call's output the history keeps."""
    checkpoint_file_bytes: Annotated[int, Field(gt=0, le=512 * 1024 * 1024, strict=True)] = 2**21
    """The largest file that a checkpoint takes."""
    checkpoint_bytes: _Count = 1024 * 1024 * 1024
    """The size of all the checkpoints in the state directory. The oldest make room."""


@dataclass(frozen=True)
class Launch:
    """How an agent's process is about to start, as `Provider.around_process` is given it.

    Make a changed one with `dataclasses.replace`.
    """

    command: Sequence[str] = field(repr=False)
    """The program and its arguments."""
    env: Mapping[str, str] = field(repr=False)
    """All the variables of the process, with its keys."""
    cwd: str
    """The directory in which the process starts."""
    session_id: str | None = None
    """The id of the session that the process is for. None for `Bridge.provider_sessions`."""


class Confinement(Value):
    """The sandbox that holds a live process, as `Session.sandbox` gives it."""

    backend: Literal["bubblewrap", "landlock"]
    """Which of the operating system's means confines the process."""
    read: tuple[str, ...]
    """The files and directories that it can only read."""
    write: tuple[str, ...]
    """The files and directories that it can also change."""


class AgentInfo(Value):
    """What an agent says of itself when it starts."""

    name: str | None = None
    """The name of its program."""
    title: str | None = None
    """Its name for people."""
    version: str | None = None
    """The version of its program."""
    capabilities: dict[str, Any] = Field(default_factory=dict)
    """Its `agentCapabilities`, as ACP spells them."""


class ProviderSession(Value):
    """A conversation that an agent has in its home, as `Bridge.provider_sessions` lists it."""

    id: str
    """The agent's id for it, which `create_session` takes as `adopt`."""
    cwd: str | None = None
    """The folder in which it ran."""
    title: str | None = None
    """The agent's title for it."""
    updated_at: datetime | None = None
    """When it last changed, if the agent says."""


class Choice(Value):
    """One value that an option can take."""

    value: str
    """What to give to `set_config_option`, or for a model to `set_model`."""
    name: str
    """Its label for people."""
    description: str | None = None
    """What the agent says about it."""
    group: str | None = None
    """The group that the agent lists it under, if it has groups."""


class Option(Value):
    """One of an agent's settings, such as its model, effort or mode."""

    id: str
    """What to give to `set_config_option`."""
    name: str
    """Its label for people."""
    description: str | None = None
    """What the agent says about it."""
    category: str | None = None
    """ACP's word for what it sets, such as `model`, `thought_level` or `mode`."""
    type: str = "select"
    """`select` if it takes one of `choices`, or `boolean` if it takes True or False."""
    current: OptionValue | None = None
    """The value that the agent last reported."""
    choices: tuple[Choice, ...] = ()
    """The values that it can take, with their labels."""

    @property
    def values(self) -> list[str]:
        """The `value` of each of `choices`, as a list of strings."""
        return [choice.value for choice in self.choices]


class Offered(Value):
    """An agent's settings as it last reported them, from `Session.offered`."""

    options: tuple[Option, ...] = ()
    """Every setting, the model among them."""
    agent: AgentInfo | None = None
    """The agent that reported them."""

    def option(self, config_id: str) -> Option | None:
        """Find one of the options.

        Args:
            config_id: The option's id. `model`, `effort` and `mode` also find the option of that
                category, whatever the agent calls it.

        Returns:
            The option, or None if the agent has no such setting.
        """
        for option in self.options:
            if option.id == config_id:
                return option
        for option in self.options:
            if option.category in CATEGORIES.get(config_id, ()):
                return option
        return None

    @property
    def models(self) -> list[str]:
        """The listed models' ids, as a list of strings that `Session.set_model` takes.

        It is empty if the agent lists none. For their labels, see `option("model").choices`.
        """
        option = self.option("model")
        return option.values if option else []

    @property
    def model(self) -> str | None:
        """The id of the model that the agent was last set to, or None if it did not say."""
        option = self.option("model")
        return option.current if option and isinstance(option.current, str) else None


class Change(Value):
    """A change that has been saved, and the session's choices after it."""

    status: Literal["deferred", "applied"]
    """`applied` if the live agent has confirmed it, or `deferred` until the next prompt."""
    model: str | None
    """The chosen model, or None."""
    config_options: Frozen[OptionValue]
    """All the chosen options, as a read-only dict by id."""


class Message(Value):
    """One prompt or answer of a transcript."""

    role: Literal["user", "assistant"]
    """`user` for a prompt or a steering message, and `assistant` for an answer."""
    text: _ValidText
    """Its text, with attachments named."""
    model: _ValidText | None = None
    """The model that gave an answer, if that is known."""


class PermissionOption(Value):
    """One of the answers that an agent offers when it asks for permission."""

    id: str
    """The agent's id for it. Return this, or its `kind`, to choose it."""
    name: str
    """Its label for people."""
    kind: str
    """`allow_once`, `allow_always`, `reject_once` or `reject_always`."""


class PermissionRequest(Value):
    """The agent asks for permission to run a tool.

    Answer True to allow it once, False to refuse it, or give the id or kind of one of `options`. A
    `permissions` callback is asked only what the agent asks, and the sandbox keeps what it allows
    inside the folder.
    """

    session_id: str
    """The id of the session whose agent asks."""
    tool_call: ToolCall
    """The call that it wants to make."""
    options: tuple[PermissionOption, ...]
    """The answers that it offers."""
    is_host_tool: bool = False
    """Whether the call is known to be to one of the session's own `tools`."""
    outside_folder: bool = False
    """Whether the call names a path that the policy `"read"` does not cover, links resolved."""


class Elicitation(Value):
    """The agent asks for a form to be filled in. Answer with its values, or None to decline."""

    session_id: str
    """The id of the session whose agent asks."""
    message: str
    """What the agent says to the user about the form."""
    requested_schema: dict[str, Any]
    """The form, as JSON Schema."""


PermissionCallback = Callable[[PermissionRequest], bool | str | Awaitable[bool | str]]
Permissions = Literal["deny", "read", "write", "all", "ask"] | PermissionCallback
_Form = Mapping[str, Any] | None
ElicitationCallback = Callable[[Elicitation], _Form | Awaitable[_Form]]
