"""What a launch is shaped for: the caller's choices, and what was made of the folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import McpServer
from acp_bridge._model.traits import Traits
from acp_bridge._model.types import OptionValue

Trust = Literal["none", "commands", "all"]
"""What a folder's own settings may do: nothing but restrict, also run commands, or all."""

Rights = Literal["read", "ask", "write", "all"]
"""What a policy means for a launch, narrowest first. "deny" is "read", and a callback "ask"."""

TOOL_SERVER = "acpbridge"
"""The MCP server for host tools. Letters alone: agents respell or split at other signs."""


@dataclass(frozen=True)
class FolderQuery:
    """Asks what a start would make of a working directory."""

    env: Mapping[str, str]
    cwd: Path
    trust: Trust
    granted: Sequence[str] = ()
    """The commands with a standing grant, for which the CLI may have saved rules in the folder."""
    key_variables: Sequence[str] = ()
    additional_dirs: Sequence[str] = ()


@dataclass(frozen=True)
class Folder:
    """What a start makes of the working directory, and of those above it that the CLI reads."""

    kept_out: Sequence[Path] = ()
    """The files whose settings will not apply. A notice names them."""
    instructions: str = ""
    """Instructions that the CLI will not read itself, and so must ride on a prompt."""
    warnings: Sequence[str] = ()
    """Whatever else the caller should know. Each becomes a notice."""
    careful_mode: str | None = None
    """The mode to use unless all is allowed, if its asking modes would edit unasked here."""
    findings: Any = None
    """For the provider's own use in `shape` and `session_fields`."""

    @property
    def notices(self) -> list[str]:
        if not self.kept_out:
            return list(self.warnings)
        kept_out = (
            f"Kept out the folder's own settings in {', '.join(map(str, self.kept_out))}. If you "
            "trust the folder, set trust_folder=True on the provider, or pass --trust-folder."
        )
        return [kept_out, *self.warnings]


@dataclass(frozen=True)
class Setup:
    """What a launch is shaped for."""

    unlisted_model: str | None
    base_url: str | None
    auth_method: str | None
    has_mcp_servers: bool
    cache_dir: Path
    node: str | None
    """The path of Node, if the command is a Node script."""
    trust: Trust = "none"
    folder: Folder = field(default_factory=Folder)
    options: Mapping[str, OptionValue] = field(default_factory=dict)
    """The options that are chosen at launch, by the ids that the caller used."""
    system_prompt: str | None = None
    given: frozenset[str] = frozenset()
    """The variables that the caller set, as against those that are the host's."""
    inherit_env: Sequence[str] = ()
    """Globs for the host's variables that the caller passed on, and so means tools to have."""
    needs_mcp_servers: bool = False
    """Whether any of them is not optional."""
    stdio_servers: Sequence[McpServer] = ()
    """Those that are commands, for an agent that takes them only at launch."""
    additional_dirs: Sequence[str] = ()
    model: str | None = None
    """The model that is chosen at launch."""
    rights: Rights = "read"
    to_be_confined: bool = False
    """Whether it is meant to run in the sandbox, and so must share no code with one that is not."""
    granted: Sequence[str] = ()
    """The commands for which the session's caller has given a standing grant."""
    traits: Traits = field(default_factory=Traits)
    """Those of the provider's profile, which the caller may have changed."""
    behind_gateway: bool = False
    """If not, only its own switches can keep it from turning to another model when one fails."""
    cost_cap: float | None = None
    """The dollars at which a provider that `caps_cost` must stop, over its process's life."""

    @property
    def allows_all(self) -> bool:
        """Whether the permission policy grants whatever is asked."""
        return self.rights in ("write", "all")

    def endpoint_model(self, default: str | None) -> str:
        """For a CLI that cannot start on a base URL without being told of a model."""
        model = self.model or default
        if model:
            return model
        message = "This agent lists no models for a base URL or its key. Choose a model first."
        raise BridgeError("invalid_argument", message)
