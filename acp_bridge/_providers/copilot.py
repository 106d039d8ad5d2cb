"""GitHub Copilot CLI. Each quirk was seen on 1.0.102."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch
from acp_bridge._providers import folders, tool_shell
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.observer import TraitObserver
from acp_bridge._providers.parts import FolderRules, Footprint, Launcher
from acp_bridge._providers.profile import Package, Profile
from acp_bridge._providers.setup import TOOL_SERVER, Folder, FolderQuery, Setup
from acp_bridge._sandbox.paths import AgentPaths

_VERSION = "1.0.102"
_URL = "COPILOT_PROVIDER_BASE_URL"
_KEYS = ("COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN")
_TOKENS = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")
_SETTINGS = (".github/copilot/settings*.json", ".claude/settings*.json")
# It loads these only in a folder on its own list. Hooks run in any folder.
_IF_TRUSTED = (".mcp.json", ".github/mcp.json", ".github/lsp.json", ".github/extensions/*")
_OWN_SETTINGS = (
    "agents copilot-instructions.md extensions hooks installed-plugins instructions lsp-config.json"
    " mcp-config.json permissions-config.json pkg providers.json settings.json skills"
)
_COMMANDS: dict[CommandKind, str] = {
    "local": "context env list-dirs usage",
    "turn": "autopilot blame compact fleet init model plan research review security-review",
    # These change its settings, lift its questions, leave the folder or publish the session.
    "forbidden": "add-dir after allow-all cd chronicle cwd every mcp memory permissions plugin "
    "remote rename reset-allowed-tools sandbox session share skills subconscious yolo",
}


class CopilotLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        env = {"COPILOT_AUTO_UPDATE": "false", **launch.env}
        if any(env.get(name) for name in _KEYS):
            env.pop("COPILOT_PROVIDER_API_KEY_COMMAND", None)  # its output would beat the key
        if env.get(_URL):  # it does not start without a model
            env["COPILOT_MODEL"] = setup.endpoint_model(env.get("COPILOT_MODEL"))
        if setup.model:  # these would be sent in its place
            env.pop("COPILOT_PROVIDER_WIRE_MODEL", None)
            env.pop("COPILOT_PROVIDER_MODEL_ID", None)
        return replace(launch, env=env)

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        # It keeps its own variables from its tools, but not those that it shares with `gh`.
        env = dict(launch.env)
        tokens = [env[name] for name in _TOKENS if env.get(name)]
        # It does not accept classic personal access tokens.
        usable = [token for token in tokens if not token.startswith("ghp_")]
        for name in tool_shell.to_hide(_TOKENS[1:], setup):
            env.pop(name, None)
        if usable:
            env[_TOKENS[0]] = usable[0]
        command = list(launch.command)
        hidden = tool_shell.cloud_credentials(env, setup)
        if hidden:
            command.append(f"--secret-env-vars={','.join(hidden)}")
        if setup.has_mcp_servers:
            # Its questions do not say whose tool is meant, so our tool server asks in its place.
            command.append(f"--allow-tool={TOOL_SERVER}")
        yield replace(launch, command=command, env=env)


class CopilotFolderRules(FolderRules):
    hook_files = (".github/hooks/**/*.json", *_SETTINGS)

    def judge(self, query: FolderQuery) -> Folder:
        env, cwd, trust = query.env, query.cwd, query.trust
        home = user_home(env).resolve()
        places = folders.up_to_root(cwd) if folders.in_repository(cwd) else [cwd.resolve()]
        places = [place for place in places if place != home]
        settings = folders.found(places, *_SETTINGS)
        hooks = folders.found(places, ".github/hooks/**/*.json")
        hooks = [path for path in hooks if not folders.is_blank(path)]
        hooks += [path for path in settings if _has_hooks(path)]
        others = folders.found(places, *_IF_TRUSTED)
        listed = folders.read_json(_config(env)).get("trustedFolders") or ()
        if any(cwd.resolve().is_relative_to(Path(str(path)).resolve()) for path in listed):
            hooks += [path for path in others if not folders.is_blank(path)]
            others = []
        if trust == "none" and hooks:
            raise folders.cannot_keep_out("copilot", hooks)
        if trust == "all":
            return Folder(warnings=folders.needs_own_trust("copilot", others))
        return Folder(kept_out=others)


class CopilotFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        config = _config(env)  # it lists the logins, whose tokens are in the system's keyring
        return [config] if "loggedInUsers" in folders.text_of(config) else []

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        config = _config(env)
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
            stand_ins={config: '{"firstLaunchAt": "2026-01-01T00:00:00.000Z"}'},
            cache_variables=["COPILOT_PKG_CACHE_HOME"] if "COPILOT_PKG_CACHE_HOME" in env else [],
            login_is_in_keyring=has_login and not any(map(env.get, (*_TOKENS, _URL))),
        )


PROFILE = Profile(
    launch=CopilotLauncher(),
    folder=CopilotFolderRules(),
    footprint=CopilotFootprint(),
    output=TraitObserver,
    package=Package(
        "@github/copilot",
        _VERSION,
        "copilot",
        node=18,
        scripts=False,
        binary="@github/copilot-*/copilot*",
    ),
    command=("copilot", "--acp"),
    tested=(_VERSION, _VERSION),
    # Not COPILOT_ALLOW_ALL: with it, nothing asks although `allow_all` reads off.
    variables=(
        *("COPILOT_GH_HOST", "COPILOT_HOME", "COPILOT_MODEL", "COPILOT_OFFLINE", "GH_HOST"),
        *("COPILOT_PROVIDER_*", *_TOKENS),
    ),
    login_variables=_TOKENS,
    auth_methods={"api-key": "key", "login": "login"},
    login_hint=f"Run `copilot login`, or set {_TOKENS[0]}. With a base_url, set {_KEYS[0]}.",
    asking_modes=("https://agentclientprotocol.com/protocol/session-modes#agent",),
    asking_options={"allow_all": "off"},
    token_counts="process",
    error_prefix="Error: ",
    notice_prefixes=("Info: ", "Warning: "),
    takes_any_model=True,  # with a base URL
    commands={name: kind for kind, names in _COMMANDS.items() for name in names.split()},
    home_variable="COPILOT_HOME",
    base_url_variable=_URL,
    key_variables=_KEYS,
    reading_modes=("*#plan",),
)


def _has_hooks(settings: Path) -> bool:
    return folders.has_content(folders.read_json(settings).get("hooks"))


def _config(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "COPILOT_HOME", ".copilot") / "config.json"
