"""The variables that Copilot CLI reads, and where it keeps its files."""

from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers import folders

URL = "COPILOT_PROVIDER_BASE_URL"
KEYS = ("COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN")
TOKENS = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")


def config_file(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "COPILOT_HOME", ".copilot") / "config.json"
