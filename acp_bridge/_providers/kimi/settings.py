"""The variables that Kimi Code reads, and where it keeps its files."""

from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers import folders

URL, KEY = "KIMI_MODEL_BASE_URL", "KIMI_MODEL_API_KEY"
FROM_VARIABLES = "__kimi_env_model__"  # its id for the model that KIMI_MODEL_NAME names


def home_directory(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "KIMI_CODE_HOME", ".kimi-code")
