"""Starting Qwen Code, and the files that it needs in the sandbox."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig, objects
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.folders import merged, user_home
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.profile import AuthKind
from acp_bridge._providers.qwen.dialect import knows_modalities
from acp_bridge._providers.qwen.settings import KEY, SYSTEM_SETTINGS, URL, home_directory
from acp_bridge._providers.setup import Setup
from acp_bridge._sandbox.paths import AgentPaths

_NO_KEY = "none"
AUTH_METHODS: Mapping[str, AuthKind] = {
    "api-key": "key",
    "login": "login",  # the key that /auth has stored
    "openai": "key",
}
_CREDENTIALS = (
    *(KEY, "BAILIAN_CODING_PLAN_API_KEY", "BAILIAN_TOKEN_PLAN_API_KEY", "DASHSCOPE_API_KEY"),
    *("ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY"),
)
_KEY_IN_SETTINGS = re.compile(r'"(?:envKey|apiKeyEnv)"\s*:\s*"(\w+)"|"apiKey"\s*:\s*"\$\{?(\w+)')
_SYSTEM_DIRECTORY = {
    "darwin": "/Library/Application Support/QwenCode",
    "win32": r"C:\ProgramData\qwen-code",
}.get(sys.platform, "/etc/qwen-code")
# Requests to the model that run on after a turn, uncounted, and that nobody here would read.
_QUIET = {
    "general": {"enableAutoUpdate": False},
    "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False},
    "ui": {"enableFollowupSuggestions": False},
}
_SETTINGS = ".env QWEN.md agents commands extensions settings.json skills"


class QwenLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        env, ours = dict(launch.env), setup.cache_dir / "qwen-settings"
        system = Path(env.get(SYSTEM_SETTINGS) or Path(_SYSTEM_DIRECTORY, "settings.json"))
        env.setdefault(
            "QWEN_CODE_SYSTEM_DEFAULTS_PATH", str(system.parent / "system-defaults.json")
        )
        if setup.has_mcp_servers:  # or it prompts without those that are still connecting
            env.setdefault("QWEN_CODE_LEGACY_MCP_BLOCKING", "1")
        # It would send a placeholder for an image of more than 10 MiB.
        env.setdefault("QWEN_CODE_MAX_INLINE_MEDIA_BYTES", str(2**30))
        theirs = merged(_QUIET, folders.read_json(system))
        settings = merged(theirs, setup.folder.findings or {})
        # The gateway cannot be sure which of its requests are the conversation's, and refuses none.
        settings["modelFallbacks"] = ""
        for section, name in (
            ("permissions", "deny"),
            ("permissions", "ask"),
            ("tools", "exclude"),
        ):
            rules = dig(theirs, section, name)
            if rules:  # the administrator's stay
                settings[section][name] = [*rules, *settings[section][name]]
        if env.get(URL):
            settings = merged(settings, {"security": {"auth": {"selectedType": "openai"}}})
            if setup.model:
                settings = merged(settings, {"model": {"name": setup.model}})
            settings = merged(_images_on(env, setup), settings)
            is_keyless = env.get(KEY, "") in ("", _NO_KEY)
            if is_keyless and setup.auth_method not in AUTH_METHODS:
                # Without a key it would send the stored one, or refuse to start.
                env[KEY] = _NO_KEY
                no_headers = {"model": {"generationConfig": {"customHeaders": None}}}
                settings = merged(settings, no_headers)
        elif env.get(KEY) and KEY not in setup.given and not tool_shell.is_passed_on(KEY, setup):
            # The host's key is OpenAI's, and with no address qwen would send it to DashScope.
            address = _address_for_key(env, theirs)
            if address:
                settings = merged(settings, {"security": {"auth": {"baseUrl": address}}})
            else:
                del env[KEY]
        if setup.folder.kept_out:
            env["QWEN_CODE_TRUSTED_FOLDERS_PATH"] = _saved({}, ours)
        env[SYSTEM_SETTINGS] = _saved(settings | {"$version": 4}, ours)
        return replace(launch, env=env)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        # It puts the keys that /auth has stored into its own environment too.
        files = [
            home_directory(launch.env) / "settings.json",
            Path(launch.env.get(SYSTEM_SETTINGS, "")),
        ]
        if not setup.folder.kept_out:
            files.append(Path(launch.cwd, ".qwen", "settings.json"))
        matches = _KEY_IN_SETTINGS.findall("".join(map(folders.text_of, files)))
        named = [variable or reference for variable, reference in matches]
        yield tool_shell.hiding_from_bash(launch, setup, [*_CREDENTIALS, *named])


class QwenFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        settings = home_directory(env) / "settings.json"  # /auth keeps the key there
        has_key = re.search('apiKey"|API_KEY": ?"', folders.text_of(settings))
        return [home_directory(env) / ".env", *([settings] if has_key else [])]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home = home_directory(env)
        state = folders.paths_in(
            home, "debug extension-store file-history plans projects tmp todos"
        )
        if folders.found([home], "oauth_creds.json", "mcp-oauth-tokens.json"):
            state.append(home)  # It refreshes a login by rename.
        # Many programs keep secrets in that file, so it is shown only if it has qwen's.
        dotenv = user_home(env) / ".env"
        has_its_key = re.search("BAILIAN_|DASHSCOPE_|OPENAI_BASE_URL", folders.text_of(dotenv))
        return AgentPaths(
            state=state,
            settings=[*folders.paths_in(home, _SETTINGS), user_home(env) / ".agents"],
            parsed=folders.json_files(home / "settings.json"),
            scratch=[home / "sessions"],
            read=[home, *([dotenv] if has_its_key else [])],
            expected=[home / "extensions"],
        )


def _images_on(env: Mapping[str, str], setup: Setup) -> dict[str, Any]:
    """The setting without which it would send no image to a model that it does not know."""
    own = folders.read_json(home_directory(env) / "settings.json").get("model")
    model = setup.model or env.get("OPENAI_MODEL") or env.get("QWEN_MODEL") or dig(own, "name")
    is_stated = dig(own, "generationConfig", "modalities") is not None
    if is_stated or not model or knows_modalities(str(model)):
        return {}
    return {"model": {"generationConfig": {"modalities": {"image": True}}}}


def _address_for_key(env: Mapping[str, str], system: Mapping[str, Any]) -> str | None:
    """The address that the user's own settings name for OPENAI_API_KEY."""
    settings = merged(folders.read_json(home_directory(env) / "settings.json"), system)
    dotenv = folders.text_of(home_directory(env) / ".env")
    addresses = [
        *re.findall(rf"""^(?:export )?{URL} *= *["']?([^\s"']+)""", dotenv, re.MULTILINE),
        dig(settings, "env", URL),
        dig(settings, "security", "auth", "baseUrl"),
    ]
    for model in objects(dig(settings, "modelProviders", "openai")):
        if model.get("envKey", KEY) == KEY:
            addresses.append(model.get("baseUrl"))
    return next(filter(None, addresses), None)


def _saved(content: Mapping[str, Any], directory: Path) -> str:
    """A file named after its content, so that processes can share it."""
    data = json.dumps(content).encode()
    path = directory / f"{hashlib.sha256(data).hexdigest()[:16]}.json"
    folders.replace_file(path, data)
    return str(path)
