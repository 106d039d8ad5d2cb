"""Kimi Code. Each quirk was seen on 2.1.0."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch, ModelUse
from acp_bridge._model.usage import Role, by_model, counted
from acp_bridge._model.values import dig
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.observer import Ask, TraitObserver
from acp_bridge._providers.parts import FolderRules, Footprint, Launcher
from acp_bridge._providers.profile import Package, Profile
from acp_bridge._providers.routing import Routing
from acp_bridge._providers.setup import Folder, FolderQuery, Setup, Trust
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import Event, ToolCall

_VERSION = "2.1.0"
_URL, _KEY = "KIMI_MODEL_BASE_URL", "KIMI_MODEL_API_KEY"
_FROM_VARIABLES = "__kimi_env_model__"  # its id for the model that KIMI_MODEL_NAME names
_LOG_SECONDS, _POLL_SECONDS = 2, 0.01
_COMMANDS: dict[CommandKind, str] = {"local": "help mcp status tasks usage", "turn": "compact"}
_SETTINGS = (
    "AGENTS.md SYSTEM.md agents bin config.toml mcp.json plugins skills tui.toml updates "
    "workspace-trust"
)
_CREDENTIALS = (
    *(_KEY, "KIMI_API_KEY", "KIMI_CODE_CUSTOM_HEADERS", "KIMI_CODE_PASSWORD"),
    *("KIMI_REGISTRY_API_KEY", "KIMI_WEB_FETCH_API_KEY", "KIMI_WEB_SEARCH_API_KEY"),
    *("ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "OPENAI_API_KEY", "VERTEXAI_API_KEY"),
)
_KEY_IN_CONFIG = re.compile(r"""api_key_env["']?\s*=\s*["'](\w+)""")


class KimiObserver(TraitObserver):
    """It tells of failures, models and tokens only in its session's logs, one for each agent."""

    _began = 0.0
    _uses: Sequence[ModelUse] = ()
    offsets: Mapping[Path, int] = {}
    """The lasting observer's: how far each log has been read."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._began = int(time.time() * 1000)

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        events = await super().conclude(reply, chosen, ask)
        records = await self._records() if self.command != "local" else []
        uses, model = [], {}
        for role, record in records:
            if record.get("type") == "llm.request":
                model[role] = record.get("model")
                if role == "main" and record.get("kind") == "loop":
                    self.saw_model(model[role])
            elif record.get("type") == "usage.record":
                usage = counted(
                    input_tokens=dig(record, "usage", "inputOther"),
                    cached_read_tokens=dig(record, "usage", "inputCacheRead"),
                    cached_write_tokens=dig(record, "usage", "inputCacheCreation"),
                    output_tokens=dig(record, "usage", "output"),
                )
                uses.append(ModelUse(model=model.get(role), role=role, usage=usage))
            elif _ends_turn(role, record) and record.get("error"):
                failure = record["error"]
                status = dig(failure, "details", "statusCode")
                self.error = {"code": status, "message": dig(failure, "message")}
        self._uses = by_model(uses)
        return events

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        return list(self._uses)

    async def _records(self) -> list[tuple[Role, dict[str, Any]]]:
        """The turn's. It writes the last of them just after its reply, and gives no sign."""
        records: list[tuple[Role, dict[str, Any]]] = []
        with anyio.move_on_after(_LOG_SECONDS):
            while (more := await run_sync(self._read_on)) is not None:
                records += more
                if self.command != "none" or any(_ends_turn(*each) for each in more):
                    break
                await anyio.sleep(_POLL_SECONDS)
        return records

    def _read_on(self) -> list[tuple[Role, dict[str, Any]]] | None:
        """None if there is no log here to read."""
        lasting, records = self.lasting, list[tuple[Role, dict[str, Any]]]()
        sessions = (_home(lasting.launch.env) / "sessions").glob("*")
        logs = folders.found((s / lasting.session_id for s in sessions), "agents/*/wire.jsonl")
        try:
            for log in logs:
                with log.open("rb") as file:
                    start = file.seek(lasting.offsets.get(log, 0))
                    whole, newline, _ = file.read().rpartition(b"\n")
                lasting.offsets = {**lasting.offsets, log: start + len(whole + newline)}
                role: Role = "main" if log.parent.name == "main" else "subagent"
                written = map(json.loads, whole.splitlines())
                records += [(role, r) for r in written if (dig(r, "time") or 0) >= self._began]
        except (OSError, ValueError):
            return None
        return records if logs else None

    def calls_server(self, call: ToolCall, server: str) -> bool:
        # A permission request has the tool's name for its title, and never the model's words.
        return call.tool_kind == "other" and call.title.startswith(f"mcp__{server}__")


def _ends_turn(role: Role, record: dict[str, Any]) -> bool:
    return role == "main" and record.get("type") == "turn.ended"


class KimiLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        env = {"KIMI_CODE_NO_AUTO_UPDATE": "1", **launch.env}
        if env.get(_URL):
            env.setdefault("KIMI_MODEL_PROVIDER_TYPE", "openai")
            if not env.get(_KEY) and setup.auth_method != "api-key":
                env[_KEY] = "none"  # with no key it ignores the address, and uses its login
        if env.get(_KEY):
            setup = replace(setup, model=None) if setup.model == _FROM_VARIABLES else setup
            env["KIMI_MODEL_NAME"] = setup.endpoint_model(env.get("KIMI_MODEL_NAME"))
        else:  # it does not start with a name and no key
            env.pop("KIMI_MODEL_NAME", None)
        return replace(launch, env=env)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        named = _KEY_IN_CONFIG.findall(folders.text_of(_home(launch.env) / "config.toml"))
        yield tool_shell.hiding_from_bash(launch, setup, [*_CREDENTIALS, *named])


class KimiFolderRules(FolderRules):
    def judge(self, query: FolderQuery) -> Folder:
        env, cwd, trust = query.env, query.cwd, query.trust
        if not folders.in_repository(cwd):
            return self._judge_servers(env, cwd, cwd, trust)
        # In a repository `default` edits unasked, whatever its permission rules say.
        judged = self._judge_servers(env, folders.up_to_root(cwd)[0], cwd, trust)
        return replace(judged, careful_mode="plan")

    def _judge_servers(self, env: Mapping[str, str], root: Path, cwd: Path, trust: Trust) -> Folder:
        servers = folders.found([root], ".mcp.json") + folders.found([cwd], ".kimi-code/mcp.json")
        servers = [path for path in servers if path.parent != _home(env)]
        digest = hashlib.sha256(bytes(cwd.resolve())).hexdigest()[:12]
        if not folders.found([_home(env)], f"workspace-trust/*_{digest}*"):
            if trust == "all":
                return Folder(warnings=folders.needs_own_trust("kimi", servers))
            return Folder(kept_out=servers)
        servers = [path for path in servers if not folders.is_blank(path)]
        if servers and trust == "none":
            raise folders.cannot_keep_out("kimi", servers)
        return Folder()


class KimiFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        config = _home(env) / "config.toml"
        logins = folders.found([_home(env)], "credentials/*.json")
        return [*logins, config] if "api_key" in folders.text_of(config) else logins

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home = _home(env)
        config = home / "config.toml"
        return AgentPaths(
            state=[home],  # It renames files at the top.
            settings=[*folders.paths_in(home, _SETTINGS), user_home(env) / ".agents"],
            parsed={config: folders.read_toml(config), **folders.json_files(home / "mcp.json")},
        )


class KimiRouting(Routing):
    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        # Only a launch changes what that id stands for. A listed model would go to the address
        # in the user's settings.
        return None if _FROM_VARIABLES in offered else super().offered_as(model, offered)

    def same_model(self, chosen: str, ran: str) -> bool:
        return _FROM_VARIABLES in (chosen, ran) or super().same_model(chosen, ran)


PROFILE = Profile(
    launch=KimiLauncher(),
    folder=KimiFolderRules(),
    footprint=KimiFootprint(),
    output=KimiObserver,
    routing=KimiRouting(),
    package=Package("@moonshot-ai/kimi-code", _VERSION, "kimi", node=22, scripts=False),
    command=("kimi", "acp"),
    tested=(_VERSION, _VERSION),
    variables=("KIMI_*",),
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=f"Run `kimi login`, or set {_KEY} and choose a model.",
    asking_modes=("default",),
    empty_turn_fails=True,  # all that is left to go by where its logs are out of reach
    commands={name: kind for kind, names in _COMMANDS.items() for name in names.split()},
    home_variable="KIMI_CODE_HOME",
    base_url_variable=_URL,
    key_variables=(_KEY,),
    endpoint_variables=(_URL, _KEY),
    unlisted_at_launch=True,
    already_set="Already in plan mode",
    misreports_mode=True,  # as `default`, whatever default_permission_mode says
    depends_on_policy=True,
)


def _home(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "KIMI_CODE_HOME", ".kimi-code")
