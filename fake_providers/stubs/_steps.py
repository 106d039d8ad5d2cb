"""What a stub can be told to answer. One step answers one request of the main conversation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any


@dataclass(frozen=True)
class Text:
    """Answer with text, which ends the turn."""

    text: str = "Hello from the stub."
    input_tokens: int = 100
    output_tokens: int = 7


@dataclass(frozen=True)
class WriteFile:
    """Call the CLI's own tool for creating a file. Give an absolute path."""

    path: str | PathLike[str]
    content: str = "written by the stub\n"


@dataclass(frozen=True)
class Shell:
    """Call the CLI's own shell tool.

    On codex this asks to leave the sandbox, so that it needs permission as it does on the others.
    """

    command: str


@dataclass(frozen=True)
class McpCall:
    """Call an MCP server's tool, under the name that the CLI makes up for it."""

    server: str
    tool: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolCall:
    """Call a tool by the name that `Request.tools` gives it."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HttpError:
    """Fail in the API's own error format, `times` in a row, or for good with `None`.

    With `model`, requests for other models pass over this step and play the next one.
    """

    status: int
    times: int | None = 1
    model: str | None = None

    def __post_init__(self) -> None:
        if self.times is not None and self.times < 1:
            raise ValueError(f"times must be at least 1, or None for ever, not {self.times}")


@dataclass(frozen=True)
class DailyQuota(HttpError):
    """The 429 that says the quota is used up, which a CLI tells from a passing rate limit."""

    status: int = 429


@dataclass(frozen=True)
class Stall:
    """Send nothing until the client hangs up or the stub closes."""


Action = WriteFile | Shell | McpCall
Step = Text | Action | ToolCall | HttpError | Stall
