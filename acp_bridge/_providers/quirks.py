"""The points at which a provider may depart from the protocol. The defaults follow it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._content import Block
from acp_bridge._types import Launch
from acp_bridge._values import dig
from acp_bridge.events import Event

Ask = Callable[[str], Awaitable[str]]
"""Sends the provider a command of its own, and returns the answer, which nobody else sees."""


@dataclass(frozen=True)
class Package:
    """The npm package to install when a provider's executable is not found."""

    name: str
    version: str
    executable: str
    node: int
    """The oldest major version of Node that runs it."""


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


class Observer:
    """Reads the output of one turn, or of the time between two, as its provider means it."""

    def __init__(self) -> None:
        self.models: list[str] = []
        """The models that the provider named as having answered."""
        self.error: dict[str, Any] | None = None
        """A failure, as a JSON-RPC error, that the provider will not report as one."""
        self.hopeless = False
        """Whether `error` is reason to end the turn without waiting for its reply."""

    def sift(self, event: Event) -> Event | None:
        """The event as the caller should see it, or None to drop it."""
        return event

    def saw_model(self, model: object) -> None:
        if isinstance(model, str) and model and model not in self.models:
            self.models.append(model)

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> None:
        """Gather what else there is to know, once the turn has its reply."""

    def tokens(self, reply: Any) -> Any:
        """The turn's token counts, in the shape of ACP's `usage`."""
        return dig(reply, "usage")


class Quirks:
    package: Package | None = None
    command: Sequence[str] = ()
    variables: Sequence[str] = ()
    """Globs for the host's variables that this provider is given."""
    key_variables: Sequence[str] = ()
    login_variables: Sequence[str] = ()
    """Variables that are not API keys, and yet authenticate it."""
    home_variable: str | None = None
    base_url_variable: str | None = None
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
    unlisted_at_launch = False
    """Whether an unlisted model must be named at launch, and cannot be set by a call."""
    asking_modes: Sequence[str] = ("default", "ask", "read-only")
    """The modes that consult the client before a write, best first."""
    resumes_its_fork = True
    """Whether to resume a fork before using it, which some agents need."""
    observer: type[Observer] = Observer

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        """Where it keeps a login, unless that is in the system's keyring. They need not exist."""
        return ()

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        """Adjust a launch. Runs in a thread, and again on what `around_process` supplies."""
        return launch

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        """The model and options to save for an id as the caller wrote it."""
        return model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        return model if model in offered else None

    def same_model(self, chosen: str, ran: str) -> bool:
        return chosen in ("default", "auto", ran)

    def resume_method(self, agent: Agent) -> str | None:
        return agent.resume_method

    def survives_api_errors(self, agent: Agent) -> bool:
        return True

    def cost_survives_resume(self, agent: Agent) -> bool:
        return False

    def system_prompt_fields(self, agent: Agent, text: str) -> dict[str, Any] | None:
        """What to add to a request that opens a session; None if it must ride on a prompt."""
        if agent.can("systemPrompt"):
            return {"systemPrompt": {"mode": "append", "content": [{"type": "text", "text": text}]}}
        return None

    def reword(self, blocks: list[Block]) -> list[Block]:
        """A prompt in the form in which all of it reaches the model."""
        return blocks

    def session_meta(self) -> dict[str, Any]:
        """The `_meta` of every request that opens a session."""
        return {}

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        """Runs once for each session that the provider has just made."""


def user_home(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or Path.home())


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings with `changes` laid over them."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result
