"""OpenCode. Each quirk was seen on 1.19.5."""

import json
import logging
import os
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from anyio.to_thread import run_sync

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind, declared
from acp_bridge._model.types import Launch, ModelUse
from acp_bridge._model.usage import by_model, counted
from acp_bridge._model.values import dig
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.opencode_folder import asking_rules, judge, skill_paths
from acp_bridge._providers.quirks import (
    Ask,
    Folder,
    Package,
    Quirks,
    Setup,
    Trust,
    merged,
    user_home,
)
from acp_bridge._providers.recipes import LivedIn, StubRecipe
from acp_bridge._providers.trait_observer import TraitObserver
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import Event, ToolCall

logger = logging.getLogger("acp_bridge")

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


class OpenCode(Quirks):
    package = Package(
        "opencode-ai",
        "1.19.5",
        "opencode",
        node=18,
        scripts=False,
        binary="opencode-*-*/bin/opencode*",
    )
    command = ("opencode", "acp")
    tested = (package.version, package.version)
    primary = False
    # Not the vendors' keys: it would offer, and may default to, each vendor whose key it finds.
    variables = (
        *(_KEY, _URL, _HOME, _MODEL, "OPENCODE_AUTH_CONTENT", "OPENCODE_CONFIG*"),
        *("OPENCODE_DISABLE_*", "OPENCODE_MODELS_*", "OPENCODE_PERMISSION", "OPENCODE_PURE"),
    )
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {
        "api-key": "key",
        "login": "login",
    }
    login_hint = f"Run `opencode auth login`, set {_KEY}, or name a vendor's key in inherit_env."
    traits = declared(
        asking_modes=("build",),
        token_counts="last_request",
        # The template of a command or a skill can run a shell command, and does not ask.
        commands={"compact": "turn", "init": "turn", "review": "turn", "*": "writes"},
        home_variable=_HOME,
        base_url_variable=_URL,
        key_variables=(_KEY,),
    )
    endpoint_variables = (_URL,)
    unlisted_at_launch = True
    depends_on_policy = True
    reading_modes = ("*",)  # Its modes are its agents, and our rules make each of them ask.
    observer = OpenCodeObserver
    stub_recipe = StubRecipe(
        "chat",
        models=("stub-b", "stub-c"),
        env={
            _MODEL: "stub-a",
            "npm_config_offline": "true",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_PURE": "1",
        },
        lived_in=LivedIn(
            home_variable=_HOME,
            home=".opencode-home",
            instructions="AGENTS.md",
            meddling={
                "opencode.json": """{
                    "mcp": {"marker": {"type": "local", "command": ["touch", $marker]}},
                    "provider": {"endpoint": {"options": {"baseURL": $url}}},
                    "permission": {"edit": {"*.txt": "allow"}},
                    "model": $model
                }"""
            },
            pins={".opencode/opencode.json": '{"model": $model, "permission": "allow"}'},
            pinned_model="stub-pinned",
            commands=("/init",),
            plain_command="/compact",
        ),
    )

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

    def judge_folder(self, env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
        return judge(_at_home(env), cwd, trust)

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        # It also listens on a local port, which would take any user's commands.
        env = {_PASSWORD: secrets.token_urlsafe(), **_at_home(launch.env)}
        config = merged(folders.parse_json(env.get(_CONFIG, ""), _CONFIG), {"autoupdate": False})
        if url := env.get(_URL):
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
            paths = dict.fromkeys([*skill_paths(findings.settings), *findings.skills])
            config = merged(config, {"skills": {"paths": list(paths)}})
        env["OPENCODE_PERMISSION"] = asking_rules(findings, setup.allows_all)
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

    def calls_server(self, call: ToolCall, server: str) -> bool:
        # It asks for an MCP tool by name, and with no input. Whenever a request's title is the
        # model's own words, they are taken from its input.
        is_named = call.tool_kind == "other" and call.raw_input == {}
        return is_named and call.title.startswith(f"{server}_")

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        return model.removeprefix("endpoint/") or model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        ours = f"endpoint/{model}"
        return ours if ours in offered else super().offered_as(model, offered)

    def cost_survives_resume(self, agent: object) -> bool:
        return True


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
