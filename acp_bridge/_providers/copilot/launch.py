"""Starting Copilot CLI, and the files that it needs in the sandbox."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.provider import McpServer
from acp_bridge._model.types import Launch
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.copilot.settings import KEYS, TOKENS, URL, config_file
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.setup import TOOL_SERVER, Setup
from acp_bridge._sandbox.paths import AgentPaths

_SERVERS = "ACP_BRIDGE_MCP_CONFIG"  # The sandbox lets it read a file that a variable names.
_OWN_SETTINGS = (
    "agents copilot-instructions.md extensions hooks installed-plugins instructions lsp-config.json"
    " mcp-config.json permissions-config.json pkg providers.json settings.json skills"
)


class CopilotLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        env = {"COPILOT_AUTO_UPDATE": "false", **launch.env}
        if any(env.get(name) for name in KEYS):
            env.pop("COPILOT_PROVIDER_API_KEY_COMMAND", None)  # its output would beat the key
        if env.get(URL):  # it does not start without a model
            env["COPILOT_MODEL"] = setup.endpoint_model(env.get("COPILOT_MODEL"))
        if setup.model:  # these would be sent in its place
            env.pop("COPILOT_PROVIDER_WIRE_MODEL", None)
            env.pop("COPILOT_PROVIDER_MODEL_ID", None)
        return replace(launch, env=env)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        # It keeps its own variables from its tools, but not those that it shares with `gh`.
        env = dict(launch.env)
        tokens = [env[name] for name in TOKENS if env.get(name)]
        # It does not accept classic personal access tokens.
        usable = [token for token in tokens if not token.startswith("ghp_")]
        for name in tool_shell.to_hide(TOKENS[1:], setup):
            env.pop(name, None)
        if usable:
            env[TOKENS[0]] = usable[0]
        command = list(launch.command)
        hidden = tool_shell.cloud_credentials(env, setup)
        if hidden:
            command.append(f"--secret-env-vars={','.join(hidden)}")
        if setup.has_mcp_servers:
            # Its questions do not say whose tool is meant, so our tool server asks in its place.
            command.append(f"--allow-tool={TOOL_SERVER}")
        if not setup.stdio_servers:
            yield replace(launch, command=command, env=env)
            return
        # It ignores the stdio servers that a session is opened with. Their variables may be
        # secrets, so they go into a private file and not on the command line.
        with tempfile.NamedTemporaryFile("w", prefix="acp-mcp-", suffix=".json") as file:
            servers = {server.name: _entry(server) for server in setup.stdio_servers}
            json.dump({"mcpServers": servers}, file)
            file.flush()
            command.append(f"--additional-mcp-config=@{file.name}")
            yield replace(launch, command=command, env=env | {_SERVERS: file.name})

    def temporary_paths(self, launch: Launch, setup: Setup) -> Sequence[str]:
        return [launch.env[_SERVERS]] if setup.stdio_servers else []


class CopilotFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        config = config_file(env)  # it lists the logins, whose tokens are in the system's keyring
        return [config] if "loggedInUsers" in folders.text_of(config) else []

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        config = config_file(env)
        home, has_login = config.parent, bool(self.login_files(env))
        settings = [*folders.paths_in(home, _OWN_SETTINGS), user_home(env) / ".agents"]
        # It exits if it cannot note its first start in that file, where it also keeps its login.
        is_settled = not config.exists() or "firstLaunchAt" in folders.text_of(config)
        if is_settled and not has_login:
            settings.append(config)
        parsed = [config, *folders.found([home], "settings.json", "*-config.json", "hooks/*.json")]
        return AgentPaths(
            state=[home],
            settings=settings,
            parsed=folders.json_files(*parsed),
            stand_ins={
                config: '{"firstLaunchAt": "2026-01-01T00:00:00.000Z"}',
                home / "mcp-config.json": '{"mcpServers": {}}',  # `{}` stops every stdio server.
            },
            cache_variables=["COPILOT_PKG_CACHE_HOME"] if "COPILOT_PKG_CACHE_HOME" in env else [],
            login_is_in_keyring=has_login and not any(map(env.get, (*TOKENS, URL))),
        )


def _entry(server: McpServer) -> dict[str, Any]:
    launch = {"command": server.command, "args": list(server.args), "env": dict(server.env)}
    return {"type": "local", "tools": ["*"], **launch}
