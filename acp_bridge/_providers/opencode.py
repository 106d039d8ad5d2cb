"""OpenCode. Each quirk was seen on 1.19.5."""

import json
import logging
import os
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch, ModelUse
from acp_bridge._model.usage import by_model, counted
from acp_bridge._model.values import dig
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.folders import merged, user_home
from acp_bridge._providers.observer import Ask, TraitObserver
from acp_bridge._providers.parts import FolderRules, Footprint, Launcher
from acp_bridge._providers.profile import Package, Profile
from acp_bridge._providers.routing import Routing
from acp_bridge._providers.setup import Folder, FolderQuery, Setup, Trust
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import Event, ToolCall

logger = logging.getLogger("acp_bridge")

_VERSION = "1.19.5"
# It has no variables for a home, a base URL or a model. `shape` gives these their meaning.
_HOME, _URL, _MODEL = "OPENCODE_HOME", "OPENCODE_BASE_URL", "OPENCODE_MODEL"
_KEY, _CONFIG = "OPENCODE_API_KEY", "OPENCODE_CONFIG_CONTENT"
_PASSWORD = "OPENCODE_SERVER_PASSWORD"
# It puts the last two into its own environment, from its stored logins.
_CREDENTIALS = (_CONFIG, "OPENCODE_AUTH_CONTENT", "AWS_BEARER_TOKEN_BEDROCK", "AICORE_SERVICE_KEY")
_SETTINGS = (
    "AGENTS.md agent agents command commands config.json node_modules opencode.json "
    "opencode.jsonc package.json plugin plugins skill skills tool tools"
)
_IGNORED = "node_modules\npackage.json\npackage-lock.json\nbun.lock\n.gitignore"
_CLOUDS = {"aws": "amazon-bedrock", "google": "google-vertex"}
_REPLIES = """
    SELECT data, session_id = :id FROM message WHERE time_created >= :since
    AND session_id IN (SELECT id FROM session WHERE :id IN (id, parent_id)) ORDER BY id
"""
_CONFIGS = ("opencode.json", "opencode.jsonc")
_PLUGINS = (".opencode/plugin*/*.js", ".opencode/plugin*/*.ts")
_EXTRAS = ("agent*", "command*", "mode*", "tool*", "package.json")
# An MCP server's tools are named SERVER_TOOL, and have the one-letter argument `*`.
_ASKING = [("edit", "*", "ask"), ("bash", "*", "ask"), ("web*", "*", "ask"), ("*_*", "?", "ask")]

Rule = tuple[str, str, str]
"""A glob for tools, a glob for their argument, and `allow`, `ask` or `deny`."""


@dataclass(frozen=True)
class Findings:
    settings: dict[str, Any]
    """The user's settings and a trusted folder's, merged."""
    trusted: list[Rule]
    """The rules in those settings."""
    kept_out: list[Rule]
    """The rules of a folder whose settings are kept out."""
    skills: Sequence[str] = ()
    """The directories of that folder's plain skills."""
    directories: Sequence[Path] = ()
    """The folder's `.opencode` directories, if it is to read them."""


class OpenCodeObserver(TraitObserver):
    """Its reply counts the turn's last request alone. Its database has them all."""

    _began = 0
    _uses: Sequence[ModelUse] = ()

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._began = int(time.time() * 1000)

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        try:
            self._uses = by_model(await run_sync(self._read_uses))
        except (sqlite3.Error, ValueError) as error:
            logger.debug("Cannot read opencode's token counts: %s", error)
        for use in self._uses:
            if use.role == "main":
                self.saw_model(use.model)
        return await super().conclude(reply, chosen, ask)

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        return list(self._uses) or super().uses(reply, model)

    def _read_uses(self) -> list[ModelUse]:
        path = _data(self.lasting.launch.env).absolute() / "opencode.db"
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            rows = database.execute(_REPLIES, {"id": self.lasting.session_id, "since": self._began})
            messages = [(json.loads(data), is_own) for data, is_own in rows]
        return [_use(*each) for each in messages if dig(each[0], "tokens", "output")]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        # It asks for an MCP tool by name, and with no input. Whenever a request's title is the
        # model's own words, they are taken from its input.
        is_named = call.tool_kind == "other" and call.raw_input == {}
        return is_named and call.title.startswith(f"{server}_")


def _use(message: dict[str, Any], is_own: bool) -> ModelUse:
    tokens = message["tokens"]
    return ModelUse(
        model=f"{message.get('providerID')}/{message.get('modelID')}",
        role="compaction" if message.get("summary") else "main" if is_own else "subagent",
        usage=counted(
            input_tokens=tokens.get("input"),
            cached_read_tokens=dig(tokens, "cache", "read"),
            cached_write_tokens=dig(tokens, "cache", "write"),
            output_tokens=tokens.get("output"),
            thought_tokens=tokens.get("reasoning"),
        ),
    )


class OpenCodeLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        # It also listens on a local port, which would take any user's commands.
        env = {_PASSWORD: secrets.token_urlsafe(), **_at_home(launch.env)}
        config = merged(folders.parse_json(env.get(_CONFIG, ""), _CONFIG), {"autoupdate": False})
        url = env.get(_URL)
        if url:
            model = setup.endpoint_model(env.get(_MODEL))
            endpoint = {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": url, "apiKey": f"{{env:{_KEY}}}"},
                "models": {model: {}},
            }
            config = merged(config, {"provider": {"endpoint": endpoint}})
            config |= dict.fromkeys(("model", "small_model"), f"endpoint/{model}")
            config["enabled_providers"] = ["endpoint"]
        if setup.folder.kept_out:
            env["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
        findings = setup.folder.findings
        if findings.skills:  # this list replaces the user's own
            paths = dict.fromkeys([*_skill_paths(findings.settings), *findings.skills])
            config = merged(config, {"skills": {"paths": list(paths)}})
        env["OPENCODE_PERMISSION"] = _asking_rules(findings, setup.allows_all)
        if not setup.allows_all:  # those rules come after its own, by which this mode only reads
            config = merged(config, {"agent": {"plan": {"permission": {"edit": "deny"}}}})
        return replace(launch, env=env | {_CONFIG: json.dumps(config)})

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
        config = folders.parse_json(env.get(_CONFIG, ""), _CONFIG)
        config["shell"] = tool_shell.wrapped_shell(_shell(env, settings), hidden, setup)
        yield replace(launch, env={**env, _CONFIG: json.dumps(config)})


class OpenCodeFolderRules(FolderRules):
    def judge(self, query: FolderQuery) -> Folder:
        return _judge(_at_home(query.env), query.cwd, query.trust)


class OpenCodeFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [_data(_at_home(env)) / "auth.json"]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home, findings = user_home(env), setup.folder.findings
        config = folders.home_of(env, "XDG_CONFIG_HOME", ".config") / "opencode"
        state = folders.home_of(env, "XDG_STATE_HOME", ".local/state") / "opencode"
        others = [home / ".opencode", *map(Path, filter(None, [env.get("OPENCODE_CONFIG_DIR")]))]
        borrowed = folders.paths_in(home, ".agents/skills .claude/CLAUDE.md .claude/skills")
        vendors = json.dumps([findings.settings.get(key) for key in ("model", "provider")])
        return AgentPaths(
            state=[_data(env), state],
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


class OpenCodeRouting(Routing):
    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        return model.removeprefix("endpoint/") or model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        ours = f"endpoint/{model}"
        return ours if ours in offered else super().offered_as(model, offered)


PROFILE = Profile(
    launch=OpenCodeLauncher(),
    folder=OpenCodeFolderRules(),
    footprint=OpenCodeFootprint(),
    output=OpenCodeObserver,
    routing=OpenCodeRouting(),
    package=Package(
        "opencode-ai",
        _VERSION,
        "opencode",
        node=18,
        scripts=False,
        binary="opencode-*-*/bin/opencode*",
    ),
    command=("opencode", "acp"),
    tested=(_VERSION, _VERSION),
    # Not the vendors' keys: it would offer, and may default to, each vendor whose key it finds.
    variables=(
        *(_KEY, _URL, _HOME, _MODEL, "OPENCODE_AUTH_CONTENT", "OPENCODE_CONFIG*"),
        *("OPENCODE_DISABLE_*", "OPENCODE_MODELS_*", "OPENCODE_PERMISSION", "OPENCODE_PURE"),
    ),
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=f"Run `opencode auth login`, set {_KEY}, or name a vendor's key in inherit_env.",
    asking_modes=("build",),
    token_counts="last_request",
    # The template of a command or a skill can run a shell command, and does not ask.
    commands={"compact": "turn", "init": "turn", "review": "turn", "*": "writes"},
    home_variable=_HOME,
    base_url_variable=_URL,
    key_variables=(_KEY,),
    endpoint_variables=(_URL,),
    unlisted_at_launch=True,
    depends_on_policy=True,
    reading_modes=("*",),  # Its modes are its agents, and our rules make each of them ask.
    keeps_cost_since=(),
)


def _shell(env: Mapping[str, str], settings: Mapping[str, Any]) -> str:
    """The shell that it would choose for its tool."""
    wanted = str(settings.get("shell") or env.get("SHELL") or "bash")
    if Path(wanted).name in ("fish", "nu"):
        wanted = "bash"
    path = env.get("PATH")
    return shutil.which(wanted, path=path) or shutil.which("bash", path=path) or "/bin/sh"


def _at_home(env: Mapping[str, str]) -> dict[str, str]:
    names = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME") if env.get(_HOME) else ()
    return {**env, **dict.fromkeys(names, env.get(_HOME, ""))}


def _data(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "XDG_DATA_HOME", ".local/share") / "opencode"


def _judge(env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
    home = user_home(env).resolve()
    places = folders.up_to_root(cwd)
    hidden = [place / ".opencode" for place in places if place != home]
    configs = folders.found([*places, *hidden], *_CONFIGS)
    plugins = folders.found((place.parent for place in hidden), *_PLUGINS)
    own = [folders.read_json(path) for path in configs]
    loaded = [directory for directory in hidden if not directory.is_symlink()]
    if trust == "all":
        return Folder(findings=replace(_findings(_users(env, home, own), []), directories=loaded))
    # It imports plugins even with OPENCODE_DISABLE_PROJECT_CONFIG or OPENCODE_PURE.
    plugins += [p for p, c in zip(configs, own, strict=True) if c.get("plugin") or c.get("plugins")]
    if plugins and trust == "none":
        raise folders.cannot_keep_out("opencode", plugins)
    root, users = folders.project_root(env, cwd), _users(env, home, [])
    # It reads the first kind of instruction file that it finds.
    kinds = (folders.found(places, name) for name in ("AGENTS.md", "CLAUDE.md", "CONTEXT.md"))
    instructions: list[Path] = next(filter(None, kinds), [])
    kept_out = configs + folders.found(hidden, *_EXTRAS)
    kept_out += [path for path in instructions if folders.leads_out(path, root)]
    if not kept_out:
        return Folder(findings=replace(_findings(users, []), directories=loaded))
    # The switch that keeps them out drops the instructions and the skills too.
    own = [c for p, c in zip(configs, own, strict=True) if not folders.leads_out(p, root)]
    directories = folders.found(hidden, "skill", "skills")
    directories += [cwd / path for settings in own for path in _skill_paths(settings)]
    paths = [path for directory in directories for path in _walk(directory, root)]
    unfit = [path for path in paths if not _is_plain(path, root)]
    skills = [path.parent for path in paths if path.name == "SKILL.md"]
    # It searches the whole of each directory that it is given.
    plain = [str(s) for s in skills if all(_is_plain(path, root) for path in _walk(s, root))]
    return Folder(
        kept_out=kept_out + unfit,
        instructions=folders.instructions_in(instructions, root),
        findings=replace(_findings(users, own), skills=plain),
    )


def _skill_paths(settings: Mapping[str, Any]) -> list[str]:
    paths = dig(settings, "skills", "paths")
    if not isinstance(paths, list):
        return []
    return [path for path in paths if isinstance(path, str) and "\0" not in path]


def _is_plain(path: Path, root: Path) -> bool:
    """Whether this part of a skill is the project's own, and runs nothing."""
    if not folders.is_project_file(path, root):
        return False
    if path.name != "SKILL.md":
        return True
    # In its settings, where the path would go, `{file:PATH}` stands for that file's content.
    return "{" not in str(path) and "!`" not in folders.text_of(path)


def _walk(top: Path, root: Path) -> Iterator[Path]:
    """It and all under it, through links as opencode goes, but never outside the project."""
    yield top
    seen = set()
    for parent, directories, files in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or not folders.is_project_file(Path(parent), root):
            directories.clear()
            continue
        seen.add(real)
        directories.sort()
        yield from (Path(parent, name) for name in [*directories, *sorted(files)])


def _findings(trusted: list[dict[str, Any]], kept_out: list[dict[str, Any]]) -> Findings:
    return Findings(reduce(merged, trusted), _rules(trusted), _rules(kept_out))


def _asking_rules(rules: Findings, allows_all: bool) -> str:
    """The value of OPENCODE_PERMISSION. Of the rules that match a call, the last one holds."""
    ordered: list[Rule] = []
    if not allows_all:
        ordered = [*_ASKING, *(rule for rule in rules.kept_out if rule[2] == "ask")]
    for tools, argument, action in rules.trusted:
        ordered.append((tools, argument, action))
        if not allows_all and (argument, action) == ("*", "allow"):  # as a mode that never asks
            ordered += [rule for rule in _ASKING if tools == "*" or tools[:3] == rule[0][:3]]
    ordered += [rule for rule in rules.kept_out if rule[2] == "deny"]
    if not allows_all:  # a sub-agent's questions never reach the client, so it waits for ever
        ordered.append(("task", "*", "deny"))
    # A key that its settings have too would keep its place there. More stars make it a new one.
    keyed: dict[str, dict[str, str]] = {}
    for tools, argument, action in ordered:
        key = f"{tools}**"
        while key in keyed and key != next(reversed(keyed)):
            key += "*"
        keyed.setdefault(key, {}).pop(argument, None)
        keyed[key][argument] = action
    return json.dumps(keyed)


def _users(env: Mapping[str, str], home: Path, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The user's settings, with the folder's `own` among them, weakest first."""
    directory = folders.home_of(env, "XDG_CONFIG_HOME", ".config") / "opencode"
    early = folders.found([directory], "config.json", *_CONFIGS)
    early += map(Path, filter(None, [env.get("OPENCODE_CONFIG")]))
    late = [home / ".opencode", *map(Path, filter(None, [env.get("OPENCODE_CONFIG_DIR")]))]
    content, permission = (
        folders.parse_json(env.get(name, ""), name)
        for name in ("OPENCODE_CONFIG_CONTENT", "OPENCODE_PERMISSION")
    )
    return [
        *map(folders.read_json, early),
        *own,
        *map(folders.read_json, folders.found(late, *_CONFIGS)),
        content,
        {"permission": permission},
    ]


def _rules(settings: Iterable[Mapping[str, Any]]) -> list[Rule]:
    stated: dict[str, Any] = {}
    for each in settings:
        switched = each["tools"] if isinstance(each.get("tools"), dict) else {}  # the older form
        off = ["edit" if n in ("write", "patch") else n for n, on in switched.items() if not on]
        stated = merged(stated, dict.fromkeys(off, "deny") | _by_glob(each.get("permission")))
    return [
        (tools, argument, action)
        for tools, rule in stated.items()
        for argument, action in _by_glob(rule).items()
        if action in ("allow", "ask", "deny")
    ]


def _by_glob(rule: object) -> dict[str, Any]:
    return rule if isinstance(rule, dict) else {"*": rule} if rule else {}
