"""Starting codex, and the files that it needs in the sandbox."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from acp_bridge._acp.agent import Agent
from acp_bridge._model.types import Launch, OptionValue
from acp_bridge._providers.codex.config import (
    API_URL,
    OUR_PROVIDER,
    Config,
    as_arguments,
    codex_home,
    effective_config,
    given_config,
    is_older,
    secret_variables,
    table,
    user_config,
    without_secrets,
)
from acp_bridge._providers.codex.files import follow_move
from acp_bridge._providers.codex.folder import Measures, folder_of
from acp_bridge._providers.folders import found, json_files, merged, paths_in, user_home
from acp_bridge._providers.logins import NO_KEY, login_is_withheld, withholding_login
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.profile import AuthKind
from acp_bridge._providers.setup import Setup
from acp_bridge._providers.tool_shell import cloud_credentials
from acp_bridge._sandbox.paths import AgentPaths

AUTH_METHODS: Mapping[str, AuthKind] = {
    "api-key": "key",
    "codex-api-key": "key",
    "openai-api-key": "key",
    "login": "login",
    "chat-gpt": "login",
    "chatgpt": "login",
}
_OLDER_EFFORTS = ("minimal", "low", "medium", "high", "xhigh")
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


class CodexLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        wants_login = AUTH_METHODS.get(setup.auth_method or "") == "login"
        if setup.traits.base_url_variable in setup.given and not wants_login:
            launch = withholding_login(launch)
        if login_is_withheld(launch.env):
            launch = replace(launch, env={_PLACEHOLDER: NO_KEY, **launch.env})
        given, settings = given_config(launch.env), effective_config(launch.env)
        folder = folder_of(setup)
        ours = _overrides(launch.env, settings, setup)

        # 2.13 reads only the variable, 0.15 and 0.16 only the arguments.
        current = merged(_with_folder(given, folder.current), ours)
        review_model = (settings | folder.current.settings | given).get("review_model")
        if review_model:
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

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        follow_move(codex_home(launch.env))
        # `around_process` may supply these without the launch being shaped again.
        hidden = cloud_credentials(launch.env, setup)
        if hidden:
            config = merged(given_config(launch.env), _hiding(hidden, effective_config(launch.env)))
            launch = replace(launch, env={**launch.env, "CODEX_CONFIG": json.dumps(config)})
        yield launch

    def only_at_launch(self, agent: Agent, option_id: str, value: OptionValue) -> bool:
        # Asked for one of these, 0.15 and 0.16 write trust for the folder to the user's settings.
        return is_older(agent) and option_id == "mode" and value in ("auto", "full-access")


class CodexFootprint(Footprint):
    starts_bubblewrap = True

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [codex_home(env) / "auth.json"]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home, config = codex_home(env), effective_config(env)
        has_key = any(env.get(name) for name in (*setup.traits.key_variables, _PLACEHOLDER))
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


def _overrides(env: Mapping[str, str], settings: Config, setup: Setup) -> Config:
    config: Config = {
        "features": {"shell_snapshot": False},  # they copy keys into files that all can read
        **_hiding(secret_variables(settings, setup.traits.key_variables), settings),
    }
    if setup.unlisted_model:
        config["model"] = setup.unlisted_model
    return config | _model_provider(env, settings, setup)


def _model_provider(env: Mapping[str, str], settings: Config, setup: Setup) -> Config:
    """Codex ignores a key in the environment unless a model provider of our own names it."""
    theirs = settings.get("model_provider") not in (None, "openai", OUR_PROVIDER)
    key = next(
        (name for name in (*setup.traits.key_variables, _PLACEHOLDER) if env.get(name)), None
    )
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
            binaries = list(scope.glob("codex-acp-*/bin/codex-acp"))
            if len(binaries) == 1:
                return str(binaries[0])
    return program


def _with_folder(given: Config, measures: Measures) -> Config:
    return merged(merged(measures.settings if measures.passes_on else {}, given), measures.config)


def _older_mode(chosen: OptionValue | None, layers: Sequence[Config]) -> Config:
    """0.15 and 0.16 offer no modes at all if the settings match none, and just follow those."""
    if chosen in _OLDER_MODES:
        return _OLDER_MODES[str(chosen)]
    asks_more = any(layer.get("approval_policy") == "untrusted" for layer in layers)
    return _OLDER_MODES["read-only"] | ({"approval_policy": "untrusted"} if asks_more else {})
