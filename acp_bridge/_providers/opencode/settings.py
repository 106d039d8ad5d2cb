"""The variables that OpenCode reads, and where it keeps its files."""

from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers import folders

# It has no variables for a home, a base URL or a model. `shape` gives these their meaning.
HOME, URL, MODEL = "OPENCODE_HOME", "OPENCODE_BASE_URL", "OPENCODE_MODEL"
KEY, CONFIG = "OPENCODE_API_KEY", "OPENCODE_CONFIG_CONTENT"
ID = "[0-9A-Za-z]{26}"
"""Matches what follows an id's kind, such as `ses_`."""


def at_home(env: Mapping[str, str]) -> dict[str, str]:
    names = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME") if env.get(HOME) else ()
    return {**env, **dict.fromkeys(names, env.get(HOME, ""))}


def data_directory(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "XDG_DATA_HOME", ".local/share") / "opencode"
