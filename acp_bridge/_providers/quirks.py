"""The points at which a provider may depart from the protocol. The defaults follow it."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from acp_bridge._acp import verbs
from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._acp.usage import read_usage
from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.traits import CommandKind as CommandKind
from acp_bridge._model.traits import Traits, declared, laid_over
from acp_bridge._model.types import Launch, ModelUse, OptionValue
from acp_bridge._model.values import dig
from acp_bridge._providers.files import ConversationFiles
from acp_bridge._providers.recipes import StubRecipe
from acp_bridge._providers.routing import Routing
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import Event, ToolCall

Ask = Callable[[str], Awaitable[str]]
"""Sends the provider a command of its own, and returns the answer, which nobody else sees."""

Trust = Literal["none", "commands", "all"]
"""What a folder's own settings may do: nothing but restrict, also run commands, or all."""

Rights = Literal["read", "ask", "write", "all"]
"""What a policy means for a launch, narrowest first. "deny" is "read", and a callback "ask"."""

_USUAL_COMMANDS: Mapping[str, CommandKind] = {
    "clear": "clear",
    "login": "forbidden",
    "logout": "forbidden",
}

TOOL_SERVER = "acpbridge"
"""The MCP server for host tools. Letters alone: agents respell or split at other signs."""

ESCAPE = "\u200b"
"""In front of a text, it keeps an agent from reading a command there. White space does not."""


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
    additional_dirs: Sequence[str] = ()
    model: str | None = None
    """The model that is chosen at launch."""
    rights: Rights = "read"
    to_be_confined: bool = False
    """Whether it is meant to run in the sandbox, and so must share no code with one that is not."""
    granted: Sequence[str] = ()
    """The commands for which the session's caller has given a standing grant."""
    traits: Traits = field(default_factory=declared)
    cost_cap: float | None = None
    """The dollars at which a provider that `caps_cost` must stop, over its process's life."""

    @property
    def allows_all(self) -> bool:
        """Whether the permission policy grants whatever is asked."""
        return self.rights in ("write", "all")

    def endpoint_model(self, default: str | None) -> str:
        """For a CLI that cannot start on a base URL without being told of a model."""
        if model := self.model or default:
            return model
        message = "This agent lists no models for a base URL or its key. Choose a model first."
        raise BridgeError("invalid_argument", message)


@dataclass(frozen=True)
class Stray:
    """An event that is no part of the running turn. It goes to `Session.events`."""

    event: Event


Sifted = Event | Stray | list[Event | Stray] | None


class Observer:
    """Reads a provider's output as the provider means it.

    One observer lives as long as the process, and reads what comes between turns. Each turn has
    another, which reaches the first as `lasting`.
    """

    def __init__(self, lasting: Self | None = None) -> None:
        self.lasting: Self = lasting or self
        self.models: list[str] = []
        """The models that the provider named as having answered."""
        self.error: dict[str, Any] | None = None
        """A failure, as a JSON-RPC error, that the provider will not report as one."""
        self.hopeless = False
        """Whether `error` is reason to end the turn without waiting for its reply."""
        self.stop_reason: str | None = None
        """The true one, if the reply's is not."""
        self.reached_cap = False
        """Whether the provider stopped itself at `Setup.cost_cap`."""
        self.forgot = False
        """Whether the turn may have dropped earlier prompts, and the instructions on them."""
        self.command: CommandKind = "none"
        """What the turn's prompt was sent as."""

    def started(self, launch: Launch, setup: Setup) -> None:
        """Told to the lasting observer, with what was launched in the end."""
        self.launch, self.setup = launch, setup

    def opened(self, session_id: str, *, continued: bool) -> None:
        """Told to the lasting observer: the provider's session, and whether it has a past."""
        self.session_id, self.continued = session_id, continued

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        """The turn's prompt is about to be sent."""
        self.command = command

    def sift(self, event: Event) -> Sifted:
        """The event as the caller should see it, several in its place, or None to drop it.

        An `OptionsChanged` made here is taken into the settings. A `TextDiscarded` takes back
        the message so far, and is given its text.
        """
        return event

    def saw_model(self, model: object) -> None:
        if isinstance(model, str) and model and model not in self.models:
            self.models.append(model)

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        """Gather what else there is to know, once the turn has its reply. May add events to it."""
        return None

    def tokens(self, reply: Any) -> Any:
        """The turn's token counts, in the shape of ACP's `usage`."""
        return dig(reply, "usage")

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        """What each model took. `model` is the main one; `reply` is None after a failure."""
        if not (stated := self.tokens(reply)):
            return [ModelUse(model=model, role="main")] if self.models else []
        return [ModelUse(model=model, role="main", usage=read_usage(stated))]

    def background_jobs(self) -> Sequence[str]:
        """Names for the work that would die with the process. Asked of the lasting observer."""
        return ()


class Quirks:
    package: Package | None = None
    command: Sequence[str] = ()
    vendor: str | None = None
    """Whose models it runs, as OpenTelemetry's `gen_ai.provider.name` spells it."""
    tested: tuple[str, str] | None = None
    """The oldest and the newest version that the project is tested against."""
    primary = True
    """Whether `doctor` expects it, and its name implies it even beside a `command`."""
    traits: Traits = declared()
    stub_recipe: StubRecipe | None = None
    variables: Sequence[str] = ()
    """Globs for the host's variables that this provider is given."""
    endpoint_variables: Sequence[str] = ()
    """With any of these set, it knows no list of models and runs the one named at launch."""
    login_variables: Sequence[str] = ()
    """Variables that are not API keys, and yet authenticate it."""
    switches: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Variables that turn on another back end, each with globs for the variables that it needs."""
    trust_variable: str | None = None
    """Set to `true`, it tells the CLI itself to trust every folder."""
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {}
    """The methods that the launch takes care of, since `authenticate` would write the login."""
    login_hint = "Log in with its own command, or pass its key in Provider.env or inherit_env."
    login_prompt: bytes | None = None
    """What it prints when it waits for a person to log in."""
    mode_hint = ""
    """Why a listed mode may be refused."""
    resume_hint = ""
    """Why a conversation that it still has may be refused."""
    unlisted_models: Sequence[str] = ()
    lists_full_ids = False
    """Whether most ids that match `unlisted_models` are listed after all."""
    unlisted_at_launch = False
    """Whether an unlisted model must be named at launch, and cannot be set by a call."""
    reading_modes: Sequence[str] = ("plan",)
    """Globs for the modes, beside those that ask, in which it is meant to write nothing unasked."""
    folder_hooks: Sequence[str] = ()
    """Globs for the JSON files in which a folder can have hooks."""
    starts_bubblewrap = False
    """Whether it runs its commands in a bubblewrap of its own, which Landlock would forbid."""
    already_set: str | None = None
    """The words with which it refuses a value because it has that value."""
    misreports_mode = False
    """Whether the mode that asks must be set even if it is said to be the current one."""
    depends_on_policy = False
    """Whether its launch is shaped by `Setup.allows_all`."""
    resumes_its_fork = True
    """Whether to resume a fork before using it, which some agents need."""
    additional_dirs_at_launch = False
    """Whether `shape` gives it the additional directories, which it takes in no request."""
    caps_cost = False
    """Whether it can stop itself at `Setup.cost_cap`."""
    discards_text = False
    """Whether it may take back text that it has sent."""
    host_tool_meta: ClassVar[Mapping[str, Any]] = {}
    """The `_meta` with which each of a session's own tools is listed."""
    observer: type[Observer] = Observer
    conversation_files: type[ConversationFiles] | None = None
    """Set if its conversations can be taken to another home."""

    def with_traits(self, traits: Traits) -> Self:
        """A copy, with each trait that is stated in place of its own."""
        changed = copy(self)
        changed.traits = laid_over(self.traits, traits)
        return changed

    @property
    def key_variables(self) -> Sequence[str]:
        return self.traits.key_variables

    @property
    def home_variable(self) -> str | None:
        return self.traits.home_variable

    @property
    def base_url_variable(self) -> str | None:
        return self.traits.base_url_variable

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        """Where it keeps a login, unless that is in the system's keyring. They need not exist."""
        return ()

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        """What the sandbox must leave it of its own files. Runs in a thread, on a shaped launch."""
        return AgentPaths()

    def is_too_old_to_confine(self, executable: Path) -> bool:
        """Runs in a thread."""
        return False

    def bundled_bubblewrap(self, executable: Path) -> Sequence[Path]:
        """The copies that come with it, for a system that has none."""
        return ()

    def routing(self) -> Routing:
        """What the gateway must know of this agent."""
        return Routing(self.base_url_variable, self.key_variables)

    def judge_folder(self, env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
        """Runs in a thread before `shape`, and for `doctor`. It must write nothing."""
        return Folder()

    def allow_for_grants(self, launch: Launch, setup: Setup) -> Folder:
        """`setup.folder` judged again, for a CLI that saves standing grants in the folder."""
        return setup.folder

    @property
    def judges_folders(self) -> bool:
        return type(self).judge_folder is not Quirks.judge_folder

    def launch_options(self, options: Mapping[str, OptionValue]) -> Mapping[str, OptionValue]:
        """Those of the chosen options that `shape` builds in: a change takes a new process."""
        return {}

    def only_at_launch(self, agent: Agent, option_id: str, value: OptionValue) -> bool:
        """Whether a call must never set this value, so that `shape` has to."""
        return False

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        """Adjust a launch. Runs in a thread, and again on what `around_process` supplies."""
        return launch

    def lifetime(self, launch: Launch, setup: Setup) -> AbstractContextManager[Launch]:
        """Entered just before the process starts, and left once it has gone, each in a thread."""
        return nullcontext(launch)

    def spare_terms(self, setup: Setup) -> object:
        """What a spare must share with this setup, besides the command and the variables.

        None if no spare will do, since the process itself must start in the session's directory.
        """
        return None if self.judges_folders else ()

    def can_be_spare(self, agent: Agent) -> bool:
        """False if this version keeps something of the directory that its process started in."""
        return True

    def starts_mcp_servers(self, launch: Launch) -> bool:
        return True

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        """The model and options to save for an id as the caller wrote it."""
        return model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        return model if model in offered else None

    def same_model(self, chosen: str, ran: str) -> bool:
        return chosen in ("default", "auto") or stands_for(chosen, ran) or stands_for(ran, chosen)

    def resume_method(self, agent: Agent) -> str | None:
        return agent.resume_method

    def resumes_whole(self, launch: Launch, session_id: str) -> bool:
        """False if a resume would lose part of the conversation. Runs in a thread."""
        return True

    def survives_api_errors(self, agent: Agent) -> bool:
        return True

    def cost_survives_resume(self, agent: Agent) -> bool:
        return False

    def system_prompt_fields(self, agent: Agent, text: str) -> dict[str, Any] | None:
        """What to add to a request that opens a session; None if it must ride on a prompt."""
        return verbs.system_prompt_fields(agent, text)

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        """`listed` has the names of the commands that the process last announced."""
        name, stated = command_name(blocks[0]), self.traits.commands
        if name is None or name == "*":
            return "none"
        if name in stated:
            return stated[name]
        return _USUAL_COMMANDS.get(name, stated.get("*", "turn")) if name in listed else "none"

    @property
    def knows_commands(self) -> bool:
        return bool(self.traits.commands) or type(self).command_kind is not Quirks.command_kind

    def as_text(self, blocks: Sequence[Block]) -> list[Block]:
        """Applied to every prompt that is not to be a command, with all that rides along."""
        return [escaped(block) for block in blocks]

    def reword(self, blocks: list[Block]) -> list[Block]:
        """A prompt in the form in which all of it reaches the model."""
        return blocks

    def calls_server(self, call: ToolCall, server: str) -> bool:
        """Whether it is known to be a call to this MCP server. The model can forge a title."""
        return False

    def session_meta(self) -> dict[str, Any]:
        """The `_meta` of every request that opens a session."""
        return {}

    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        """Laid over every request that opens a session. Raises to refuse this agent's version."""
        return {"_meta": meta} if (meta := self.session_meta()) else {}

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        """Runs once for each session that the provider has just made."""


def command_name(block: Block, signs: str = "/") -> str | None:
    """The word after the sign that a block of text begins with, white space aside."""
    text = block["text"].lstrip() if block["type"] == "text" else ""
    return text.split(maxsplit=1)[0][1:] if text and text[0] in signs else None


def escaped(block: Block, signs: str = "/") -> Block:
    """The block as plain text, if it begins with one of the signs."""
    if command_name(block, signs) is None:
        return block
    return block | {"text": ESCAPE + block["text"]}


def stands_for(listed: str, model: str) -> bool:
    """Whether an id is the model's own, or that decorated: `vendor/model`, `model(vendor)`."""
    return bool(model and re.search(rf"(^|[/|:]){re.escape(model)}($| ?[(\[|])", listed))


def is_on(value: str | None) -> bool:
    """How a variable that is a switch reads."""
    return (value or "").strip().lower() not in ("", "0", "false", "no", "off")


def user_home(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or Path.home())


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings with `changes` laid over them."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result
