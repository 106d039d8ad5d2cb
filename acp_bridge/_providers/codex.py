"""Codex, through codex-acp. A quirk holds for 0.15, 0.16 and 2.13 unless it says so."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.traits import declared
from acp_bridge._model.types import Launch, OptionValue
from acp_bridge._model.values import dig
from acp_bridge._providers.codex_config import (
    API_URL,
    OUR_PROVIDER,
    Config,
    as_arguments,
    codex_home,
    effective_config,
    given_config,
    table,
    user_config,
    without_secrets,
)
from acp_bridge._providers.codex_files import CodexFiles
from acp_bridge._providers.codex_folder import CodexFolder, Measures, judge
from acp_bridge._providers.codex_index import follow_move
from acp_bridge._providers.codex_routing import CodexRouting
from acp_bridge._providers.codex_turns import CodexObserver, as_text, command_kind
from acp_bridge._providers.folders import found, json_files, paths_in
from acp_bridge._providers.logins import NO_KEY, login_is_withheld, withholding_login
from acp_bridge._providers.quirks import (
    CommandKind,
    Folder,
    Package,
    Quirks,
    Setup,
    Trust,
    merged,
    user_home,
)
from acp_bridge._providers.recipes import StubRecipe
from acp_bridge._providers.tool_shell import cloud_credentials
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import ToolCall

_EFFORT = "none|minimal|low|medium|high|xhigh|max|ultra"
_OLDER_EFFORTS = ("minimal", "low", "medium", "high", "xhigh")
_WITH_EFFORT = re.compile(rf"(.+?)(?:/({_EFFORT})|\[({_EFFORT})\])")
_BILLING_HEADERS = {
    "OpenAI-Organization": "OPENAI_ORGANIZATION",
    "OpenAI-Project": "OPENAI_PROJECT",
}
_SETTINGS = (
    ".env AGENTS.md AGENTS.override.md agents config.toml hooks hooks.json packages plugins "
    "prompts rules skills"
)
_PLACEHOLDER = "ACP_BRIDGE_NO_KEY"
_ASKS_THE_CLIENT = {"approval_policy": "on-request", "approvals_reviewer": "user"}
_OLDER_MODES: dict[str, Config] = {
    "read-only": _ASKS_THE_CLIENT | {"sandbox_mode": "read-only"},
    "auto": {
        **_ASKS_THE_CLIENT,
        "sandbox_mode": "workspace-write",
        "sandbox_workspace_write": {"network_access": False, "writable_roots": []},
    },
    "full-access": {"approval_policy": "never", "sandbox_mode": "danger-full-access"},
}


class Codex(Quirks):
    package: Package | None = Package(
        "@agentclientprotocol/codex-acp", "2.13.0", "codex-acp", node=16
    )
    command: Sequence[str] = ("codex-acp",)
    vendor = "openai"
    variables: Sequence[str] = (
        "CODEX_API_KEY",
        "CODEX_CA_CERTIFICATE",
        "CODEX_CONFIG",
        "CODEX_EXEC_SERVER_*",
        "CODEX_HOME",
        "CODEX_OSS_*",
        "CODEX_PATH",
        "OPENAI_*",
    )
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {
        "api-key": "key",
        "codex-api-key": "key",
        "openai-api-key": "key",
        "login": "login",
        "chat-gpt": "login",
        "chatgpt": "login",
    }
    login_hint = (
        "Set a valid OPENAI_API_KEY, or run `codex login`. A login goes to a base URL only with "
        'auth_method="login".'
    )
    resume_hint = (  # 2.13 ties a conversation to its model provider
        "Codex resumes a conversation only as it began: with a key or base URL from the bridge, "
        "or with neither, and with its home at a path that its index knows. If one of these has "
        "changed, change it back."
    )
    unlisted_models = ("gpt-*",)
    lists_full_ids = True
    unlisted_at_launch = True  # 2.13 refuses the call
    tested = ("0.15.0", "2.13.0")
    traits = declared(
        asking_modes=("read-only",),  # 2.13 starts in `agent`, which writes unasked
        safe_commands_unasked=True,
        key_variables=("CODEX_API_KEY", "OPENAI_API_KEY"),
        home_variable="CODEX_HOME",
        base_url_variable="OPENAI_BASE_URL",
    )
    folder_hooks = (".codex/hooks.json",)
    starts_bubblewrap = True
    resumes_its_fork = False  # 2.13 leaves it open
    observer = CodexObserver
    conversation_files = CodexFiles
    stub_recipe = StubRecipe(
        "openai",
        env={
            "CODEX_CONFIG": json.dumps(
                {
                    "analytics": {"enabled": False},
                    "features": {"plugins": False},
                    "model_providers": {
                        "acp_bridge": {
                            "name": "acp-bridge",
                            "request_max_retries": 0,
                            "stream_max_retries": 0,
                        }
                    },
                }
            )
        },
    )

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [codex_home(env) / "auth.json"]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home, config = codex_home(env), effective_config(env)
        has_key = any(env.get(name) for name in (*self.key_variables, _PLACEHOLDER))
        uses_keyring = config.get("cli_auth_credentials_store") in ("keyring", "auto")
        return AgentPaths(
            state=[home],  # Its databases lie at the top.
            settings=[*paths_in(home, _SETTINGS), user_home(env) / ".agents"],
            parsed={home / "config.toml": config, **json_files(home / "hooks.json")},
            # It saves a standing grant in `rules`, and runs no command without the last of these.
            scratch=[
                *paths_in(home, "rules shell_snapshots tmp"),
                Path(f"/tmp/codex-daemon-{os.getuid()}"),
            ],
            login_is_in_keyring=uses_keyring and not has_key,
        )

    def is_too_old_to_confine(self, executable: Path) -> bool:
        # Inside bubblewrap, 0.15 and 0.16 may fail to start their own, and so run no command.
        return "@zed-industries" in executable.resolve().parts

    def bundled_bubblewrap(self, executable: Path) -> Sequence[Path]:
        modules = [place for place in executable.resolve().parents if place.name == "node_modules"]
        packages = [*modules, *found(modules, "@agentclientprotocol/codex-acp/node_modules")]
        return found(packages, "@openai/codex-linux-*/vendor/*/codex-resources/bwrap")

    def routing(self) -> CodexRouting:
        return CodexRouting(self.base_url_variable, self.key_variables)

    def judge_folder(self, env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
        return judge(env, cwd, trust, self._secret_variables(effective_config(env)))

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        wants_login = self.auth_methods.get(setup.auth_method or "") == "login"
        if self.base_url_variable in setup.given and not wants_login:
            launch = withholding_login(launch)
        if login_is_withheld(launch.env):
            launch = replace(launch, env={_PLACEHOLDER: NO_KEY, **launch.env})
        given, settings = given_config(launch.env), effective_config(launch.env)
        folder = _folder(setup)
        ours = self._overrides(launch.env, settings, setup)

        # 2.13 reads only the variable, 0.15 and 0.16 only the arguments.
        current = merged(_with_folder(given, folder.current), ours)
        if review_model := (settings | folder.current.settings | given).get("review_model"):
            current["review_model"] = review_model  # where the observer can find it
        if folder.current.unloads or "permissions" not in settings:  # whose profiles are modes
            current = merged(current, _OLDER_MODES["read-only"])
        older = _with_folder(without_secrets(given), folder.older)
        layers = (user_config(launch.env), folder.older.settings, given)
        mode = _older_mode(setup.options.get("mode"), layers)
        older = merged(older, ours | mode)

        program, *arguments = launch.command
        efforts = [value for value in setup.options.values() if value in _OLDER_EFFORTS]
        if efforts and "@zed-industries" in Path(program).resolve().parts:
            older["model_reasoning_effort"] = efforts[0]  # a review runs at the launch's
        return replace(
            launch,
            command=[_unwrapped(program), *arguments, *as_arguments(older)],
            env={**launch.env, "CODEX_CONFIG": json.dumps(current)},
        )

    def _overrides(self, env: Mapping[str, str], settings: Config, setup: Setup) -> Config:
        config: Config = {
            "features": {"shell_snapshot": False},  # they copy keys into files that all can read
            **_hiding(self._secret_variables(settings), settings),
        }
        if setup.unlisted_model:
            config["model"] = setup.unlisted_model
        return config | self._model_provider(env, settings, setup)

    def _secret_variables(self, settings: Config) -> list[str]:
        provider = table(settings, "model_providers", str(settings.get("model_provider")))
        theirs = [str(provider["env_key"])] if "env_key" in provider else []
        return [*self.key_variables, *theirs, "CODEX_ACCESS_TOKEN", "CODEX_CONFIG"]

    def _model_provider(self, env: Mapping[str, str], settings: Config, setup: Setup) -> Config:
        """Codex ignores a key in the environment unless a model provider of our own names it."""
        theirs = settings.get("model_provider") not in (None, "openai", OUR_PROVIDER)
        key = next((name for name in (*self.key_variables, _PLACEHOLDER) if env.get(name)), None)
        url = env.get("OPENAI_BASE_URL") or settings.get("openai_base_url")
        if (theirs and not setup.base_url) or not (key or url):
            return {}
        provider: Config = {
            "name": "acp-bridge",
            "wire_api": "responses",
            "requires_openai_auth": not key,
            "base_url": url or API_URL,  # left open, a ChatGPT login would choose the host
            "env_http_headers": _BILLING_HEADERS,
        }
        provider |= {"env_key": key} if key else {}
        return {"model_provider": OUR_PROVIDER, "model_providers": {OUR_PROVIDER: provider}}

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        follow_move(codex_home(launch.env))
        # `around_process` may supply these without the launch being shaped again.
        hidden = cloud_credentials(launch.env, setup)
        if hidden:
            config = merged(given_config(launch.env), _hiding(hidden, effective_config(launch.env)))
            launch = replace(launch, env={**launch.env, "CODEX_CONFIG": json.dumps(config)})
        yield launch

    def spare_terms(self, setup: Setup) -> object:
        # Not shown to read a project's settings anew for each session.
        return () if _folder(setup) == CodexFolder() else None

    def can_be_spare(self, agent: Agent) -> bool:
        return not _is_older(agent)  # 0.16 tells the model of its process's directory

    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        fields = super().session_fields(agent, launch, setup)
        folder = _folder(setup)
        measures = folder.older if _is_older(agent) else folder.current
        obstacle = measures.obstacle
        if measures.guards and not _can_guard(agent, measures):
            files = ", ".join(map(str, folder.kept_out))
            obstacle = f"This version of codex-acp is not known to keep out {files}."
        if obstacle:
            raise BridgeError(
                "unsupported",
                f"{agent.provider} will not start in {launch.cwd}. {obstacle} If you trust the "
                "folder, set trust_folder=True on the provider, or pass --trust-folder.",
            )
        if measures.unloads and not _is_older(agent):
            # 2.13 trusts the directory as it is spelled here, and looks it up without the dot.
            fields["cwd"] = os.path.join(launch.cwd, ".")
        return fields

    def only_at_launch(self, agent: Agent, option_id: str, value: OptionValue) -> bool:
        # Asked for one of these, 0.15 and 0.16 write trust for the folder to the user's settings.
        return _is_older(agent) and option_id == "mode" and value in ("auto", "full-access")

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        return command_kind(blocks, older=_is_older(agent))

    def as_text(self, blocks: Sequence[Block]) -> list[Block]:
        return as_text(blocks)

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        # Left whole, `gpt-5.5/high` reaches the API as the model's name.
        if parts := _WITH_EFFORT.fullmatch(model):
            return parts[1], {"effort": parts[2] or parts[3]}
        return model, {}

    def survives_api_errors(self, agent: Agent) -> bool:
        return agent.version >= (2,)  # 0.15 and 0.16 may never answer the next prompt

    def calls_server(self, call: ToolCall, server: str) -> bool:
        if dig(call.meta, "is_mcp_tool_call"):
            return bool(dig(call.raw_input, "server") == server)
        return call.tool_kind == "other" and dig(call.raw_input, "server_name") == server  # 0.16

    def session_meta(self) -> dict[str, Any]:
        return {"mcpStartupAwaitTimeoutMs": 20_000}  # 2.13 would prompt without a slow server

    async def name_session(self, client: Client, agent: Agent, title: str) -> None:
        if agent.can("title"):  # or 2.13 shows the prompt to another model, to make one up
            await client.call("session/set_title", {"sessionId": client.session_id, "title": title})


def _hiding(names: Sequence[str], settings: Config) -> Config:
    """Blanks variables in the shell tool. A list of exclusions would replace the user's own."""
    shared = table(settings, "shell_environment_policy", "set")
    blanks = {name: "" for name in names if not shared.get(name)}
    return {"shell_environment_policy": {"set": blanks}}


def _unwrapped(program: str) -> str:
    """The npm script of 0.15 and 0.16 only waits for a native binary, and doubles its memory."""
    script = Path(program).resolve()
    if script.match("@zed-industries/codex-acp/bin/codex-acp.js"):
        package = script.parents[1]
        for scope in (package / "node_modules" / "@zed-industries", package.parent):
            if len(binaries := list(scope.glob("codex-acp-*/bin/codex-acp"))) == 1:
                return str(binaries[0])
    return program


def _is_older(agent: Agent) -> bool:
    """Whether it is Zed's adapter, which came before the present one."""
    return (0,) < agent.version < (1,)


def _can_guard(agent: Agent, measures: Measures) -> bool:
    if _is_older(agent):
        return agent.version >= (0, 15)
    if measures.unloads:  # by an accident of that version
        return agent.version[:2] == (2, 13)
    return agent.can("title")  # a thread that makes one up ignores our overrides


def _folder(setup: Setup) -> CodexFolder:
    return setup.folder if isinstance(setup.folder, CodexFolder) else CodexFolder()


def _with_folder(given: Config, measures: Measures) -> Config:
    return merged(merged(measures.settings if measures.passes_on else {}, given), measures.config)


def _older_mode(chosen: OptionValue | None, layers: Sequence[Config]) -> Config:
    """0.15 and 0.16 offer no modes at all if the settings match none, and just follow those."""
    if chosen in _OLDER_MODES:
        return _OLDER_MODES[str(chosen)]
    asks_more = any(layer.get("approval_policy") == "untrusted" for layer in layers)
    return _OLDER_MODES["read-only"] | ({"approval_policy": "untrusted"} if asks_more else {})
