"""`Provider`: the recipe for an agent's process. It may carry keys, so nothing saves it."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    field_validator,
    model_validator,
)

from acp_bridge._model.errors import quote, suggest
from acp_bridge._model.traits import Traits, stated_in
from acp_bridge._model.types import Launch, Timeouts
from acp_bridge._model.values import Frozen, FrozenDict, Input, Items, T

AroundProcess = Callable[
    [Launch], AbstractAsyncContextManager[Launch] | AbstractContextManager[Launch]
]


class BuiltIn(NamedTuple):
    """What must be known of a built-in to check a `Provider`, without importing its code."""

    takes_base_url: bool = True
    has_own_reading: bool = False
    """Whether its own code reads its output and its commands, and so passes over those traits."""


BUILT_INS = {
    "claude": BuiltIn(has_own_reading=True),
    "codex": BuiltIn(has_own_reading=True),
    "gemini": BuiltIn(has_own_reading=True),
    "opencode": BuiltIn(),
    "copilot": BuiltIn(),
    "qwen": BuiltIn(),
    "kimi": BuiltIn(),
    "fake": BuiltIn(takes_base_url=False),
    "fake-claude": BuiltIn(has_own_reading=True),
    "fake-codex": BuiltIn(has_own_reading=True),
    "fake-gemini": BuiltIn(has_own_reading=True),
}
_READING_TRAITS = (
    "token_counts",
    "error_prefix",
    "notice_prefixes",
    "empty_turn_fails",
    "commands",
)


def _not_a_string(value: object) -> object:
    if isinstance(value, str | bytes):
        raise ValueError("give a list, not a string; no shell splits it")
    return value


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _variable_names(env: Mapping[str, T]) -> Mapping[str, T]:
    if not all("=" not in name and name.isprintable() and name for name in env):
        raise ValueError("a variable's name must be printable text without '='")
    return env


def _fit_for_a_process(text: str) -> str:
    # The surrogates in between stand for the raw bytes of a path.
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise ValueError("cannot contain NUL or half a surrogate pair")
    return text


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable text")
    return text


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("cannot be blank")
    return text


def _sendable(data: Mapping[str, T]) -> Mapping[str, T]:
    try:
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise ValueError("cannot contain NaN, infinity or half a surrogate pair") from None
    return data


def _http_url(text: str) -> str:
    if not re.match(r"https?://\S+$", text):
        raise ValueError("must be an http:// or https:// URL")
    return text


_Text = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(_fit_for_a_process)]
_Word = Annotated[_Text, AfterValidator(_not_blank)]
_Url = Annotated[_Text, AfterValidator(_http_url)]
_List = Annotated[Items[T], BeforeValidator(_not_a_string)]


class McpServer(Input):
    """An MCP server for the agent: a `command` that it starts, or a `url` that it calls."""

    name: _Word
    command: _Word | None = None
    args: _List[_Text] = Field(default=(), repr=False)
    env: Frozen[_Text] = Field(default_factory=FrozenDict, repr=False)
    url: _Url | None = Field(default=None, repr=False)
    headers: Frozen[_Text] = Field(default_factory=FrozenDict, repr=False)
    transport: Literal["http", "sse"] = "http"
    """How a `url` is spoken to."""
    optional: StrictBool = False
    """Whether an agent that cannot use it starts without it, with a notice, instead of failing."""

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command or a url")
        return self


class ClientServer(McpServer, title="An MCP server"):
    """One that an ACP client brings. It is left out of the digest, since clients differ."""


class Sandbox(Input):
    """Confines an agent under every policy, and lets it reach these further paths."""

    read: _List[_Word] = ()
    write: _List[_Word] = ()


class Provider(Input):
    """Any ACP agent. With a `base`, it keeps that built-in's ways and replaces what is given."""

    name: Annotated[_Word, AfterValidator(_printable)]
    base: str | None = None
    """A built-in provider. A built-in's name implies it."""
    command: _List[_Text] | None = Field(default=None, repr=False)
    env: Annotated[Frozen[_Text | None], AfterValidator(_variable_names)] = Field(
        default_factory=FrozenDict, repr=False
    )
    """Variables for the child. None unsets one."""
    inherit_env: _List[_Word] = ()
    """Names or globs of further variables to pass on from the host."""
    home: _Word | None = None
    """The directory for the provider's own settings, login and conversations."""
    base_url: _Url | None = Field(default=None, repr=False)
    auth_method: _Word | None = None
    """`api-key`, `login`, or one of the ids that the agent offers."""
    system_prompt: str | None = Field(default=None, repr=False)
    """Added to the agent's own."""
    mcp_servers: _List[McpServer] = ()
    session_meta: Annotated[Frozen[JsonValue], AfterValidator(_sendable)] = Field(
        default_factory=FrozenDict, repr=False
    )
    """The `_meta` of each request that opens a session. What the bridge puts there wins."""
    unlisted_models: _List[_Word] | None = None
    """Globs for the ids that may run although the provider does not list them."""
    traits: Traits | None = None
    """What the agent does its own way. With a `base`, each one stated replaces that built-in's."""
    trust_folder: StrictBool | None = None
    """Whether the working directory's own settings apply. With None they do not, except that
    its commands may run under `permissions="write"` or `"all"`."""
    sandbox: Sandbox | Literal[False] | None = None
    """With None the permission policy decides how the agent is confined. With False it never is."""
    gateway: Literal["auto", "off", "observe", "enforce"] = "auto"
    """Whether requests to the model go through a proxy of ours, which reports or also refuses.
    With "auto" they do wherever that is known to work, and the conversation is held to the
    chosen model and effort."""
    allowed_models: _List[_Word] = ()
    """Globs for the models that the gateway lets through beside the chosen one."""
    identity: str | None = Field(default=None, repr=False)
    """Tells apart providers that are otherwise alike, such as those of two tenants."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    around_process: AroundProcess | None = Field(default=None, repr=False)
    """Wraps each process's life: given a `Launch`, it yields the one to use."""

    @model_validator(mode="before")
    @classmethod
    def _imply_base(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("base") is None:
            name = fields.get("name")
            if isinstance(name, str) and name in BUILT_INS:
                return {**fields, "base": name}
        return fields

    @field_validator("sandbox", mode="before")
    @classmethod
    def _read_sandbox(cls, value: object) -> object:
        if isinstance(value, dict):
            return Sandbox(**value)
        if not (value is None or value is False or isinstance(value, Sandbox)):
            raise ValueError("give a Sandbox, which a config file writes as a table, or False")
        return value

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.base is not None and self.base not in BUILT_INS:
            known = suggest(self.base, BUILT_INS, "The built-in providers are")
            raise ValueError(f"there is no base {quote(self.base)}. {known.removesuffix('.')}")
        has_program = bool(self.command and self.command[0].strip())
        if not has_program and not (self.base and self.command is None):
            raise ValueError(f'{quote(self.name)} needs a command, or a base such as "claude"')
        self._check_traits()
        if len({server.name for server in self.mcp_servers}) < len(self.mcp_servers):
            raise ValueError("two MCP servers have the same name")
        return self

    def _check_traits(self) -> None:
        base = BUILT_INS[self.base] if self.base else None
        stated = stated_in(self.traits) if self.traits else {}
        if self.home and not stated.get("home_variable", base is not None):
            raise ValueError("home needs a base that has one, or traits.home_variable")
        if self.base_url and not stated.get("base_url_variable", base and base.takes_base_url):
            raise ValueError("base_url needs a base that has one, or traits.base_url_variable")
        for name in _READING_TRAITS:
            if base and base.has_own_reading and name in stated:
                raise ValueError(f"the base {self.base} has its own reading of traits.{name}")
