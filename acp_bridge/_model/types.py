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
    """The deadline of each phase, in seconds. `math.inf` lifts one."""

    start: _Seconds = 60
    """From launch until the provider has a session."""
    call: _Seconds = 30
    """One change of a setting, one `on_change` callback, or the exit of `around_process`."""
    silence: _Seconds = 300
    """A turn without a word from the provider; six times as long while a tool runs."""
    turn: _Seconds = 6 * 3600
    """A whole turn."""
    cancel: _Seconds = 5
    """For the provider to honour a cancel before its process is ended."""
    stop: _Seconds = 2
    """For a process to exit after its input is closed, before it is killed."""
    unread: _Seconds = 15
    """For a stream to hold its provider back unread, before calls that wait for its turn fail."""
    question: _Seconds = 600
    """For an answer to a question in the log, before it is refused."""


class Limits(Input):
    """How much the bridge takes from a provider, and hands to one."""

    message_bytes: _Count = 128 * 1024 * 1024
    """One message, in either direction."""
    nesting: Annotated[int, Field(ge=200, le=800)] = 512
    """Levels of arrays and objects in one message."""
    queued_events: _Count = 10_000
    """Events that wait unread in one session."""
    stderr_bytes: _Count = 8192
    """The end of a provider's stderr that is kept for errors."""
    history_chars: _Count = 100_000
    """The transcript that is handed to a provider."""
    queued_bytes: _Count = 64 * 1024 * 1024
    """The events that wait unread between a session's turns."""
    turn_bytes: _Count = 256 * 1024 * 1024
    """The text and tool calls of one turn, which are kept for its result."""
    log_bytes: _Count = 16 * 1024 * 1024
    """The latest entries of a session's log, which `follow` can replay."""
    conversation_bytes: _Count = 256 * 1024 * 1024
    """The provider's files for one conversation that go to the store, and an archive unpacked."""
    tool_output_chars: _Count = 16_000
    """The output of one tool call that the history keeps."""
    checkpoint_file_bytes: Annotated[int, Field(gt=0, le=512 * 1024 * 1024, strict=True)] = 2**21
    """The largest file that a checkpoint takes."""
    checkpoint_bytes: _Count = 1024 * 1024 * 1024
    """All the checkpoints in the state directory. The oldest make room."""


@dataclass(frozen=True)
class Launch:
    """How a provider's process is about to start. Change it with `dataclasses.replace`."""

    command: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: str
    session_id: str | None = None
    """The id of the session that the process is for. None if it is for none."""


class Confinement(Value):
    """The sandbox that holds a live process."""

    backend: Literal["bubblewrap", "landlock"]
    read: tuple[str, ...]
    """The files and directories that it can only read."""
    write: tuple[str, ...]
    """Those that it can also change."""


class AgentInfo(Value):
    """What an agent says of itself when it starts."""

    name: str | None = None
    title: str | None = None
    version: str | None = None
    capabilities: dict[str, Any] = Field(default_factory=dict)
    """Its `agentCapabilities`, as ACP spells them."""


class ProviderSession(Value):
    """A conversation that a provider has, whoever began it."""

    id: str
    """What `create_session` takes as `adopt`."""
    cwd: str | None = None
    title: str | None = None
    updated_at: datetime | None = None


class Choice(Value):
    """One value that an option can take."""

    value: str
    name: str
    description: str | None = None
    group: str | None = None


class Option(Value):
    """One of a provider's settings."""

    id: str
    name: str
    description: str | None = None
    category: str | None = None
    type: str = "select"
    """select or boolean."""
    current: OptionValue | None = None
    choices: tuple[Choice, ...] = ()

    @property
    def values(self) -> list[str]:
        return [choice.value for choice in self.choices]


class Offered(Value):
    """A provider's settings, the model among them, as it last reported them."""

    options: tuple[Option, ...] = ()
    agent: AgentInfo | None = None
    """The agent that reported them."""

    def option(self, config_id: str) -> Option | None:
        """Find an option by its id; `model`, `effort` and `mode` also by category."""
        for option in self.options:
            if option.id == config_id:
                return option
        for option in self.options:
            if option.category in CATEGORIES.get(config_id, ()):
                return option
        return None

    @property
    def models(self) -> list[str]:
        """The ids of the listed models."""
        option = self.option("model")
        return option.values if option else []

    @property
    def model(self) -> str | None:
        """The model that the provider is set to."""
        option = self.option("model")
        return option.current if option and isinstance(option.current, str) else None


class Change(Value):
    """A change that is saved, and the session's choices after it."""

    status: Literal["deferred", "applied"]
    model: str | None
    config_options: Frozen[OptionValue]


class Message(Value):
    """One entry of a transcript."""

    role: Literal["user", "assistant"]
    text: _ValidText
    model: _ValidText | None = None


class PermissionOption(Value):
    id: str
    name: str
    kind: str
    """allow_once, allow_always, reject_once or reject_always."""


class PermissionRequest(Value):
    """A provider asks leave. Answer True, False, or the id or kind of one of the options."""

    session_id: str
    tool_call: ToolCall
    options: tuple[PermissionOption, ...]
    is_host_tool: bool = False
    """Whether the call is known to be to one of the session's own `tools`."""
    outside_folder: bool = False
    """Whether it names a path that "read" does not cover, once links are resolved."""


class Elicitation(Value):
    """A provider asks the user to fill in a form. Answer with its values, or None to decline."""

    session_id: str
    message: str
    requested_schema: dict[str, Any]
    """The form, as JSON Schema."""


PermissionCallback = Callable[[PermissionRequest], bool | str | Awaitable[bool | str]]
Permissions = Literal["deny", "read", "write", "all", "ask"] | PermissionCallback
_Form = Mapping[str, Any] | None
ElicitationCallback = Callable[[Elicitation], _Form | Awaitable[_Form]]
