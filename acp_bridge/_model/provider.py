"""`Provider`: the recipe for an agent's process. It may carry keys, so nothing saves it."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Annotated, Any, Literal, Self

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
from acp_bridge._model.traits import Traits
from acp_bridge._model.types import Launch, Timeouts
from acp_bridge._model.values import Frozen, FrozenDict, Input, T
from acp_bridge._providers.bases import BASES, NO_BASE
from acp_bridge._providers.quirks import Quirks, Rights, Trust
from acp_bridge._providers.trait_observer import READ_HERE, TraitObserver

AroundProcess = Callable[
    [Launch], AbstractAsyncContextManager[Launch] | AbstractContextManager[Launch]
]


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
_List = Annotated[Sequence[T], BeforeValidator(_not_a_string), AfterValidator(tuple)]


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


class Sandbox(Input):
    """Confines an agent under every policy, and lets it reach these further paths."""

    read: _List[_Word] = ()
    write: _List[_Word] = ()


class Provider(Input):
    """Any ACP agent. With a `base`, it keeps that built-in's ways and replaces what is given."""

    name: Annotated[_Word, AfterValidator(_printable)]
    base: str | None = None
    """A built-in provider. A built-in's name implies it; for most, only without a `command`."""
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
    gateway: Literal["off", "observe", "enforce"] = "off"
    """Whether requests to the model go through a proxy of ours, which reports or also refuses."""
    allowed_models: _List[_Word] = ()
    """Globs for the models that `enforce` lets through beside the chosen one."""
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
            base = BASES.get(name) if isinstance(name, str) else None
            implied = base and (base.primary or fields.get("command") is None)
            return {**fields, "base": name if implied else None}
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
        if self.base is not None and self.base not in BASES:
            known = suggest(self.base, BASES, "The built-in providers are")
            raise ValueError(f"there is no base {quote(self.base)}. {known.removesuffix('.')}")
        command = quirks_of(self).command if self.command is None else self.command
        if not command or not command[0].strip():
            raise ValueError(f'{quote(self.name)} needs a command, or a base such as "claude"')
        for field in ("home", "base_url"):
            if getattr(self, field) and not getattr(quirks_of(self), f"{field}_variable"):
                raise ValueError(f"{field} needs a base that has one, or traits.{field}_variable")
        if unread := _unread_traits(self):
            raise ValueError(f"the base {self.base} has its own reading of traits.{unread[0]}")
        if len({server.name for server in self.mcp_servers}) < len(self.mcp_servers):
            raise ValueError("two MCP servers have the same name")
        return self


def quirks_of(provider: Provider) -> Quirks:
    quirks = BASES[provider.base] if provider.base else NO_BASE
    if provider.traits:
        quirks = quirks.with_traits(provider.traits)
        if not provider.base:
            quirks.observer = TraitObserver
    return quirks


def _unread_traits(provider: Provider) -> list[str]:
    """Those that are stated, and that the base's own code would pass over."""
    quirks = quirks_of(provider)
    unread = [] if issubclass(quirks.observer, TraitObserver) else [*READ_HERE]
    if type(quirks).command_kind is not Quirks.command_kind:
        unread.append("commands")
    return [name for name in unread if provider.traits and name in provider.traits.model_fields_set]


def trust_of(provider: Provider, rights: Rights) -> Trust:
    if provider.trust_folder is None:
        name = quirks_of(provider).trust_variable
        if name and provider.env.get(name, os.environ.get(name)) == "true":
            return "all"
        return "commands" if rights in ("write", "all") else "none"
    return "all" if provider.trust_folder else "none"


def unlisted_globs(provider: Provider) -> Sequence[str]:
    if provider.unlisted_models is not None:
        return provider.unlisted_models
    quirks = quirks_of(provider)
    env = {name: os.environ.get(name) for name in quirks.endpoint_variables} | {**provider.env}
    on_endpoint = any(provider.base_url or env[name] for name in quirks.endpoint_variables)
    takes_any = quirks.traits.takes_any_model or "model" in quirks.traits.option_variables
    if on_endpoint or (takes_any and not quirks.package):  # a built-in's list is to be trusted
        return ("*",)
    return quirks.unlisted_models
