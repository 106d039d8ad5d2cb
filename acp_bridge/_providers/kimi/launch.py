"""Starting Kimi Code, and the files that it needs in the sandbox."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from acp_bridge._model.types import Launch
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.kimi.settings import FROM_VARIABLES, KEY, URL, home_directory
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.setup import Setup
from acp_bridge._sandbox.paths import AgentPaths

_SETTINGS = (
    "AGENTS.md SYSTEM.md agents bin config.toml mcp.json plugins skills tui.toml updates "
    "workspace-trust"
)
_CREDENTIALS = (
    *(KEY, "KIMI_API_KEY", "KIMI_CODE_CUSTOM_HEADERS", "KIMI_CODE_PASSWORD"),
    *("KIMI_REGISTRY_API_KEY", "KIMI_WEB_FETCH_API_KEY", "KIMI_WEB_SEARCH_API_KEY"),
    *("ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "OPENAI_API_KEY", "VERTEXAI_API_KEY"),
)
_CAPS = ("KIMI_MODEL_MAX_COMPLETION_TOKENS", "KIMI_MODEL_MAX_TOKENS", "KIMI_MODEL_MAX_OUTPUT_SIZE")
_KEY_IN_CONFIG = re.compile(r"""api_key_env["']?\s*=\s*["'](\w+)""")


class KimiLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        env = {"KIMI_CODE_NO_AUTO_UPDATE": "1", **launch.env}
        # That cache would keep a moved conversation's old directory, and a deleted one's prompts.
        env.setdefault("KIMI_CODE_PERSISTENCE_MINIDB_READMODEL", "0")
        if env.get(URL):
            env.setdefault("KIMI_MODEL_PROVIDER_TYPE", "openai")
            if env["KIMI_MODEL_PROVIDER_TYPE"] == "openai":
                env = _nothing_unchosen(env, setup) | env
            if not env.get(KEY) and setup.auth_method != "api-key":
                env[KEY] = "none"  # with no key it ignores the address, and uses its login
        if env.get(KEY):
            setup = replace(setup, model=None) if setup.model == FROM_VARIABLES else setup
            env["KIMI_MODEL_NAME"] = setup.endpoint_model(env.get("KIMI_MODEL_NAME"))
        else:  # it does not start with a name and no key
            env.pop("KIMI_MODEL_NAME", None)
        return replace(launch, env=env)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        named = _KEY_IN_CONFIG.findall(folders.text_of(home_directory(launch.env) / "config.toml"))
        yield tool_shell.hiding_from_bash(launch, setup, [*_CREDENTIALS, *named])


class KimiFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        config = home_directory(env) / "config.toml"
        logins = folders.found([home_directory(env)], "credentials/*.json")
        return [*logins, config] if "api_key" in folders.text_of(config) else logins

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home = home_directory(env)
        config = home / "config.toml"
        return AgentPaths(
            state=[home],  # It renames files at the top.
            settings=[*folders.paths_in(home, _SETTINGS), user_home(env) / ".agents"],
            parsed={config: folders.read_toml(config), **folders.json_files(home / "mcp.json")},
        )


def _nothing_unchosen(env: Mapping[str, str], setup: Setup) -> dict[str, str]:
    """Variables that keep its own model's defaults out of requests to any other."""
    variables = {}
    if not any(map(env.get, _CAPS)):  # It would ask for 131,072 tokens, which many models refuse.
        variables[_CAPS[0]] = "0"
    if not {"effort", "thinking"} & setup.options.keys():
        # With the capability `thinking`, it sends an effort once the model has shown a thought.
        variables["KIMI_MODEL_CAPABILITIES"] = "image_in"
    return variables
