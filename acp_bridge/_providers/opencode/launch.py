"""Starting OpenCode, and the files that it needs in the sandbox."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.environment import has_proxy, loopback_exemption
from acp_bridge._providers.folders import merged, user_home
from acp_bridge._providers.opencode.folder import asking_rules, skill_paths
from acp_bridge._providers.opencode.settings import CONFIG, KEY, MODEL, URL, at_home, data_directory
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.setup import Setup
from acp_bridge._sandbox.paths import AgentPaths

_PASSWORD = "OPENCODE_SERVER_PASSWORD"
# It puts the last two into its own environment, from its stored logins.
_CREDENTIALS = (CONFIG, "OPENCODE_AUTH_CONTENT", "AWS_BEARER_TOKEN_BEDROCK", "AICORE_SERVICE_KEY")
_SETTINGS = (
    "AGENTS.md agent agents command commands config.json node_modules opencode.json "
    "opencode.jsonc package.json plugin plugins skill skills tool tools"
)
_IGNORED = "node_modules\npackage.json\npackage-lock.json\nbun.lock\n.gitignore"
_CLOUDS = {"aws": "amazon-bedrock", "google": "google-vertex"}
# Without these it sends a base URL's model no image, and never compacts. The user's settings win.
_ENDPOINT_MODEL = {
    "modalities": {"input": ["text", "image"], "output": ["text"]},
    "limit": {"context": 128_000, "output": 32_000},
}


class OpenCodeLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        # It also listens on a local port, which would take any user's commands.
        env = {_PASSWORD: secrets.token_urlsafe(), **at_home(launch.env)}
        if has_proxy(env):  # It calls that port itself.
            env |= loopback_exemption(env)
        config = merged(folders.parse_json(env.get(CONFIG, ""), CONFIG), {"autoupdate": False})
        url = env.get(URL)
        if url:
            model = setup.endpoint_model(env.get(MODEL))
            stated = dig(setup.folder.findings.settings, "provider", "endpoint", "models", model)
            endpoint = {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": url, "apiKey": f"{{env:{KEY}}}"},
                "models": {
                    model: merged(_ENDPOINT_MODEL, stated if isinstance(stated, dict) else {})
                },
            }
            config = merged(config, {"provider": {"endpoint": endpoint}})
            config |= dict.fromkeys(("model", "small_model"), f"endpoint/{model}")
            config["enabled_providers"] = ["endpoint"]
        if setup.folder.kept_out:
            env["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
        findings = setup.folder.findings
        if findings.skills:  # this list replaces the user's own
            paths = dict.fromkeys([*skill_paths(findings.settings), *findings.skills])
            config = merged(config, {"skills": {"paths": list(paths)}})
        env["OPENCODE_PERMISSION"] = asking_rules(findings, setup.allows_all)
        if not setup.allows_all:  # those rules come after its own, by which this mode only reads
            config = merged(config, {"agent": {"plan": {"permission": {"edit": "deny"}}}})
        return replace(launch, env=env | {CONFIG: json.dumps(config)})

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        if os.name == "nt":  # the wrapper is a POSIX script
            yield launch
            return
        env, settings = launch.env, setup.folder.findings.settings
        # It takes the keys of some hundred vendors, and any variable that a provider's entry names.
        keys = [name for name in env if name.endswith("_API_KEY")]
        keys += re.findall(r"\{env:(\w+)\}", json.dumps(settings.get("provider")))
        # With the password a command could answer the agent's permission requests.
        hidden = [_PASSWORD, *tool_shell.to_hide([*_CREDENTIALS, *keys], setup)]
        hidden += tool_shell.cloud_credentials(env, setup)
        config = folders.parse_json(env.get(CONFIG, ""), CONFIG)
        config["shell"] = tool_shell.wrapped_shell(_shell(env, settings), hidden, setup)
        yield replace(launch, env={**env, CONFIG: json.dumps(config)})


class OpenCodeFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [data_directory(at_home(env)) / "auth.json"]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home, findings = user_home(env), setup.folder.findings
        config = folders.home_of(env, "XDG_CONFIG_HOME", ".config") / "opencode"
        state = folders.home_of(env, "XDG_STATE_HOME", ".local/state") / "opencode"
        others = [home / ".opencode", *map(Path, filter(None, [env.get("OPENCODE_CONFIG_DIR")]))]
        borrowed = folders.paths_in(home, ".agents/skills .claude/CLAUDE.md .claude/skills")
        vendors = json.dumps([findings.settings.get(key) for key in ("model", "provider")])
        return AgentPaths(
            state=[data_directory(env), state],
            settings=[*folders.paths_in(config, _SETTINGS), *others, *borrowed],
            parsed={config / "opencode.json": findings.settings},
            read=[config],
            expected=[config],
            # It puts this file into each directory of settings, and stops if that is read-only.
            stand_ins={
                directory / ".gitignore": _IGNORED
                for directory in (config, *others, *findings.directories)
            },
            clouds=[cloud for cloud, vendor in _CLOUDS.items() if vendor in vendors],
        )


def _shell(env: Mapping[str, str], settings: Mapping[str, Any]) -> str:
    """The shell that it would choose for its tool."""
    wanted = str(settings.get("shell") or env.get("SHELL") or "bash")
    if Path(wanted).name in ("fish", "nu"):
        wanted = "bash"
    path = env.get("PATH")
    return shutil.which(wanted, path=path) or shutil.which("bash", path=path) or "/bin/sh"
