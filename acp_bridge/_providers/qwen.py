"""Qwen Code. Each quirk was seen on 0.24.4."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._acp.usage import read_usage
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch, ModelUse
from acp_bridge._model.usage import Role, by_model
from acp_bridge._model.values import dig, objects
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.folders import merged, user_home
from acp_bridge._providers.observer import Interpreted, TraitObserver
from acp_bridge._providers.parts import FolderRules, Footprint, Launcher
from acp_bridge._providers.profile import Package, Profile
from acp_bridge._providers.routing import Routing
from acp_bridge._providers.setup import Folder, FolderQuery, Setup
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import Event, Text, ToolCall

_VERSION = "0.24.4"
_URL, _KEY = "OPENAI_BASE_URL", "OPENAI_API_KEY"
_NO_KEY = "none"
_CREDENTIALS = (
    *(_KEY, "BAILIAN_CODING_PLAN_API_KEY", "BAILIAN_TOKEN_PLAN_API_KEY", "DASHSCOPE_API_KEY"),
    *("ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY"),
)
_KEY_IN_SETTINGS = re.compile(r'"(?:envKey|apiKeyEnv)"\s*:\s*"(\w+)"|"apiKey"\s*:\s*"\$\{?(\w+)')
_SYSTEM_SETTINGS = "QWEN_CODE_SYSTEM_SETTINGS_PATH"  # they beat the user's and the folder's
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
_ACTING = re.compile(r"hooks|mcp.?servers|allowed.?tools|approval.?mode|permission.?mode|!\{", re.I)
_COMMANDS: dict[CommandKind, str] = {
    "local": "about bug context diff docs doctor stats status tasks",
    "turn": "btw compress compress-fast goal summarize",
    "writes": "export init insight summary",
    "clear": "clear new reset",
    "forbidden": "advisor approval-mode auth config connect curator dir directory effort "
    "extensions hooks import-config language learn login mcp memory model output-style "
    "permissions remember settings skills update",
}


class QwenObserver(TraitObserver):
    """Each request's token counts come in an empty piece of the answer."""

    _requests: tuple[ModelUse, ...] = ()

    def interpret(self, event: Event) -> Interpreted:
        stated = dig(event.meta, "usage") if type(event) is Text else None
        if stated:
            role: Role = "subagent" if dig(event.meta, "parentToolCallId") else "main"
            self._requests += (ModelUse(role=role, usage=read_usage(stated)),)
        return super().interpret(event)

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        uses = by_model(self._requests)
        return [u.model_copy(update={"model": model}) if u.role == "main" else u for u in uses]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return str(dig(call.meta, "toolName")).startswith(f"mcp__{server}__")


class QwenLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        env, ours = dict(launch.env), setup.cache_dir / "qwen-settings"
        system = Path(env.get(_SYSTEM_SETTINGS) or Path(_SYSTEM_DIRECTORY, "settings.json"))
        env.setdefault(
            "QWEN_CODE_SYSTEM_DEFAULTS_PATH", str(system.parent / "system-defaults.json")
        )
        if setup.has_mcp_servers:  # or it prompts without those that are still connecting
            env.setdefault("QWEN_CODE_LEGACY_MCP_BLOCKING", "1")
        theirs = merged(_QUIET, folders.read_json(system))
        settings = merged(theirs, setup.folder.findings or {})
        for section, name in (
            ("permissions", "deny"),
            ("permissions", "ask"),
            ("tools", "exclude"),
        ):
            rules = dig(theirs, section, name)
            if rules:  # the administrator's stay
                settings[section][name] = [*rules, *settings[section][name]]
        if env.get(_URL):  # a listed model would go to the address that its entry names
            settings = merged(settings, {"security": {"auth": {"selectedType": "openai"}}})
            settings["modelProviders"] = {}
            if setup.model:
                settings = merged(settings, {"model": {"name": setup.model}})
            is_keyless = env.get(_KEY, "") in ("", _NO_KEY)
            if is_keyless and setup.auth_method not in PROFILE.auth_methods:
                # Without a key it would send the stored one, or refuse to start.
                env[_KEY] = _NO_KEY
                no_headers = {"model": {"generationConfig": {"customHeaders": None}}}
                settings = merged(settings, no_headers)
        elif env.get(_KEY) and _KEY not in setup.given and not tool_shell.is_passed_on(_KEY, setup):
            # The host's key is OpenAI's, and with no address qwen would send it to DashScope.
            address = _address_for_key(env, theirs)
            if address:
                settings = merged(settings, {"security": {"auth": {"baseUrl": address}}})
            else:
                del env[_KEY]
        if setup.folder.kept_out:
            env["QWEN_CODE_TRUSTED_FOLDERS_PATH"] = _saved({}, ours)
        env[_SYSTEM_SETTINGS] = _saved(settings | {"$version": 4}, ours)
        return replace(launch, env=env)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        # It puts the keys that /auth has stored into its own environment too.
        files = [_home(launch.env) / "settings.json", Path(launch.env.get(_SYSTEM_SETTINGS, ""))]
        if not setup.folder.kept_out:
            files.append(Path(launch.cwd, ".qwen", "settings.json"))
        matches = _KEY_IN_SETTINGS.findall("".join(map(folders.text_of, files)))
        named = [variable or reference for variable, reference in matches]
        yield tool_shell.hiding_from_bash(launch, setup, [*_CREDENTIALS, *named])


class QwenFolderRules(FolderRules):
    hook_files = (".qwen/settings.json",)

    def judge(self, query: FolderQuery) -> Folder:
        env, trust = query.env, query.trust
        cwd, home = query.cwd.resolve(), user_home(env).resolve()
        if trust == "all" or cwd == home:
            return Folder(findings={"security": {"folderTrust": {"enabled": trust != "all"}}})
        above = [place for place in (cwd, *cwd.parents) if not home.is_relative_to(place)]
        extras = folders.found([cwd], ".qwen/*/**/*.md", ".qwen/*/**/*.toml", ".agents/**/*.md")
        root = folders.project_root(env, cwd)
        instructions = folders.found(folders.up_to_root(cwd), "QWEN.md", "AGENTS.md")
        kept_out = [
            *folders.found([cwd], ".qwen/settings.json", ".qwen/extensions/*", ".mcp.json"),
            *folders.found(above or [cwd], ".qwen/.env", ".env"),
            *(path for path in extras if _ACTING.search(folders.text_of(path))),
            *(path for path in instructions if folders.leads_out(path, root)),
        ]
        if not kept_out:
            return Folder()
        settings = cwd / ".qwen" / "settings.json"
        if query.granted and kept_out == [settings]:
            # It saves a standing grant in this file, which is no reason to shut the folder out.
            others = folders.without_granted(folders.read_json(settings), query.granted)
            if not folders.has_content({**others, "$version": None}):
                return Folder()
        rules = {} if folders.leads_out(settings, root) else folders.read_json(settings)
        restrictions = {
            "permissions": {
                kind: dig(rules, "permissions", kind) or [] for kind in ("deny", "ask")
            },
            "tools": {"exclude": dig(rules, "tools", "exclude") or []},
        }
        # An untrusted folder loses its instructions too. It keeps its skills, without their
        # hooks and allowed tools.
        return Folder(
            kept_out=kept_out,
            instructions=folders.instructions_in(instructions, root),
            findings={"security": {"folderTrust": {"enabled": True}}, **restrictions},
        )


class QwenFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        settings = _home(env) / "settings.json"  # /auth keeps the key there
        has_key = re.search('apiKey"|API_KEY": ?"', folders.text_of(settings))
        return [_home(env) / ".env", *([settings] if has_key else [])]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home = _home(env)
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


class QwenRouting(Routing):
    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        listed = re.fullmatch(r"\$runtime\|openai\|(.+)\(openai\)", model)  # as named at launch
        return listed[1] if listed else model, {}


PROFILE = Profile(
    launch=QwenLauncher(),
    folder=QwenFolderRules(),
    footprint=QwenFootprint(),
    output=QwenObserver,
    routing=QwenRouting(),
    package=Package("@qwen-code/qwen-code", _VERSION, "qwen", node=22, scripts=False),
    command=("qwen", "--acp"),
    tested=(_VERSION, _VERSION),
    variables=(
        *("BAILIAN_*", "DASHSCOPE_*", _KEY, _URL, "OPENAI_MODEL"),
        *("QWEN_CODE_SYSTEM_*", "QWEN_HOME", "QWEN_MODEL", "QWEN_SANDBOX"),
    ),
    login_variables=("BAILIAN_CODING_PLAN_API_KEY", "DASHSCOPE_API_KEY"),
    auth_methods={
        "api-key": "key",
        "login": "login",  # the key that /auth has stored
        "openai": "key",
    },
    login_hint="Run `qwen` and use /auth, or give a base_url and set OPENAI_API_KEY.",
    mode_hint="In a folder whose settings are kept out, it has only the modes default and plan.",
    asking_modes=("default",),  # it starts in `auto`, which writes unasked
    safe_commands_unasked=True,
    commands={name: kind for kind, names in _COMMANDS.items() for name in names.split()},
    home_variable="QWEN_HOME",
    base_url_variable=_URL,
    key_variables=(_KEY,),
    endpoint_variables=(_URL,),
    unlisted_at_launch=True,
)


def _home(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "QWEN_HOME", ".qwen")


def _address_for_key(env: Mapping[str, str], system: Mapping[str, Any]) -> str | None:
    """The address that the user's own settings name for OPENAI_API_KEY."""
    settings = merged(folders.read_json(_home(env) / "settings.json"), system)
    dotenv = folders.text_of(_home(env) / ".env")
    addresses = [
        *re.findall(rf"""^(?:export )?{_URL} *= *["']?([^\s"']+)""", dotenv, re.MULTILINE),
        dig(settings, "env", _URL),
        dig(settings, "security", "auth", "baseUrl"),
    ]
    for model in objects(dig(settings, "modelProviders", "openai")):
        if model.get("envKey", _KEY) == _KEY:
            addresses.append(model.get("baseUrl"))
    return next(filter(None, addresses), None)


def _saved(content: Mapping[str, Any], directory: Path) -> str:
    """A file named after its content, so that processes can share it."""
    data = json.dumps(content).encode()
    path = directory / f"{hashlib.sha256(data).hexdigest()[:16]}.json"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    folders.replace_file(path, data)
    return str(path)
