"""Codex's settings: the user's files, and the caller's `CODEX_CONFIG`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig
from acp_bridge._providers.folders import merged, read_toml, user_home
from acp_bridge._providers.profile import Package

Config = dict[str, Any]

PACKAGE = Package(
    "@agentclientprotocol/codex-acp",
    "2.13.0",
    "codex-acp",
    node=16,
    oldest="1.10.0",
    replaces="@zed-industries/codex-acp",
)
OUR_PROVIDER = "acp_bridge"
API_URL = "https://api.openai.com/v1"
_SYSTEM_FILE = Path("/etc/codex/config.toml")


def codex_home(env: Mapping[str, str]) -> Path:
    return Path(env.get("CODEX_HOME") or user_home(env) / ".codex")


def user_config(env: Mapping[str, str]) -> Config:
    """The system's and the user's files, with the profile that they select."""
    config = merged(read_toml(_SYSTEM_FILE), read_toml(codex_home(env) / "config.toml"))
    return merged(config, table(config, "profiles", str(config.get("profile"))))


def given_config(env: Mapping[str, str]) -> Config:
    """`CODEX_CONFIG`, nested: 2.13 applies a dotted key and its table in a random order."""
    try:
        given = dict(json.loads(env.get("CODEX_CONFIG") or "{}"))
    except (ValueError, TypeError):
        message = "CODEX_CONFIG is not a JSON object. Correct it, or unset it."
        raise BridgeError("invalid_argument", message) from None
    config: Config = {}
    for key, value in given.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        config = merged(config, value)
    return config


def effective_config(env: Mapping[str, str]) -> Config:
    """All that the user and the caller have set, and nothing of a folder's."""
    return merged(user_config(env), given_config(env))


def secret_variables(settings: Config, key_variables: Sequence[str]) -> list[str]:
    provider = table(settings, "model_providers", str(settings.get("model_provider")))
    theirs = [str(provider["env_key"])] if "env_key" in provider else []
    return [*key_variables, *theirs, "CODEX_ACCESS_TOKEN", "CODEX_CONFIG"]


def table(config: Mapping[str, Any], *path: str) -> Config:
    found = dig(config, *path)
    return found if isinstance(found, dict) else {}
