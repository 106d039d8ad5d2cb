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
    """An MCP server for the agent: a `command` that it starts, or a `url` that it calls.

    Give it in `Provider.mcp_servers`. It is sent again on each resume and fork.
    """

    name: _Word
    """The name by which the agent knows it. No two servers of a provider may share one."""
    command: _Word | None = None
    """The program of a server that speaks on stdio. Give this or `url`, and not both."""
    args: _List[_Text] = Field(default=(), repr=False)
    """The arguments for `command`, as a list of strings."""
    env: Frozen[_Text] = Field(default_factory=FrozenDict, repr=False)
    """The variables for `command`, as a dict."""
    url: _Url | None = Field(default=None, repr=False)
    """The `http://` or `https://` address of a server that is already running."""
    headers: Frozen[_Text] = Field(default_factory=FrozenDict, repr=False)
    """The HTTP headers for `url`, as a dict."""
    transport: Literal["http", "sse"] = "http"
    """How `url` is spoken to."""
    optional: StrictBool = False
    """Whether an agent that cannot use the server starts without it, with a notice.

    Otherwise the start is `unsupported`. The cause may be its transport, a folder that is not
    trusted, or a command that is not found.
    """

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command or a url")
        return self


class ClientServer(McpServer, title="An MCP server"):
    """One that an ACP client brings. It is left out of the digest, since clients differ."""


class Sandbox(Input):
    """Further paths for a confined agent, to give as `Provider.sandbox`.

    With one, the agent is confined under every policy, even `"all"`. Its start is `unsupported`
    where that cannot be done. Each path must exist.
    """

    read: _List[_Word] = ()
    """A list of further files and directories that the agent may read."""
    write: _List[_Word] = ()
    """A list of further files and directories that the agent may also change."""


class Provider(Input):
    """A named recipe for starting an agent: its command, keys and settings.

    Give it to `Bridge(providers=...)`, or in place of a provider's name in any call. It may hold
    secrets, so a session saves only its name and a digest. That digest covers the agent
    (`base`, or without one `command`), `system_prompt`, the names of `mcp_servers`, and `identity`.
    If one of these changes, the provider's sessions open only with `rebind`.

    Give each field by keyword. A wrong or unknown one is a `BridgeError` of the kind
    `invalid_argument`.
    """

    name: Annotated[_Word, AfterValidator(_printable)]
    """The name that sessions save, and that calls use.

    A built-in provider's name replaces that provider and implies its `base`, with or without a
    `command`. So give any other agent another name.
    """
    base: str | None = None
    """The built-in provider whose way of starting and reading its agent this one keeps.

    Without one, `command` may be any ACP agent.
    """
    command: _List[_Text] | None = Field(default=None, repr=False)
    """The program and its arguments, as a list of strings. No shell splits it.

    It is needed unless there is a `base`, and is never installed for you.
    """
    env: Annotated[Frozen[_Text | None], AfterValidator(_variable_names)] = Field(
        default_factory=FrozenDict, repr=False
    )
    """A dict of variables to set for the agent. The value None unsets one.

    A key that you give here is the only one that the agent gets: the host's other keys are
    withheld.
    """
    inherit_env: _List[_Word] = ()
    """A list of the names or globs of further variables to pass on from the host.

    An agent gets few by default. This is also how to give a credential to its tools, as in
    `["SSH_AUTH_SOCK", "AWS_*"]`.
    """
    home: _Word | None = None
    """The directory for the agent's settings, login and conversations, made if need be.

    It needs a `base`, or `Traits.home_variable`. With None the agent uses its usual home.
    """
    base_url: _Url | None = Field(default=None, repr=False)
    """The address of the model's API, such as a proxy or a local server.

    It needs a `base`, or `Traits.base_url_variable`. Your login goes there only with
    `auth_method="login"`. Without a key the agent sends a placeholder or nothing.
    """
    auth_method: _Word | None = None
    """Which credentials the agent uses.

    - None: the key if there is one, and else the login. At an address that you give, it is the key
      or nothing.
    - `"api-key"`: the key. Without one, the start is `auth_required`.
    - `"login"`: the login, at `base_url` too. The key variables are withheld.
    - `"vertex-ai"` or `"gateway"`: on gemini, that auth type, for this process only.
    - Any other id that the agent offers is sent as ACP's `authenticate`, which may write the
      agent's login.
    """
    system_prompt: str | None = Field(default=None, repr=False)
    """Instructions that are added to the agent's own, once for each conversation.

    Where the agent has no other way to take them, as on gemini and codex 1.10, they go in front of
    the first prompt.
    """
    mcp_servers: _List[McpServer] = ()
    """A list of MCP servers that each session's agent is given."""
    session_meta: Annotated[Frozen[JsonValue], AfterValidator(_sendable)] = Field(
        default_factory=FrozenDict, repr=False
    )
    """A dict of JSON data for the `_meta` of each ACP request that opens a session.

    An example is `{"claudeCode": {"options": {"disallowedTools": ["WebSearch"]}}}`. It is merged
    key by key with the bridge's own, and where both set a key, the bridge wins.
    """
    unlisted_models: _List[_Word] | None = None
    """A list of globs for the model ids that may run although the agent does not list them.

    Agents guess at ids that they do not know, so any other id is `unknown_model` and is never sent.
    None keeps the default of the `base`, such as `claude-*`. An empty list allows listed models
    only.
    """
    traits: Traits | None = None
    """What the agent does its own way. Each trait that you state replaces that of the `base`."""
    trust_folder: StrictBool | None = None
    """Whether a folder's own settings apply, such as its hooks, MCP servers and allow rules.

    With False they are kept out, with a notice. None does the same, except that the folder's
    commands may run under the policies `"write"` and `"all"`. With True they apply in every folder,
    though `base_url` and your choices still win.
    """
    sandbox: Sandbox | Literal[False] | None = None
    """How the agent is confined.

    With None the session's policy decides. A `Sandbox` confines it under every policy, with further
    paths. With False it is never confined.
    """
    gateway: Literal["auto", "off", "observe", "enforce"] = "auto"
    """Whether the agent's requests to its model go through the gateway.

    - `"auto"`: wherever that is known to work. The conversation is held to the chosen model and
      effort.
    - `"observe"`: always. Every request is reported, and none is refused.
    - `"enforce"`: always. Sub-agents are held to the choice too.
    - `"off"`: never.
    """
    allowed_models: _List[_Word] = ()
    """A list of globs for the models that the gateway lets through beside the chosen one."""
    identity: str | None = Field(default=None, repr=False)
    """Any string that tells apart providers which are otherwise alike, such as a tenant's id.

    A provider with another identity cannot open this one's sessions, unless you rebind them.
    """
    timeouts: Timeouts = Field(default_factory=Timeouts)
    """How long the agent may take over each step."""
    around_process: AroundProcess | None = Field(default=None, repr=False)
    """A function that gives a context manager, which wraps the life of every process.

    It is given the `Launch`, at restarts too, and the context manager yields the one to use. Fetch
    a key there, save a rotated token after the `yield`, or put a container's command in front. It
    must be an async context manager, except that the blocking API also takes a plain one.

    If it supplies a key, a base URL or a home, the bridge adjusts the launch to that afterwards.
    For codex this adds `-c` arguments at the end of the command, so a wrapper must pass its
    arguments on. Another program in front takes the place of the sandbox, unless you give a
    `Sandbox`.

    Example:
        ```python
        from contextlib import contextmanager
        from dataclasses import replace

        from acp_bridge import Provider
        from acp_bridge.sync import Bridge

        keys = ["from-your-vault-1", "from-your-vault-2"]


        @contextmanager
        def with_fresh_key(launch):
            yield replace(launch, env={**launch.env, "FAKE_API_KEY": keys.pop(0)})


        with Bridge(persist=False) as bridge:
            provider = Provider(name="fake", around_process=with_fresh_key)
            session = bridge.create_session(provider, cwd=".")
            session.prompt("Hello")
            session.suspend()
            session.prompt("Go on")
            assert keys == []
        ```
    """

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
