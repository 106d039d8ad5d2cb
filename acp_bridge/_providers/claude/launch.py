"""Starting Claude Code, and the files that it needs in the sandbox."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.claude.folder import Findings
from acp_bridge._providers.claude.settings import (
    Settings,
    config_directory,
    read_settings,
    variables_in,
)
from acp_bridge._providers.folders import is_on, json_files, paths_in, user_home
from acp_bridge._providers.logins import withholding_login
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.setup import Setup
from acp_bridge._sandbox.paths import AgentPaths

_TOOL_SETUP = Path(__file__).with_name("tools.sh")
_AWS = ("AWS_*", "CLAUDE_CODE_AWS_*", "CLAUDE_CODE_SKIP_*_AUTH", "ENABLE_PROMPT_CACHING_1H_BEDROCK")
_GOOGLE = (
    *("CLAUDE_CODE_SKIP_*_AUTH", "CLOUDSDK_*", "CLOUD_ML_REGION", "GCE_METADATA_*"),
    *("GCLOUD_PROJECT", "GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_*", "VERTEX_REGION_*"),
)
_AZURE = ("AZURE_*", "CLAUDE_CODE_SKIP_*_AUTH", "IDENTITY_ENDPOINT", "IDENTITY_HEADER", "MSI_*")
SWITCHES = {
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": _AWS,
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": _GOOGLE,
    "CLAUDE_CODE_USE_BEDROCK": _AWS,
    "CLAUDE_CODE_USE_FOUNDRY": _AZURE,
    "CLAUDE_CODE_USE_MANTLE": _AWS,
    "CLAUDE_CODE_USE_VERTEX": _GOOGLE,
}
_SYSTEM = (
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
_MANAGED_SETTINGS = Path(_SYSTEM, "managed-settings.json")
_CLOUDS = {"aws": _AWS, "google": _GOOGLE, "azure": _AZURE}
_SETTINGS = (
    "CLAUDE.md agents commands hooks local output-styles plugins rules settings.json "
    "settings.local.json skills"
)


def managed_settings() -> Settings:
    """An administrator's, which beat all others."""
    return read_settings(_MANAGED_SETTINGS) or {}


class ClaudeLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        if setup.traits.base_url_variable in setup.given and setup.auth_method != "login":
            launch = withholding_login(launch)
        # Suggestions are requests to the model that nobody here would read.
        env = {"CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false", **launch.env}
        if env.get("CLAUDE_ENV_FILE") not in (None, str(_TOOL_SETUP)):
            env["ACP_BRIDGE_ENV_FILE"] = env["CLAUDE_ENV_FILE"]  # our file runs the caller's
        env["CLAUDE_ENV_FILE"] = str(_TOOL_SETUP)
        # Or 0.63 would write its log only after the turn, too late for our copy of it.
        env.setdefault("CLAUDE_CODE_EAGER_FLUSH", "1")
        if setup.has_mcp_servers:  # 0.63 would prompt without a server that takes 2 s to start
            env = {"MCP_CONNECTION_NONBLOCKING": "0", "MCP_CONNECT_TIMEOUT_MS": "20000", **env}
        findings: Findings = setup.folder.findings or Findings()
        if findings.usual_model:
            env.setdefault("ANTHROPIC_MODEL", findings.usual_model)
        if findings.plugin:
            findings.plugin.write(setup.cache_dir)
        model = setup.unlisted_model
        if model:
            env |= {"ANTHROPIC_MODEL": model, "ANTHROPIC_CUSTOM_MODEL_OPTION": model}
        return replace(launch, env=env)


class ClaudeFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [config_directory(env) / ".credentials.json"]

    def keeps_login_in_keychain(self) -> bool:
        return sys.platform == "darwin"

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home = config_directory(env)
        servers = (home if env.get("CLAUDE_CONFIG_DIR") else user_home(env)) / ".claude.json"
        parsed = json_files(home / "settings.json", _MANAGED_SETTINGS)
        for own in json_files(servers).values():  # It also has the servers of other folders.
            here = (dig(own, "projects", str(place)) for place in (folder, *folder.parents))
            parsed[servers] = [dig(each, "mcpServers") for each in (own, *here)]
        variables = {**env, **variables_in(parsed.get(home / "settings.json", {}))}
        needed = [globs for switch, globs in SWITCHES.items() if is_on(variables.get(switch))]
        state = paths_in(home, "debug file-history plans projects tasks todos")
        if any(path.exists() for path in self.login_files(env)):
            state.append(home)  # It refreshes a login by rename, under a lock beside it.
        return AgentPaths(
            state=state,
            settings=[servers, *paths_in(home, _SETTINGS)],
            parsed=parsed,
            scratch=paths_in(home, "ide session-env sessions shell-snapshots"),
            swept=paths_in(
                home, "debug file-history plans session-env shell-snapshots tasks todos"
            ),
            read=[home, _TOOL_SETUP, setup.cache_dir / "claude-plugins"],
            clouds=[cloud for cloud, globs in _CLOUDS.items() if globs in needed],
        )
