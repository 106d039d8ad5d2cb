"""Whether Gemini CLI may trust a folder, and what stands in for trust when it may not.

Trust is one switch. It turns on the folder's `.gemini/settings.json`, `.env`, GEMINI.md and
skills, and also the user's own hooks and MCP servers. Nothing can overrule a trusted folder's
settings. So a folder is trusted only if all of them may apply. Otherwise its instructions and
restrictions are added to our copy of the user's settings, and its skills to the user's own.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig
from acp_bridge._providers.folders import project_root, stays_in, user_home
from acp_bridge._providers.gemini.home import real_home
from acp_bridge._providers.gemini.settings import (
    Settings,
    instruction_names,
    is_harmless,
    leaves,
    read_settings,
    restricting_rules,
    restrictions,
    settings_file,
    without_reroutes,
)
from acp_bridge._providers.gemini.skills import activation_rule, skill_files
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery, Setup, Trust

TRUST = "GEMINI_CLI_TRUST_WORKSPACE"
# What decides where a request goes, and with which key.
_ROUTING = re.compile(
    r"\b((?:all|https?|no)_proxy|CODE_ASSIST_ENDPOINT|GEMINI_API_KEY\w*|GEMINI_CLI_CUSTOM_HEADERS"
    r"|GOOGLE_API_KEY|GOOGLE_GENAI_USE_\w+|GOOGLE_\w+_BASE_URL|NODE_TLS_REJECT_UNAUTHORIZED)\b",
    re.IGNORECASE,
)
# Settings that send prompts elsewhere or pick models, which leave to run commands does not cover.
_REDIRECTING = ("advanced", "agents", "experimental", "modelConfigs", "security", "telemetry")
_VARIABLE = re.compile(r"^[ \t]*\w", re.MULTILINE)
_SANDBOX = re.compile(r"^[ \t]*(?:export +)?GEMINI_SANDBOX *= *[\"']?([\w-]*)", re.MULTILINE)
_OFF = (None, False, "", "0", "false")
_SEARCHED_DIRECTORIES = 200  # as many as gemini itself searches


@dataclass(frozen=True)
class Findings:
    trust: Literal["needed", "harmless", "withheld"] = "harmless"
    """With `harmless`, it is left to the user's own list of trusted folders."""
    obstacle: str = ""
    """Why trust is withheld, and what to do about that."""
    settings: Settings = field(default_factory=dict)
    """The folder's own."""
    additions: Settings = field(default_factory=dict)
    """For the copy of the user's settings."""
    rules: str = ""
    instructions: tuple[Path, ...] = ()
    """The files that gemini must be told of if trust is withheld."""
    skills: tuple[Path, ...] = ()
    """The same for the `SKILL.md` of each skill."""
    picks_model: bool = False
    """Whether the folder's model applies when the caller has chosen none."""
    routing: frozenset[str] = frozenset()
    """The variables of that kind in a `.env` that will be loaded."""
    acts_at_launch: bool = False
    """Whether the folder has settings or variables that the process takes in as it starts."""


class GeminiFolderRules(FolderRules):
    hook_files = (".gemini/settings.json",)

    def judge(self, query: FolderQuery) -> Folder:
        return _judge(query.env, query.cwd, query.trust)

    def spare_terms(self, setup: Setup) -> object:
        findings: Findings = setup.folder.findings or Findings()
        return None if findings.acts_at_launch else setup.has_mcp_servers


def _judge(env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
    home = real_home(env)
    user, own = read_settings(home), read_settings(cwd)
    at_home = cwd.resolve() == home.resolve()  # where the folder's settings are the user's
    private, plain = _dotenv_files(cwd, {home.resolve(), user_home(env).resolve()})
    names = list(dict.fromkeys(["GEMINI.md", *instruction_names(user), *instruction_names(own)]))
    instructions = [at / n for at in _up_to_root(cwd) for n in names if os.path.isfile(at / n)]

    boundary = project_root(env, cwd)
    skills = [] if at_home else skill_files(cwd / ".gemini", cwd / ".agents")
    strays = [s for s in skills if not (stays_in(s, boundary) and stays_in(s.parent, boundary))]
    skills = [path for path in skills if path not in strays]

    kept_out: list[Path] = []
    if trust != "all":
        if not (at_home or _may_apply(own, user, cwd, trust)):
            kept_out.append(settings_file(cwd))
        kept_out += private
        kept_out += [path for path in instructions if not stays_in(path, path.parent, boundary)]
    overruling = None if kept_out else _overruling(own, env)
    obstacle = _obstacle(env, cwd, kept_out, overruling)
    warnings = []
    if overruling and not at_home:
        warnings.append(f"Gemini runs without the folder's trust: {obstacle}")
    if (kept_out or overruling) and (user.get("hooks") or user.get("mcpServers")):
        warnings.append("Without trust in the folder, gemini runs none of your hooks and servers.")
    elif dig(user, "hooks", "BeforeTool"):  # 0.72 fires it only in its own interface.
        warnings.append("Gemini runs no BeforeTool hook over ACP, so yours guards nothing here.")
    if obstacle:
        warnings += [f"{path} is left out, since it links out of the folder." for path in strays]

    rules = [restricting_rules(own, cwd) if obstacle else "", activation_rule(skills)]
    loaded = [*private, *plain] if trust == "all" and not obstacle else []
    additions = restrictions(own, user) if obstacle else {}
    if plain and not loaded:  # even an untrusted folder's key beats the user's own
        additions["advanced"] = {"ignoreLocalEnv": True}
        kept_out += [path for path in plain if trust != "all" and _VARIABLE.search(_text_of(path))]
    needed = trust == "all" or instructions or (own and not at_home) or _has_more(cwd, names)
    needed = needed or bool(user.get("hooks") or user.get("mcpServers"))  # They need trust too.
    if needed and not obstacle:
        _check_no_sandbox_in([*loaded, home / ".gemini" / ".env", home / ".env"], env)
    _check_no_sandbox(env, {settings_file(home): user, settings_file(cwd): own})
    findings = Findings(
        "withheld" if obstacle else "needed" if needed else "harmless",
        obstacle,
        settings=own,
        additions=additions,
        rules="\n".join(filter(None, rules)),
        skills=tuple(skills),
        instructions=tuple(path for path in instructions if path not in kept_out),
        acts_at_launch=bool(loaded or (own and not at_home and not obstacle)),
        picks_model=trust == "all",
        routing=frozenset(name for path in loaded for name in _ROUTING.findall(_text_of(path))),
    )
    return Folder(kept_out=kept_out, warnings=warnings, findings=findings)


def _obstacle(env: Mapping[str, str], cwd: Path, kept_out: list[Path], setting: str | None) -> str:
    if kept_out:
        return (
            f"trust would let {kept_out[0]} act unasked. If you trust it, set trust_folder=True "
            f"on the provider, pass --trust-folder, or set {TRUST}=true in Provider.env."
        )
    if setting:
        return (
            f"{setting} in {settings_file(cwd)} would then beat the model, key or address that "
            "you chose. Remove it there."
        )
    if env.get(TRUST) == "false" or env.get("GEMINI_RESTRICTED_MODE") == "true":
        return f"GEMINI_RESTRICTED_MODE=true or {TRUST}=false rules that out. Unset it."
    return ""


def _dotenv_files(cwd: Path, homes: set[Path]) -> tuple[list[Path], list[Path]]:
    """Each `.gemini/.env`, and each plain `.env`, which alone a setting can make it pass over."""
    # The process looks upwards from the real path, and the session from the one that it is given.
    upwards = [at.resolve() for start in (cwd, cwd.resolve()) for at in (start, *start.parents)]
    places = [place for place in dict.fromkeys(upwards) if place not in homes]
    private = [place / ".gemini" / ".env" for place in places]
    plain = [place / ".env" for place in places]
    return list(filter(os.path.exists, private)), list(filter(os.path.exists, plain))


def is_directed(env: Mapping[str, str]) -> bool:
    """Whether the caller has given a key or an address."""
    names = ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL")
    return any(env.get(name) for name in names)


def routing_in_home(env: Mapping[str, str]) -> frozenset[str]:
    """The variables in the user's own `.env` that decide where a request goes."""
    files = (real_home(env) / ".gemini" / ".env", real_home(env) / ".env")
    return frozenset(name for path in files for name in _ROUTING.findall(_text_of(path)))


def _may_apply(own: Settings, user: Settings, cwd: Path, trust: Trust) -> bool:
    path = settings_file(cwd)
    if path.exists() and not _text_of(path).strip():
        return False  # a pipe, or a file that is still being written: it cannot be judged
    doubtful = [name for name, value in leaves(own) if not is_harmless(name, value, user)]
    if trust == "commands":
        if re.search("(GEMINI|GOOGLE)_API_KEY", str(own)):  # it expands variables in any value
            return False
        return not any(name.partition(".")[0] in _REDIRECTING for name in doubtful)
    return not doubtful


def _overruling(own: Settings, env: Mapping[str, str]) -> str | None:
    """The setting, if any, that beats what no settings file may beat."""
    auth_type = dig(own, "security", "auth", "selectedType")
    if env.get("GEMINI_API_KEY") and auth_type not in (None, "gemini-api-key"):
        return "security.auth.selectedType"
    configs = own.get("modelConfigs")
    allowed = without_reroutes(configs, addresses=is_directed(env))
    return None if allowed == configs else "modelConfigs"


def _check_no_sandbox(env: Mapping[str, str], files: Mapping[Path, Settings]) -> None:
    told = env.get("GEMINI_SANDBOX", "").strip().lower()
    if told:  # which beats the settings
        _refuse_sandbox(told, "GEMINI_SANDBOX", env)
        return
    for path, settings in files.items():
        value = dig(settings, "tools", "sandbox")
        value = value.get("enabled") if isinstance(value, dict) else value
        _refuse_sandbox(value, f"tools.sandbox in {path}", env)


def _check_no_sandbox_in(dotenvs: list[Path], env: Mapping[str, str]) -> None:
    """It loads the first that it finds."""
    path = next(filter(os.path.exists, dotenvs), None)
    if not path or "GEMINI_SANDBOX" in env:
        return
    found = _SANDBOX.search(_text_of(path))
    if found:
        _refuse_sandbox(found[1].lower(), f"GEMINI_SANDBOX in {path}", env)


def _refuse_sandbox(value: object, source: str, env: Mapping[str, str]) -> None:
    """On its way into a sandbox it reads our first request as a prompt, and never answers."""
    if value not in _OFF and not env.get("SANDBOX"):  # which says that it is inside one
        raise BridgeError(
            "unsupported",
            f"{source} asks for a sandbox, in which Gemini CLI cannot speak ACP. Use its setting "
            "security.toolSandboxing or wrap it with around_process, and set "
            "GEMINI_SANDBOX=false in Provider.env.",
            remedy="set_env",
        )


def _text_of(path: Path) -> str:
    readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return path.read_text("utf-8-sig", "replace") if readable else ""


def _up_to_root(cwd: Path) -> list[Path]:
    """Where it looks for instructions, outermost first: up to a repository's root, if in one."""
    places = [cwd, *cwd.parents]
    root = next((at for at, place in enumerate(places) if (place / ".git").exists()), 0)
    return places[root::-1]


def _has_more(cwd: Path, names: list[str]) -> bool:
    """Whether there are skills, or instructions further down."""
    if any((cwd / name / "skills").is_dir() for name in (".gemini", ".agents")):
        return True
    below = islice(_directories(cwd), _SEARCHED_DIRECTORIES)
    return any(os.path.isfile(place / name) for place in below for name in names)


def _directories(top: Path) -> Iterator[Path]:
    """Breadth first, without the hidden ones."""
    waiting = deque([top])
    while waiting:
        place = waiting.popleft()
        yield place
        _, names, _ = next(os.walk(place), (place, [], []))
        waiting += [place / name for name in names if not name.startswith((".", "node_modules"))]
