"""One `.codex` directory of a project, sorted by what its files would do."""

import ast
import json
import re
import tomllib
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acp_bridge._providers.codex.config import Config, table
from acp_bridge._providers.folders import stays_in

# Settings that run nothing, approve nothing and redirect nothing.
_HARMLESS = re.compile(
    r"\$schema|compact_prompt|(developer_)?instructions|file_opener|hide_agent_reasoning|model"
    r"|model_(auto_compact_token_limit|context_window|supports_reasoning_summaries|verbosity)"
    r"|(model|plan_mode)_reasoning_\w+|personality|project_doc_max_bytes|review_model|service_tier"
    r"|show_raw_agent_reasoning|tool_output_token_limit|tools|tui|web_search"
    r"|background_terminal_max_timeout|check_for_update_on_startup|disable_paste_burst|notice"
    r"|suppress_unstable_features_warning"
    # Repositories often have these, and codex reads none of them at the top of a file.
    r"|disable_response_storage|network_access|persistent_instructions"
)
# Settings that a launch overrides one by one, or that codex never takes from a project.
_OUTVOTED = re.compile(
    r"approval_policy|approvals_reviewer|hooks|mcp_servers|sandbox_mode|sandbox_workspace_write"
    r"|(chatgpt|openai)_base_url|model_providers?|notify|otel|profiles?"
)
_ASKING = {
    "allow_login_shell": (False,),
    "analytics": ({"enabled": False},),
    "feedback": ({"enabled": False},),
    "approval_policy": ("on-request", "untrusted"),
    "approvals_reviewer": ("user",),
    "sandbox_mode": ("read-only",),
}
_ROLE_LABELS = ("name", "description", "nickname_candidates")
_ROLES = "agents/**/*.toml"
_FILE_NAME = re.compile(r"[\w.-]+")
_RULES = ("prefix_rule", "network_rule")
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Layer:
    directory: Path
    """The one that holds `.codex`."""
    config: Config
    outvoted: list[Path]
    """Files whose effect can be undone while the layer is loaded."""
    granting: list[Path]
    """Files that may run or approve something, unless the whole layer stays unloaded."""
    restricting: list[Path]
    """Files whose restrictions hold only while the layer is loaded."""
    bounds: tuple[Path, ...]
    """The directories out of which its links and the files that it names may not lead."""

    @classmethod
    def read(cls, directory: Path, root: Path) -> "Layer":
        bounds = (directory, root)
        folder = directory / ".codex"
        file = folder / "config.toml"
        config = _settings(file) if file.exists() else {}
        active = _active(config or {}, folder, bounds)
        outvoted = [file] if active else []
        outvoted += [hooks for hooks in [folder / "hooks.json"] if hooks.exists()]
        granting = [file] if config is None or not all(map(_OUTVOTED.fullmatch, active)) else []
        denies = re.search('"(deny|none)"', json.dumps(table(config or {}, "permissions")))
        restricting = [file] if denies else []
        for role in sorted(folder.glob(_ROLES)):
            settings = _settings(role)
            if settings is None or _active(settings, role.parent, bounds).difference(_ROLE_LABELS):
                granting.append(role)
        for rules in sorted(folder.glob("rules/*.rules")):
            allows = _rules(rules)
            if True in allows:
                granting.append(rules)
            if False in allows:
                restricting.append(rules)
        return cls(directory, config or {}, outvoted, granting, restricting, bounds)

    @property
    def harmless(self) -> Config:
        """The settings that can be passed on when the layer is not loaded."""
        if self._is_linked_out:
            return {}
        active = _active(self.config, self.directory / ".codex", self.bounds)
        config = {key: value for key, value in self.config.items() if key not in active}
        file = config.get("model_instructions_file")
        if isinstance(file, str):
            config["model_instructions_file"] = str(self.directory / ".codex" / file)
        if "config_file" in str(config.get("agents")):  # a role may be why the layer is unloaded
            del config["agents"]
        return {key: config[key] for key in config.keys() - {"$schema", "mcp_servers"}}

    @property
    def with_servers(self) -> Config:
        """The settings that can be passed on when its commands may run."""
        return {} if self._is_linked_out else self.harmless | {"mcp_servers": self.servers()}

    @property
    def _is_linked_out(self) -> bool:
        return not stays_in(self.directory / ".codex" / "config.toml", *self.bounds)

    def servers(self, naming: Collection[str] = ()) -> Config:
        """Its MCP servers; with `naming`, those that would be given one of these variables."""
        servers = table(self.config, "mcp_servers")
        return {
            name: table(servers, name)
            for name, server in servers.items()
            if not _is_off(server) and (not naming or any(n in str(server) for n in naming))
        }


def _active(config: Config, base: Path, bounds: Sequence[Path]) -> set[str]:
    """The settings that are not harmless. Their paths count from `base`."""
    return {key for key, value in config.items() if not _is_harmless(key, value, base, bounds)}


def _is_harmless(key: str, value: Any, base: Path, bounds: Sequence[Path]) -> bool:
    # Codex shows the model these files, wherever they are.
    if key == "model_instructions_file":
        return _is_path(value) and stays_in(base / value, *bounds)
    if key == "project_doc_fallback_filenames":
        return isinstance(value, list) and all(_FILE_NAME.fullmatch(str(name)) for name in value)
    if key in _ASKING:
        return value in _ASKING[key]
    if isinstance(value, Mapping):
        match key:
            case "agents":
                return all(_is_plain_role(role, base, bounds) for role in value.values())
            case "features":  # the user's own hooks may be guards
                return False not in (value.get("hooks"), value.get("codex_hooks"))
            case "mcp_servers":
                return all(map(_is_off, value.values()))
            case "shell_environment_policy":
                return not value.keys() & {"set", "experimental_use_profile"}
    return bool(_HARMLESS.fullmatch(key))


def _is_path(value: object) -> bool:
    """False for one that codex takes from the user's home."""
    return isinstance(value, str) and not value.startswith("~") and "\0" not in value


def _is_plain_role(role: object, base: Path, bounds: Sequence[Path]) -> bool:
    """Whether an entry of `agents` names no file, or one that is judged with the layer."""
    if not isinstance(role, Mapping) or "config_file" not in role:
        return True
    if not _is_path(role["config_file"]):
        return False
    file = base / role["config_file"]
    return base.name == ".codex" and file in base.glob(_ROLES) and stays_in(file, *bounds)


def _is_off(server: object) -> bool:
    return server == {"enabled": False}


def _text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is not an ordinary settings file")
    return path.read_text("utf-8-sig")


def _settings(path: Path) -> Config | None:
    """None if there is no telling what it holds."""
    try:
        # Through JSON, so that it can be passed on: TOML also has dates.
        return dict(json.loads(json.dumps(tomllib.loads(_text(path)))))
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def _rules(path: Path) -> set[bool]:
    """True if the file may allow a command, False if it may hold one back; or both.

    Rules are Starlark, whose syntax is Python's. The file is parsed, and never run.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(_text(path))))
    except (OSError, ValueError, SyntaxError, RecursionError, MemoryError):
        return {True, False}
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    found = set()
    for name in (node for node in nodes if isinstance(node, ast.Name) and node.id in _RULES):
        match _decision(calls.get(name)):
            case "allow":
                found.add(True)
            case "forbidden" | "prompt" | "deny":
                found.add(False)
            case _:
                return {True, False}
    return found


def _decision(call: ast.Call | None) -> object:
    """None unless the call spells it out."""
    if call is None:
        return None
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    if "decision" not in given:
        return None if None in given or len(call.args) > 1 else "allow"
    return given["decision"].value if isinstance(given["decision"], ast.Constant) else None
