"""Claude Code's settings files: reading them, and telling what each setting can do."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from acp_bridge._model.values import dig
from acp_bridge._providers.folders import user_home

Settings = dict[str, Any]
Reach = Literal["harmless", "commands", "all"]
"""The trust that something needs: none, leave to run commands, or all."""

_LARGEST_FILE = 4 * 1024 * 1024
_HARMLESS = re.compile(
    r"\$schema|alwaysThinkingEnabled|attribution|availableModels|claudeMdExcludes|effortLevel"
    r"|companyAnnouncements|(denied|disabled|enabled)Mcp(json)?Servers|enableAllProjectMcpServers"
    r"|include(CoAuthoredBy|GitInstructions)|language|model|outputStyle|respectGitignore"
    r"|showThinkingSummaries|spinner\w+|theme|verbose|permissions\.defaultMode"
    r"|\$comment|autoCompactEnabled|(bash|task)OutputMaxChars|editorMode|feedbackSurveyRate"
    r"|preferredNotifChannel|prefersReducedMotion|show(MessageTimestamps|TurnDuration)|tui|viewMode"
    r"|skillListing\w+|syntaxHighlightingDisabled|terminalProgressBarEnabled|todoFeatureEnabled"
    r"|env\.(BASH_(DEFAULT|MAX)_TIMEOUT_MS|CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR)"
    r"|env\.(MAX_MCP_OUTPUT_TOKENS|MCP_(TOOL_)?TIMEOUT)"
    r"|sandbox\.autoAllowBashIfSandboxed"  # overruled without keeping anything out
)
_COMMANDS = re.compile(
    r"hooks|disableAllHooks|enabledPlugins|extraKnownMarketplaces|fileSuggestion|\w*[sS]tatusLine"
    r"|permissions\..*|sandbox\..*|env\..*"
)
# Variables that pick the address, the key or the model, or that can reroute a connection.
_ROUTING = re.compile(
    r"env\.(_?CLAUDE.*|ANTHROPIC.*|AWS_.*|AZURE_.*|BUN_.*|CLOUD_ML_.*|GOOGLE_.*|OTEL_.*|VERTEX_.*"
    r"|.*_PROXY|.*(CERT|SSL|TLS).*|.*TRACING.*|.*OAUTH.*|HOME|NODE_OPTIONS)",
    re.IGNORECASE,
)
# Settings that can only restrict, with the value that does. Any list does.
_RESTRICTING: dict[str, Any] = {
    "autoMemoryEnabled": False,
    "deniedMcpServers": list,
    "disableAutoMode": "disable",
    "disableSkillShellExecution": True,
    "env.CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "env.DISABLE_AUTOUPDATER": "1",
    "env.DISABLE_ERROR_REPORTING": "1",
    "env.DISABLE_TELEMETRY": "1",
    "permissions.ask": list,
    "permissions.blockReadsOutsideWorkingDirectories": True,
    "permissions.blockWritesOutsideWorkingDirectories": True,
    "permissions.deny": list,
    "permissions.disableAutoMode": "disable",
    "permissions.disableBypassPermissionsMode": "disable",
    "sandbox.allowUnsandboxedCommands": False,
    "sandbox.enabled": True,
    "sandbox.failIfUnavailable": True,
    "sandbox.filesystem.denyRead": list,
    "sandbox.filesystem.denyWrite": list,
    "sandbox.network.deniedDomains": list,
    "sandbox.network.strictAllowlist": True,
}
_GROUPS = ("env", "permissions", "sandbox", "sandbox.filesystem", "sandbox.network")
_RULE_FROM_ROOT = re.compile(r"(Read|Edit|Write|MultiEdit|NotebookEdit|Glob|Grep)\(/(?!/)")


def config_directory(env: Mapping[str, str]) -> Path:
    return Path(env.get("CLAUDE_CONFIG_DIR") or user_home(env) / ".claude")


def user_settings(env: Mapping[str, str]) -> Settings:
    return read_settings(config_directory(env) / "settings.json") or {}


def variables_in(settings: Settings) -> dict[str, str]:
    env = settings.get("env")
    return {name: str(value) for name, value in env.items()} if isinstance(env, dict) else {}


def read_text(path: Path) -> str | None:
    """Empty if there is no such file. None for what cannot be read whole, such as a pipe."""
    if not os.path.exists(path):
        return ""
    try:
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            return path.read_text("utf-8-sig", "replace")
    except PermissionError:
        return ""  # the CLI cannot read it either
    return None


def read_settings(path: Path) -> Settings | None:
    """None unless the file is missing, blank or a JSON object."""
    text = read_text(path)
    return None if text is None else json_object(text)


def json_object(text: str) -> Settings | None:
    try:
        value = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def reach_of(settings: Settings) -> Reach:
    """A setting that is not known here needs all trust."""
    needs = {_reach(path, value) for path, value in _leaves(settings)}
    return "all" if "all" in needs else "commands" if "commands" in needs else "harmless"


def restrictions(settings: Settings, root: Path) -> Settings:
    """What only restricts, in a form that means the same when it is given outside its file."""
    found: Settings = {}
    for path, value in _leaves(settings):
        if _restricts(path, value):
            is_list = isinstance(value, list)
            _put(found, path, _anchored(path, value, root) if is_list else value)
    return found


def commands(settings: Settings) -> Settings:
    """The hooks, variables, plugins and allow rules: what leave to run commands covers."""
    found: Settings = {}
    for path, value in _leaves(settings):
        if _reach(path, value) == "commands":
            _put(found, path, value)
    return found


def combined(*layers: Settings) -> Settings:
    """As the CLI combines its files: lists add up, and otherwise the last one wins."""
    result: Settings = {}
    for key, value in (item for layer in layers for item in layer.items()):
        before = result.get(key)
        if isinstance(before, dict) and isinstance(value, dict):
            result[key] = combined(before, value)
        elif isinstance(before, list) and isinstance(value, list):
            result[key] = before + value
        else:
            result[key] = value
    return result


def _leaves(settings: Settings, *group: str) -> list[tuple[tuple[str, ...], Any]]:
    found = []
    for key, value in settings.items():
        if ".".join((*group, key)) in _GROUPS and isinstance(value, dict):
            found += _leaves(value, *group, key)
        else:
            found.append(((*group, key), value))
    return found


def _put(settings: Settings, path: tuple[str, ...], value: Any) -> None:
    for key in path[:-1]:
        settings = settings.setdefault(key, {})
    settings[path[-1]] = value


def _restricts(path: tuple[str, ...], value: Any) -> bool:
    wanted = _RESTRICTING.get(".".join(path), ...)
    return isinstance(value, list) if wanted is list else str(value) == str(wanted)


def _reach(path: tuple[str, ...], value: Any) -> Reach:
    name = ".".join(path)
    if value in (None, [], {}) or _HARMLESS.fullmatch(name) or _restricts(path, value):
        return "harmless"
    return "commands" if _COMMANDS.fullmatch(name) and not _ROUTING.fullmatch(name) else "all"


def _anchored(path: tuple[str, ...], entries: list[Any], root: Path) -> list[Any]:
    """Some paths count from the file's project. An entry of the wrong type would void them all."""
    if path == ("deniedMcpServers",):
        names = (dig(entry, "serverName") for entry in entries)
        return [{"serverName": n} for n in names if re.fullmatch(r"[\w-]+", str(n or ""), re.ASCII)]
    texts = [entry for entry in entries if isinstance(entry, str)]
    if path[0] == "permissions":
        top = re.sub(r"[\[\]*?]", "?", root.as_posix().strip("/"))  # a rule is a pattern
        return [_rule_from(top, text) for text in texts]
    if path[1] == "filesystem":
        return [text if text.startswith(("/", "~")) else str(root / text) for text in texts]
    return texts


def _rule_from(top: str, rule: str) -> str:
    start = _RULE_FROM_ROOT.match(rule)
    return f"{start[1]}(//{top}/{rule[start.end() :]}" if start else rule
