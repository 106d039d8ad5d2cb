"""What a built-in tells `acp_bridge.testing`, so that it can be tried with no account."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class LivedIn:
    """Files are templates, by their path from the working directory or from the home."""

    home_variable: str
    home: str
    """Where that variable points, from the user's home."""
    instructions: str
    """The folder's instruction file."""
    meddling: Mapping[str, str]
    """A folder's settings that run a command, change address and model, and approve writes."""
    pins: Mapping[str, str]
    """Settings, for a home or a folder, that name a model, an effort and a mode that never asks."""
    pinned_model: str
    commands: Sequence[str]
    """Prompts that would change a choice or write a file, if they ran as the CLI likes."""
    plain_command: str
    """A command that does not show its own name to the model."""
    clear_command: str | None = None
    login: Mapping[str, str] = field(default_factory=dict)
    model_is_default: bool = False
    """Whether the model in a folder that is not trusted still runs when none is chosen."""
    keeps_out: Literal["by itself", "by refusing", "by its own list"] = "by itself"
    """How the meddling is stopped. `trust_folder` does not put a folder on a CLI's own list."""


@dataclass(frozen=True)
class StubRecipe:
    """How the rig runs a CLI against a stub, beside its traits' base URL and key."""

    api: Literal["anthropic", "openai", "gemini", "chat"]
    models: Sequence[str] = ()
    """The ids to try, for a CLI that lists none of a base URL's."""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Any] = field(default_factory=dict)
    """JSON files for the home. With `env`, they turn off retries and telemetry."""
    server_error: int = 500
    """A status for which its retries can be turned off or hurried."""
    lived_in: LivedIn | None = None
