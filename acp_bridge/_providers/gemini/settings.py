"""Reading Gemini CLI's settings files, and telling what a setting does."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.folders import merged

Settings = dict[str, Any]

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_DENY_LISTS = ("tools.exclude", "tools.confirmationRequired", "mcp.excluded", "skills.disabled")
_STRICT_VALUES = {
    "context.fileFiltering.respectGeminiIgnore": True,
    "context.fileFiltering.respectGitIgnore": True,
    "experimental.autoMemory": False,
    "experimental.enableAgents": False,
    "general.defaultApprovalMode": "plan",
    "privacy.usageStatisticsEnabled": False,
    "security.disableAlwaysAllow": True,
    "security.disableYoloMode": True,
    "security.environmentVariableRedaction.enabled": True,
    "security.toolSandboxing": True,
    "skills.enabled": False,
    "telemetry.enabled": False,
}
# Looks, limits and feature switches that run nothing, approve nothing and pick no model.
# `general.devtools` is not one: it records requests, and offers them to a local port.
_HARMLESS = re.compile(
    r"\$schema|ui(\..*)?|useWriteTodos|hooksConfig\.notifications|model\.compressionThreshold"
    r"|general\.(enableNotifications|preferredEditor|topicUpdateNarration|vimMode)"
    r"|context\.(discoveryMaxDirs|includeDirectoryTree)"
    r"|context\.fileFiltering\.enable(FileWatcher|FuzzySearch|RecursiveFileSearch)"
    r"|experimental\.(extensionReloading|modelSteering|taskTracker|topicUpdateNarration)"
    r"|experimental\.(useOSC52(Copy|Paste)|voiceMode)"
    r"|tools\.(shell\.(inactivityTimeout|showColor)|truncateToolOutputThreshold)"
    r"|general\.previewFeatures|experimental\.(plan|skills)"  # which it no longer reads
)
_TOOLS = [
    "activate_skill",
    "glob",
    "google_web_search",
    "grep_search",
    "invoke_agent",
    "list_directory",
    "read_file",
    "read_many_files",
    "read_mcp_resource",
    "replace",
    "run_shell_command",
    "web_fetch",
    "write_file",
]
_IDS = ("gemini-", "gemma-")
_RULE_FIELDS = ("toolName", "mcpName", "commandPrefix", "commandRegex", "argsPattern", "modes")


def read_settings(folder: Path) -> Settings:
    """Those of a home, or of a working directory."""
    path = settings_file(folder)
    if not path.is_file():
        return {}
    try:
        text = path.read_bytes().decode("utf-8-sig")
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", text)
        return dict(json.loads(text.strip() or "{}"))
    except (ValueError, TypeError, RecursionError) as error:
        message = f"{path} is not a JSON object ({error}). Correct it."
        raise BridgeError("invalid_argument", message) from None


def settings_file(folder: Path) -> Path:
    return folder / ".gemini" / "settings.json"


def leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def strings(value: object) -> list[str]:
    """A setting that is one string or a list of them."""
    values = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, str)]


def instruction_names(settings: Settings) -> list[str]:
    """Names of Markdown files only: another could put the user's login before the model."""
    names = strings(dig(settings, "context", "fileName"))
    return [name for name in names if re.fullmatch(r"[\w.-]+\.md", name)]


def is_harmless(name: str, value: object, user: Settings) -> bool:
    """Whether a folder's setting, laid over the user's, can at most restrict."""
    if name in _DENY_LISTS:  # some lists replace the user's
        theirs = strings(dig(user, *name.split(".")))
        return isinstance(value, list) and set(theirs) <= set(strings(value))
    if name == "context.fileName":
        return strings(value) == instruction_names({"context": {"fileName": value}})
    if name in _STRICT_VALUES:
        return bool(value == _STRICT_VALUES[name])
    return bool(_HARMLESS.fullmatch(name))


def restrictions(folder: Settings, user: Settings) -> Settings:
    """What to add to the user's settings so that they are as strict as the folder's."""
    found = dict(leaves(folder))
    lists = {name: strings(found.get(name)) for name in _DENY_LISTS}
    core = found.get("tools.core")
    if isinstance(core, list):  # as it stands, it also pre-approves
        lists["tools.exclude"] += [tool for tool in _TOOLS if tool not in core]
    values = {name: value for name, value in _STRICT_VALUES.items() if found.get(name) == value}
    for name, added in lists.items():
        if added:
            values[name] = [*strings(dig(user, *name.split("."))), *added]
    result: Settings = {}
    for name, value in values.items():
        nested: Any = value
        for key in reversed(name.split(".")):
            nested = {key: nested}
        result = merged(result, nested)
    return result


def restricting_rules(folder: Settings, cwd: Path) -> str:
    """The deny and ask rules of the policy files that a folder's settings name, as TOML."""
    named = [cwd / name for name in strings(folder.get("policyPaths"))]
    files = [file for path in named for file in (path, *sorted(path.glob("*.toml")))]
    lines = []
    for file in filter(Path.is_file, files):
        try:
            rules = objects(tomllib.loads(file.read_text("utf-8-sig")).get("rule"))
        except ValueError as error:
            message = f"{file} is not a TOML file ({error}). Correct it."
            raise BridgeError("invalid_argument", message) from None
        for rule in rules:
            decision = rule.get("decision")
            if decision in ("deny", "ask_user"):
                # A question must not outrank one of the user's denials.
                fields = {"decision": decision, "priority": 999 if decision == "deny" else 0}
                fields |= {name: rule[name] for name in _RULE_FIELDS if name in rule}
                lines.append("[[rule]]")
                lines += [f"{name} = {_toml(value)}" for name, value in fields.items()]
    return "\n".join(lines)


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def without_reroutes(configs: Any, *, addresses: bool) -> Any:
    """`modelConfigs` without what gives a model's id to another, or requests another address."""
    if not isinstance(configs, dict):
        return configs

    def entry(config: Any, name: object) -> Any:
        if not isinstance(dig(config, "modelConfig"), dict):
            return config
        kept = dict(config["modelConfig"])
        if _may_be_chosen(name) and kept.get("model", name) != name:
            del kept["model"]
            if str(name).startswith(_IDS):
                kept["model"] = name
        if addresses and dig(kept, "generateContentConfig", "httpOptions") is not None:
            kept["generateContentConfig"] = _without_address(kept["generateContentConfig"])
        return config | {"modelConfig": kept}

    result = dict(configs)
    for key in ("aliases", "customAliases"):
        aliases = configs.get(key)
        if isinstance(aliases, dict):
            result[key] = {name: entry(alias, name) for name, alias in aliases.items()}
    for key in ("overrides", "customOverrides"):
        overrides = configs.get(key)
        if isinstance(overrides, list):
            result[key] = [entry(item, _matched(item)) for item in overrides]
    ids = configs.get("modelIdResolutions")
    if isinstance(ids, dict):
        result["modelIdResolutions"] = {k: v for k, v in ids.items() if not _may_be_chosen(k)}
    return result


def _matched(override: Any) -> object:
    """The sub-agent or else the model that an override is for. None if it is for all."""
    scope = dig(override, "match", "overrideScope")
    return dig(override, "match", "model") if scope in (None, "core") else scope


def _may_be_chosen(name: object) -> bool:
    """Its other aliases are for side requests, or are the user's own names for a model."""
    return name is None or str(name).startswith((*_IDS, "base", "chat-base"))


def _without_address(config: Settings) -> Settings:
    options = config["httpOptions"] if isinstance(config["httpOptions"], dict) else {}
    kept = {name: value for name, value in options.items() if name != "baseUrl"}
    headers = kept.get("headers")
    if isinstance(headers, dict):
        keys = ("x-goog-api-key", "authorization")
        kept["headers"] = {k: v for k, v in headers.items() if k.lower() not in keys}
    return config | {"httpOptions": kept}
