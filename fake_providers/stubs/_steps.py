"""What a stub can be told to answer. One step answers one request of the main conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any


@dataclass(frozen=True)
class Text:
    """Answer with text, which ends the turn."""

    text: str = "Hello from the stub."
    """What the model says."""
    input_tokens: int = 100
    """The input that the API reports, without `cached_tokens`."""
    output_tokens: int = 7
    """The output that the API reports, without `thought_tokens`."""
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
    """Call the agent's own tool for reading a file. Codex has none, and runs `cat` unasked."""

    path: str | PathLike[str]
    """The file to read."""


@dataclass(frozen=True)
class WriteFile(_Call):
    """Call the agent's own tool for creating a file."""

    path: str | PathLike[str]
    """The file to create, as an absolute path."""
    content: str = "written by the stub\n"
    """The text to write."""


@dataclass(frozen=True)
class Shell(_Call):
    """Call the agent's own shell tool.

    On codex this asks to leave codex's own sandbox, so that it needs permission as it does on the
    others.
    """

    command: str
    """The command line to run."""


@dataclass(frozen=True)
class McpCall(_Call):
    """Call an MCP server's tool, under the name that the agent makes up for it."""

    server: str
    """The server's name. That of a session's own `tools` is `acpbridge`."""
    tool: str
    """The server's name for the tool."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The tool's arguments, by name."""


@dataclass(frozen=True)
class SubAgent(_Call):
    """Have the agent start a sub-agent, and wait for it.

    The steps that follow answer the sub-agent, up to the first `Text`, and then its parent again.
    """

    prompt: str = "Do the task."
    """The sub-agent's task."""


@dataclass(frozen=True)
class ToolCall(_Call):
    """Call any tool that the agent offers to the model."""

    name: str
    """The tool's name, as `Request.tools` has it."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The tool's arguments, by name."""


@dataclass(frozen=True)
class HttpError:
    """Fail the request, in the API's own error format."""

    status: int
    """The HTTP status, such as 429."""
    times: int | None = 1
    """How many requests in a row fail. With None they fail for good."""
    model: str | None = None
    """If given, requests for other models pass over this step and play the next one."""
    body: Mapping[str, Any] | None = None
    """JSON to send in place of the stub's own error."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """HTTP headers to send with `body`."""

    def __post_init__(self) -> None:
        if self.times is not None and self.times < 1:
            raise ValueError(f"times must be at least 1, or None for ever, not {self.times}")


@dataclass(frozen=True)
class DailyQuota(HttpError):
    """Fail with the 429 of a quota that is used up, which an agent tells from a rate limit."""

    status: int = 429
    """The HTTP status."""


@dataclass(frozen=True)
class Events:
    """Stream exactly these events, for a reply that is cut short or odd."""

    events: Sequence[Mapping[str, Any]]
    """The server-sent events, each a dict in the API's own format."""


@dataclass(frozen=True)
class Stall:
    """Send nothing until the agent hangs up or the stub closes."""


Action = ReadFile | WriteFile | Shell | McpCall | SubAgent
Step = Text | Action | ToolCall | HttpError | Events | Stall
