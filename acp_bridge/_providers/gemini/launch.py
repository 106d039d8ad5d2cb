"""Starting Gemini CLI, and the files that it needs in the sandbox."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.folders import is_on, json_files, merged, paths_in, text_of
from acp_bridge._providers.gemini.files import rescue_first_prompt
from acp_bridge._providers.gemini.folder import TRUST, Findings, is_directed, routing_in_home
from acp_bridge._providers.gemini.home import (
    build_overlay,
    disarm,
    overlay_path,
    real_home,
    return_logins,
)
from acp_bridge._providers.gemini.output import DEBUG_LOG
from acp_bridge._providers.gemini.settings import (
    Settings,
    read_settings,
    settings_file,
    strings,
    without_reroutes,
)
from acp_bridge._providers.gemini.skills import lay_skills, skill_links
from acp_bridge._providers.logins import login_is_withheld, withholding_login
from acp_bridge._providers.parts import Footprint, Launcher
from acp_bridge._providers.setup import Setup
from acp_bridge._providers.tool_shell import cloud_credentials
from acp_bridge._sandbox.paths import AgentPaths

_AUTH_TYPES = {"api-key": "gemini-api-key", "login": "oauth-personal"}
_SECRETS = "GEMINI_API_KEY GOOGLE_API_KEY GOOGLE_CLOUD_ACCESS_TOKEN GEMINI_CLI_CUSTOM_HEADERS"
_SETTINGS = ".env GEMINI.md agents commands extensions policies settings.json skills"
_RULES = "folder-rules.toml"
# Only this switch makes it read its chains of fallbacks from the settings. Those for `auto` stay.
_NO_FALLBACK = {
    "experimental": {"dynamicModelConfiguration": True},
    "modelConfigs": {"modelChains": {"default": [], "lite": [], "preview": []}},
}


class GeminiLauncher(Launcher):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        findings: Findings = setup.folder.findings or Findings()
        user = read_settings(real_home(launch.env))
        if _would_send_login(launch.env, setup, findings, user):
            launch = withholding_login(launch)
        env = {"NO_BROWSER": "true", **launch.env}
        if setup.base_url:  # each auth type has its own variable, and settings may pick the type
            env |= dict.fromkeys(("GOOGLE_VERTEX_BASE_URL", "CODE_ASSIST_ENDPOINT"), setup.base_url)
        auth_type = _auth_type(launch, setup)
        theirs = dig(findings.settings, "security", "auth", "selectedType")
        if auth_type and theirs not in (None, auth_type) and findings.trust != "withheld":
            obstacle = (
                f"security.auth.selectedType in {settings_file(Path(launch.cwd))} would then beat "
                "the key or auth_method that you gave. Remove it there."
            )
            if setup.trust == "all":
                raise BridgeError("unsupported", f"Gemini cannot trust the folder: {obstacle}")
            findings = replace(findings, trust="withheld", obstacle=obstacle)  # it is the home
        env["GEMINI_CLI_HOME"] = str(_make_home(launch, setup, findings, user))
        command = launch.command
        if setup.node and "GEMINI_CLI_NO_RELAUNCH" not in env:
            # Its relaunch doubles the start-up only to raise the heap limit: do that directly.
            command = [setup.node, *_heap_limit(user), *command]
            env["GEMINI_CLI_NO_RELAUNCH"] = "true"
        return replace(launch, command=command, env=env | _trust(env, setup, findings, user))

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        env, home = dict(launch.env), Path(launch.env.get("GEMINI_CLI_HOME", ""))
        if not (home / "real").is_symlink():  # `around_process` runs it somewhere else
            yield launch
            return
        with ExitStack() as stack:
            stack.callback(return_logins, home)
            own = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home)))
            # Its own redaction would also take every other token from the tools.
            theirs = f". {shlex.quote(env['BASH_ENV'])}\n" if env.get("BASH_ENV") else ""
            hidden = " ".join([_SECRETS, *cloud_credentials(env, setup)])
            (own / "bash-env").write_text(f"{theirs}unset {hidden}\n", "utf-8")
            env["BASH_ENV"] = str(own / "bash-env")
            if setup.has_mcp_servers:  # it tells of one that fails nowhere else
                env.setdefault(DEBUG_LOG, str(own / "debug.log"))
            yield replace(launch, env=env)

    def temporary_paths(self, launch: Launch, setup: Setup) -> Sequence[str]:
        home, own = (
            launch.env.get("GEMINI_CLI_HOME", ""),
            Path(launch.env.get("BASH_ENV", "")).parent,
        )
        return [str(own)] if Path(home, "real").is_symlink() and own.parent == Path(home) else []

    def starts_mcp_servers(self, launch: Launch) -> bool:
        return launch.env.get(TRUST) != "false"

    def resumes_whole(self, launch: Launch, session_id: str) -> bool:
        try:
            rescue_first_prompt(real_home(launch.env), session_id)
        except OSError:
            return False
        return True


class GeminiFootprint(Footprint):
    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [real_home(env) / ".gemini" / "oauth_creds.json"]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        real, overlay = real_home(env), Path(env["GEMINI_CLI_HOME"])
        own, copy = real / ".gemini", settings_file(overlay)
        parsed = json_files(settings_file(real))
        auth_type = dig(read_settings(overlay), "security", "auth", "selectedType")
        stores_key = auth_type == "gemini-api-key" and not env.get("GEMINI_API_KEY")
        # It writes to these through the overlay's links, if the user has them.
        linked = [path for path in paths_in(own, "history oauth_creds.json") if path.exists()]
        # Many programs keep secrets in that file, so it is shown only if it has gemini's.
        dotenv = [real / ".env"] if re.search("GEMINI_|GOOGLE_", text_of(real / ".env")) else []
        log = Path(env.get(DEBUG_LOG, ""))
        logs = [log.parent] if log.is_relative_to(overlay) else []
        return AgentPaths(
            state=[own / "tmp", copy.parent, *linked, *logs],
            settings=[copy, real / ".agents", *paths_in(own, _SETTINGS), *dotenv],
            parsed=parsed,
            scratch=[own / "tmp" / "bin"],
            read=[own, overlay],
            clouds=["google"] if auth_type in ("vertex-ai", "compute-default-credentials") else [],
            login_is_in_keyring=stores_key or is_on(env.get("GEMINI_FORCE_ENCRYPTED_FILE_STORAGE")),
        )


def _would_send_login(
    env: Mapping[str, str], setup: Setup, findings: Findings, user: Settings
) -> bool:
    """Whether the auth type in its settings would take stored credentials to the caller's URL."""
    own = {} if findings.trust == "withheld" else findings.settings
    selected = dig(merged(user, own), "security", "auth", "selectedType")
    keys = routing_in_home(env) | {name for name, value in env.items() if value}
    if selected == "gemini-api-key":  # without a key, it takes the one in its keychain
        return "GOOGLE_GEMINI_BASE_URL" in setup.given and "GEMINI_API_KEY" not in keys
    if selected == "vertex-ai" and "GOOGLE_API_KEY" in keys:
        return False
    return bool(setup.base_url)  # the other types read variables that only `base_url` sets


def _auth_type(launch: Launch, setup: Setup) -> str | None:
    """Left to itself it takes a base URL to mean a gateway, and demands a login on load."""
    method = setup.auth_method or ("api-key" if launch.env.get("GEMINI_API_KEY") else None)
    if method is None and login_is_withheld(launch.env):
        return "gateway"  # the one type that needs no key, and never looks for a login
    return method and _AUTH_TYPES.get(method, method)


def _make_home(launch: Launch, setup: Setup, findings: Findings, user: Settings) -> Path:
    # A start deletes the sessions that other processes in this directory have yet to prompt.
    changes = merged(findings.additions, {"general": {"sessionRetention": {"enabled": False}}})
    if not setup.behind_gateway:
        changes = merged(changes, _NO_FALLBACK)
    auth_type = _auth_type(launch, setup)
    if auth_type:
        changes = merged(changes, {"security": {"auth": {"selectedType": auth_type}}})
    if findings.trust == "withheld":  # 0.47 has no variable for that
        changes = merged(changes, {"security": {"folderTrust": {"enabled": True}}})
        changes["ide"] = {"enabled": False}
    if setup.additional_dirs:
        directories = [*strings(dig(user, "context", "includeDirectories")), *setup.additional_dirs]
        changes = merged(changes, {"context": {"includeDirectories": directories}})
    real, directed = real_home(launch.env), is_directed(launch.env)
    files = [str(path) for path in findings.instructions if findings.trust == "withheld"]
    skills = skill_links(findings.skills, real) if findings.trust == "withheld" else {}
    contents = [changes, directed, findings.rules, files, *map(str, skills.items())]
    if setup.to_be_confined:  # It can write in its home, which must be no other's.
        contents.append("confined")
    home = overlay_path(real, contents, setup.cache_dir)
    if setup.to_be_confined:
        disarm(home, real)
    lay_skills(home, skills)
    if files:  # it looks for each name in its home too, and follows the imports from there
        names = [os.path.relpath(path, home / ".gemini") for path in files]
        names = [*strings(dig(user, "context", "fileName") or "GEMINI.md"), *names]
        changes = merged(changes, {"context": {"fileName": names}})
    policies = strings(user.get("policyPaths")) or [str(real / ".gemini" / "policies")]
    if findings.rules:
        changes["policyPaths"] = [*policies, str(home / _RULES)]
    elif setup.to_be_confined:  # Another gemini could write rules into this home at any moment.
        changes["policyPaths"] = policies
    settings = merged(user, changes)
    if "modelConfigs" in user:
        settings["modelConfigs"] = without_reroutes(settings["modelConfigs"], addresses=directed)
    build_overlay(home, real, settings, {_RULES: findings.rules} if findings.rules else {})
    return home


def _trust(
    env: Mapping[str, str], setup: Setup, findings: Findings, user: Settings
) -> dict[str, str]:
    """The variables that give or withhold trust, and that a trusted folder must not set."""
    if findings.trust == "withheld":
        if setup.needs_mcp_servers:
            message = f"Gemini starts MCP servers only in a trusted folder, and {findings.obstacle}"
            raise BridgeError("unsupported", message)
        no_list = os.path.join(env["GEMINI_CLI_HOME"], "no-trusted-folders.json")
        return {TRUST: "false", "GEMINI_CLI_TRUSTED_FOLDERS_PATH": no_list}
    if findings.trust == "harmless" and not setup.has_mcp_servers:
        return {}
    # A `.env` sets only what is unset.
    taken = {name: "" for name in findings.routing if name not in env and is_directed(env)}
    if not findings.picks_model and dig(findings.settings, "model", "name"):
        taken["GEMINI_MODEL"] = env.get("GEMINI_MODEL") or str(dig(user, "model", "name") or "auto")
    return {**taken, TRUST: "true"}


def _heap_limit(user: Settings) -> list[str]:
    """Node's arguments for the limit that gemini would give itself: half of the memory."""
    import psutil

    if dig(user, "advanced", "autoConfigureMemory") is False:
        return []
    return [f"--max-old-space-size={psutil.virtual_memory().total // 2 // 2**20}"]
