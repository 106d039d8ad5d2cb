"""Starting codex, and the files that it needs in the sandbox."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from acp_bridge._model.types import Launch
from acp_bridge._providers.codex.config import (
    API_URL,
    OUR_PROVIDER,
    PACKAGE,
    Config,
    codex_home,
    effective_config,
    given_config,
    secret_variables,
    table,
)
from acp_bridge._providers.codex.files import follow_move
from acp_bridge._providers.codex.folder import folder_of
from acp_bridge._providers.codex.preload import with_preload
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
_BILLING_HEADERS = {
    "OpenAI-Organization": "OPENAI_ORGANIZATION",
    "OpenAI-Project": "OPENAI_PROJECT",
}
_SETTINGS = (
    ".env AGENTS.md AGENTS.override.md agents config.toml hooks hooks.json packages plugins "
    "prompts rules skills"
)
_PLACEHOLDER = "ACP_BRIDGE_NO_KEY"
_READ_ONLY = {
    "approval_policy": "on-request",
    "approvals_reviewer": "user",
    "sandbox_mode": "read-only",
}


class CodexLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        wants_login = AUTH_METHODS.get(setup.auth_method or "") == "login"
        if setup.traits.base_url_variable in setup.given and not wants_login:
            launch = withholding_login(launch)
        if login_is_withheld(launch.env):
            launch = replace(launch, env={_PLACEHOLDER: NO_KEY, **launch.env})
        given, settings = given_config(launch.env), effective_config(launch.env)
        measures = folder_of(setup).measures
        passed_on = measures.settings if measures.passes_on else {}
        config = merged(merged(passed_on, given), measures.config)
        config = merged(config, _overrides(launch.env, settings, setup))
        review_model = (settings | measures.settings | given).get("review_model")
        if review_model:
            config["review_model"] = review_model  # where the observer can find it
        if measures.unloads or "permissions" not in settings:  # whose profiles are modes
            config |= _READ_ONLY
        launch = replace(launch, env={**launch.env, "CODEX_CONFIG": json.dumps(config)})
        return with_preload(launch, PACKAGE)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        follow_move(codex_home(launch.env))
        # `around_process` may supply these without the launch being shaped again.
        hidden = cloud_credentials(launch.env, setup)
        if hidden:
            config = merged(given_config(launch.env), _hiding(hidden, effective_config(launch.env)))
            launch = replace(launch, env={**launch.env, "CODEX_CONFIG": json.dumps(config)})
        yield launch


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
