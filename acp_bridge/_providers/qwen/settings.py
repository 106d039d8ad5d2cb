"""The variables that Qwen Code reads, and where it keeps its files."""

from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers import folders

URL, KEY = "OPENAI_BASE_URL", "OPENAI_API_KEY"
SYSTEM_SETTINGS = "QWEN_CODE_SYSTEM_SETTINGS_PATH"  # they beat the user's and the folder's


def home_directory(env: Mapping[str, str]) -> Path:
    return folders.home_of(env, "QWEN_HOME", ".qwen")
