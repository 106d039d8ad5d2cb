"""`Profile`: all that the bridge knows of one agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, Field

from acp_bridge._acp.calls import CallReader
from acp_bridge._model.traits import Traits
from acp_bridge._providers.dialect import Dialect
from acp_bridge._providers.files import ConversationFiles
from acp_bridge._providers.observer import Observer
from acp_bridge._providers.parts import FolderRules, Footprint, Launcher
from acp_bridge._providers.routing import Routing

Version = tuple[int, ...]
AuthKind = Literal["key", "login", "other"]


@dataclass(frozen=True)
class Package:
    """The npm package to install when a provider's executable is not found."""

    name: str
    version: str
    executable: str
    node: int
    """The oldest major version of Node that runs it."""
    scripts: bool = True
    """Whether it needs its install scripts to be run."""
    binary: str = ""
    """A glob under node_modules for a native build, to run in place of `executable`."""
    oldest: str = ""
    """The oldest version that is run at all."""
    replaces: str = ""
    """The package that older versions of `executable` came in, if that was another."""


class Profile(Traits):
    """An agent's data, and the parts that hold its code. The defaults follow the protocol.

    A provider's own `traits` replace the fields that they state: see `bases.profile_of`.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    # The parts.
    launch: Launcher = Launcher()
    folder: FolderRules | None = None
    """None if it is not known what the agent reads from a folder."""
    footprint: Footprint = Footprint()
    dialect: Dialect = Dialect()
    output: type[Observer] = Observer
    calls: CallReader = CallReader()
    files: type[ConversationFiles] | None = None
    """Set if its conversations can be copied, erased or taken to another home."""
    routing: Routing = Routing()

    # The program.
    package: Package | None = None
    command: Sequence[str] = ()
    vendor: str | None = None
    """Whose models it runs, as OpenTelemetry's `gen_ai.provider.name` spells it."""
    tested: tuple[str, str] | None = None
    """The oldest and the newest version that the project is tested against."""
    always_checked: bool = False
    """Whether `doctor` checks it although it is not installed."""

    # Its variables and its login.
    variables: Sequence[str] = ()
    """Globs for the host's variables that this provider is given."""
    endpoint_variables: Sequence[str] = ()
    """With any of these set, it knows no list of models and runs the one named at launch."""
    login_variables: Sequence[str] = ()
    """Variables that are not API keys, and yet authenticate it."""
    switches: Mapping[str, Sequence[str]] = Field(default_factory=dict)
    """Variables that turn on another back end, each with globs for the variables that it needs."""
    trust_variable: str | None = None
    """Set to `true`, it tells the CLI itself to trust every folder."""
    auth_methods: Mapping[str, AuthKind] = Field(default_factory=dict)
    """The methods that the launch takes care of, since `authenticate` would write the login."""
    login_hint: str = "Log in with its own command, or pass its key in Provider.env or inherit_env."
    login_prompt: bytes | None = None
    """What it prints when it waits for a person to log in."""

    # Its models and modes.
    unlisted_models: Sequence[str] = ()
    lists_full_ids: bool = False
    """Whether most ids that match `unlisted_models` are listed after all."""
    unlisted_at_launch: bool = False
    """Whether an unlisted model must be named at launch, and cannot be set by a call."""
    reading_modes: Sequence[str] = ("plan",)
    """Globs for the modes, beside those that ask, in which it is meant to write nothing unasked."""
    renamed_modes: Mapping[str, str] = Field(default_factory=dict)
    """Today's ids for those that a session may have kept from a retired version."""
    mode_hint: str = ""
    """Why a listed mode may be refused."""
    already_set: str | None = None
    """The words with which it refuses a value because it has that value."""
    misreports_mode: bool = False
    """Whether the mode that asks must be set even if it is said to be the current one."""
    depends_on_policy: bool = False
    """Whether its launch is shaped by `Setup.allows_all`."""

    # Its sessions and turns.
    client_meta: Mapping[str, Any] = Field(default_factory=dict)
    """The `_meta` of the capabilities that the bridge states to it."""
    session_meta: Mapping[str, Any] = Field(default_factory=dict)
    """The `_meta` of every request that opens a session."""
    host_tool_meta: Mapping[str, Any] = Field(default_factory=dict)
    """The `_meta` with which each of a session's own tools is listed."""
    host_tool_env: Mapping[str, str] = Field(default_factory=dict)
    """The variables with which it waits for a session's own tools as long as they take."""
    additional_dirs_at_launch: bool = False
    """Whether `shape` gives it the additional directories, which it takes in no request."""
    prefers_copy: bool = False
    """Whether a copy of its `files` makes a better fork than its own."""
    fork_keeps_cost: bool = False
    """Whether the running cost of its own fork begins with the source's."""
    resumes_its_fork: bool = True
    """Whether to resume a fork before using it, which some agents need."""
    resume_hint: str = ""
    """Why a conversation that it still has may be refused."""
    resumes_since: Version = ()
    """The first version that can be trusted to resume a conversation."""
    follows_moves_since: Version | None = None
    """The first version that resumes a conversation from another directory, with no help."""
    steers_since: Version = ()
    """The first version that can be believed when it offers to take a message during a turn."""
    keeps_cost_since: Version | None = None
    """The first version whose running cost goes on from where it was after a resume."""
    caps_cost: bool = False
    """Whether it can stop itself at `Setup.cost_cap`."""
    discards_text: bool = False
    """Whether it may take back text that it has sent."""

    def keeps_cost(self, version: Version) -> bool:
        return self.keeps_cost_since is not None and version >= self.keeps_cost_since
