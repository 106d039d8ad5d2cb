"""Codex's settings: reading the user's, and writing the overrides of one launch."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from acp_bridge._acp.agent import Agent
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig
from acp_bridge._providers.folders import merged, read_toml, user_home

Config = dict[str, Any]

OUR_PROVIDER = "acp_bridge"
API_URL = "https://api.openai.com/v1"
_SYSTEM_FILE = Path("/etc/codex/config.toml")
_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)
_MAY_BE_SECRET = re.compile(r"token|headers|env\.")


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


def is_older(agent: Agent) -> bool:
    """Whether it is Zed's adapter, which came before the present one."""
    return (0,) < agent.version < (1,)


def table(config: Mapping[str, Any], *path: str) -> Config:
    found = dig(config, *path)
    return found if isinstance(found, dict) else {}


def without_secrets(config: Mapping[str, Any], prefix: str = "") -> Config:
    """What may go into arguments, which anyone can read."""
    return {
        key: without_secrets(value, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in config.items()
        if isinstance(value, Mapping) or not _MAY_BE_SECRET.search(prefix + key)
    }


def as_arguments(config: Mapping[str, Any]) -> list[str]:
    return [part for setting in _dotted(config) for part in ("-c", setting)]


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        # Codex splits a key at every dot, quoted or not, so paths need an inline table.
        if isinstance(value, Mapping) and all(map(_BARE_KEY.fullmatch, value)):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_toml(value)}"


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)}={_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
