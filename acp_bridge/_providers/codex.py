"""Codex, through codex-acp. A quirk holds for 0.15, 0.16 and 2.13 unless it says so."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._errors import BridgeError
from acp_bridge._providers.quirks import Observer, Package, Quirks, Setup, merged, user_home
from acp_bridge._types import Launch
from acp_bridge._values import dig
from acp_bridge.events import Event, Notice, Text, Thought, Unknown

_EFFORT = "none|minimal|low|medium|high|xhigh|max|ultra"
_WITH_EFFORT = re.compile(rf"(.+?)(?:/({_EFFORT})|\[({_EFFORT})\])")
_REROUTED = re.compile(r"Model rerouted\W+(?:Switched )?from \S+ to (\S+?)[.,:]?(?:\s|$)")
# 0.15 and 0.16 send each of these as one chunk of the answer, with nothing to mark it.
_WARNINGS = (
    "Context compacted\n",
    "Exceeded skills context budget",
    "Falling back from WebSockets to HTTPS transport",
    "Heads up: Long threads and multiple compactions",
    "Model metadata for `",
    "Model rerouted from ",
    "Skill descriptions were shortened to fit",
    "This session was recorded with model `",
    "Under-development features enabled: ",
    "Your account was flagged for potentially high-risk",
)
_MODEL_PROVIDER = "acp_bridge"


class CodexObserver(Observer):
    def sift(self, event: Event) -> Event | None:
        if type(event) is Text and event.message_id is None:  # in 2.13, not the model's text
            if self.error:
                self.error["data"] = {"message": event.text.strip()}
                return None
            if event.text.startswith(_WARNINGS):
                event = Notice(severity="warning", text=event.text.strip())
        if type(event) is Thought and event.text.startswith(_WARNINGS):
            event = Notice(severity="warning", text=event.text.strip())
        if type(event) is Notice:
            if rerouted := _REROUTED.search(f"{event.text} {event.description or ''}"):
                self.saw_model(rerouted[1])
        elif type(event) is Unknown and (status := dig(event.data, "_meta", "codex")):
            # 2.13 ends a failed request as `end_turn`, with this and the error as text.
            if dig(status, "threadStatus", "type") == "systemError":
                self.error = {"message": "The model's API refused the request."}
            if dig(status, "error", "willRetry"):
                return Notice(severity="warning", text=str(dig(status, "error", "message")))
            return None if dig(status, "threadStatus") else event
        return event


class Codex(Quirks):
    package: Package | None = Package(
        "@agentclientprotocol/codex-acp", "2.13.0", "codex-acp", node=16
    )
    command: Sequence[str] = ("codex-acp",)
    variables: Sequence[str] = (
        "CODEX_API_KEY",
        "CODEX_CA_CERTIFICATE",
        "CODEX_CONFIG",
        "CODEX_HOME",
        "CODEX_PATH",
        "OPENAI_*",
    )
    key_variables = ("CODEX_API_KEY", "OPENAI_API_KEY")
    home_variable = "CODEX_HOME"
    base_url_variable = "OPENAI_BASE_URL"
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {
        "api-key": "key",
        "codex-api-key": "key",
        "openai-api-key": "key",
        "login": "login",
        "chat-gpt": "login",
        "chatgpt": "login",
    }
    login_hint = "Set a valid OPENAI_API_KEY, or run `codex login`."
    resume_hint = (  # 2.13 ties a conversation to its model provider
        "Codex resumes a conversation only as it began: with a key or base URL from the bridge, "
        "or with neither. If that has changed, change it back."
    )
    unlisted_models = ("gpt-*",)
    unlisted_at_launch = True  # 2.13 refuses the call
    asking_modes = ("read-only",)  # 2.13 starts in `agent`, which writes unasked
    resumes_its_fork = False  # 2.13 leaves it open
    observer = CodexObserver

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [_home(env) / "auth.json"]

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        # Shell snapshots copy the environment's keys into files that anyone can read.
        config = merged(_given_config(launch.env), {"features": {"shell_snapshot": False}})
        if setup.unlisted_model:
            config["model"] = setup.unlisted_model
        config = merged(config, self._model_provider(launch.env, config, setup))
        env = {**launch.env, "CODEX_CONFIG": json.dumps(config)}
        # 2.13 reads only the variable, 0.15 and 0.16 only the arguments.
        arguments = [part for setting in _dotted(config) for part in ("-c", setting)]
        program, *given = launch.command
        return replace(launch, command=[_unwrapped(program), *given, *arguments], env=env)

    def _model_provider(
        self, env: Mapping[str, str], config: dict[str, Any], setup: Setup
    ) -> dict[str, Any]:
        """Codex ignores a key in the environment unless a model provider of our own names it."""
        settings = _user_config(env) | config
        theirs = settings.get("model_provider") not in (None, "openai", _MODEL_PROVIDER)
        key = next((name for name in self.key_variables if env.get(name)), None)
        url = env.get("OPENAI_BASE_URL") or settings.get("openai_base_url")
        if (theirs and not setup.base_url) or not (key or url):
            return {}
        provider = {"name": "acp-bridge", "wire_api": "responses", "requires_openai_auth": not key}
        provider |= ({"env_key": key} if key else {}) | ({"base_url": url} if url else {})
        return {"model_provider": _MODEL_PROVIDER, "model_providers": {_MODEL_PROVIDER: provider}}

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        # Left whole, `gpt-5.5/high` reaches the API as the model's name.
        if found := _WITH_EFFORT.fullmatch(model):
            return found[1], {"effort": found[2] or found[3]}
        return model, {}

    def survives_api_errors(self, agent: Agent) -> bool:
        return agent.version >= (2,)  # 0.15 and 0.16 may never answer the next prompt

    def session_meta(self) -> dict[str, Any]:
        return {"mcpStartupAwaitTimeoutMs": 20_000}  # 2.13 would prompt without a slow server

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        if agent.can("title"):  # or 2.13 shows the prompt to another model, to make one up
            await client.call("session/set_title", {"sessionId": client.session_id, "title": title})


def _unwrapped(program: str) -> str:
    """The npm script of 0.15 and 0.16 only waits for a native binary, and doubles its memory."""
    script = Path(program).resolve()
    if script.match("@zed-industries/codex-acp/bin/codex-acp.js"):
        package = script.parents[1]
        for scope in (package / "node_modules" / "@zed-industries", package.parent):
            if len(binaries := list(scope.glob("codex-acp-*/bin/codex-acp"))) == 1:
                return str(binaries[0])
    return program


def _given_config(env: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(json.loads(env.get("CODEX_CONFIG") or "{}"))
    except (ValueError, TypeError):
        message = "CODEX_CONFIG is not a JSON object. Correct it, or unset it."
        raise BridgeError("invalid_argument", message) from None


def _home(env: Mapping[str, str]) -> Path:
    return Path(env.get("CODEX_HOME") or user_home(env) / ".codex")


def _user_config(env: Mapping[str, str]) -> dict[str, Any]:
    try:
        config = tomllib.loads((_home(env) / "config.toml").read_text("utf-8-sig"))
    except (OSError, ValueError):  # absent, or broken in a way that codex reports itself
        return {}
    return config | (dig(config, "profiles", str(config.get("profile"))) or {})


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        elif not re.search("token|headers|env\\.", prefix + key):  # anyone can read arguments
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"
