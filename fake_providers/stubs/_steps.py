"""What a stub can be told to answer. One step answers one request of the main conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any


@dataclass(frozen=True)
class Text:
    """Answer with text, which ends the turn."""

    text: str = "Hello from the stub."
    input_tokens: int = 100
    output_tokens: int = 7
    cached_tokens: int = 0
    """Input that was read from the cache, on top of `input_tokens`."""
    thought_tokens: int = 0
    """Output that was spent on thinking, on top of `output_tokens`."""
    cut: bool = False
    """Whether the API says that the answer stopped at the limit on output."""


@dataclass(frozen=True)
class _Call:
    after: Text = field(default=Text(""), kw_only=True)
    """What the model says before the call, in the same reply, and that reply's token counts."""


@dataclass(frozen=True)
class ReadFile(_Call):
    """Call the CLI's own tool for reading a file. Codex has none, and runs `cat` unasked."""

    path: str | PathLike[str]


@dataclass(frozen=True)
class WriteFile(_Call):
    """Call the CLI's own tool for creating a file. Give an absolute path."""

    path: str | PathLike[str]
    content: str = "written by the stub\n"


@dataclass(frozen=True)
class Shell(_Call):
    """Call the CLI's own shell tool.

    On codex this asks to leave the sandbox, so that it needs permission as it does on the others.
    """

    command: str


@dataclass(frozen=True)
class McpCall(_Call):
    """Call an MCP server's tool, under the name that the CLI makes up for it."""

    server: str
    tool: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SubAgent(_Call):
    """Have the CLI start a sub-agent, and wait for it.

    The steps that follow answer the sub-agent, up to the first `Text`, and then its parent again.
    """

    prompt: str = "Do the task."


@dataclass(frozen=True)
class ToolCall(_Call):
    """Call a tool by the name that `Request.tools` gives it."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HttpError:
    """Fail in the API's own error format, `times` in a row, or for good with `None`.

    With `model`, requests for other models pass over this step and play the next one.
    With `body`, that JSON is sent in place of the stub's own, along with `headers`.
    """

    status: int
    times: int | None = 1
    model: str | None = None
    body: Mapping[str, Any] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.times is not None and self.times < 1:
            raise ValueError(f"times must be at least 1, or None for ever, not {self.times}")


@dataclass(frozen=True)
class DailyQuota(HttpError):
    """The 429 that says the quota is used up, which a CLI tells from a passing rate limit."""

    status: int = 429


@dataclass(frozen=True)
class Events:
    """Stream exactly these events, in the API's own format: a reply that is cut short, or odd."""

    events: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Stall:
    """Send nothing until the client hangs up or the stub closes."""


Action = ReadFile | WriteFile | Shell | McpCall | SubAgent
Step = Text | Action | ToolCall | HttpError | Events | Stall
