"""One `.codex` directory of a project, sorted by what its files would do."""

import ast
import json
import re
import tomllib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acp_bridge._providers.codex_config import Config, table

# Settings that run nothing, approve nothing and redirect nothing.
_HARMLESS = re.compile(
    r"\$schema|compact_prompt|(developer_)?instructions|file_opener|hide_agent_reasoning|model"
    r"|model_(auto_compact_token_limit|context_window|instructions_file|verbosity)"
    r"|(model|plan_mode)_reasoning_\w+|personality|project_doc_\w+|review_model|service_tier"
    r"|show_raw_agent_reasoning|tool_output_token_limit|tools|tui|web_search"
)
# Settings that a launch overrides one by one, or that codex never takes from a project.
_OUTVOTED = re.compile(
    r"approval_policy|approvals_reviewer|hooks|mcp_servers|sandbox_mode|sandbox_workspace_write"
    r"|(chatgpt|openai)_base_url|model_providers?|notify|otel|profiles?"
)
_ASKING = {
    "approval_policy": ("on-request", "untrusted"),
    "approvals_reviewer": ("user",),
    "sandbox_mode": ("read-only",),
}
_ROLE_LABELS = ("name", "description", "nickname_candidates")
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

    @classmethod
    def read(cls, directory: Path) -> "Layer":
        folder = directory / ".codex"
        file = folder / "config.toml"
        config = _settings(file) if file.exists() else {}
        active = _active(config or {})
        outvoted = [file] if active else []
        outvoted += [hooks for hooks in [folder / "hooks.json"] if hooks.exists()]
        granting = [file] if config is None or not all(map(_OUTVOTED.fullmatch, active)) else []
        denies = re.search('"(deny|none)"', json.dumps(table(config or {}, "permissions")))
        restricting = [file] if denies else []
        for role in sorted(folder.glob("agents/**/*.toml")):
            settings = _settings(role)
            if settings is None or _active(settings).difference(_ROLE_LABELS):
                granting.append(role)
        for rules in sorted(folder.glob("rules/*.rules")):
            allows = _rules(rules)
            granting += [rules] * (True in allows)
            restricting += [rules] * (False in allows)
        return cls(directory, config or {}, outvoted, granting, restricting)

    @property
    def harmless(self) -> Config:
        """The settings that can be passed on when the layer is not loaded."""
        config = {key: value for key, value in self.config.items() if _is_harmless(key, value)}
        if isinstance(file := config.get("model_instructions_file"), str):
            config["model_instructions_file"] = str(self.directory / ".codex" / file)
        return {key: config[key] for key in config.keys() - {"$schema", "mcp_servers"}}

    def servers(self, naming: Collection[str] = ()) -> Config:
        """Its MCP servers; with `naming`, those that would be given one of these variables."""
        servers = table(self.config, "mcp_servers")
        return {
            name: table(servers, name)
            for name, server in servers.items()
            if not _is_off(server) and (not naming or any(n in str(server) for n in naming))
        }


def _active(config: Config) -> set[str]:
    return {key for key, value in config.items() if not _is_harmless(key, value)}


def _is_harmless(key: str, value: Any) -> bool:
    if key in _ASKING:
        return value in _ASKING[key]
    if isinstance(value, Mapping):
        match key:
            case "agents":
                return "config_file" not in str(value)
            case "features":  # the user's own hooks may be guards
                return False not in (value.get("hooks"), value.get("codex_hooks"))
            case "mcp_servers":
                return all(map(_is_off, value.values()))
            case "shell_environment_policy":
                return not value.keys() & {"set", "experimental_use_profile"}
    return bool(_HARMLESS.fullmatch(key))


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
