"""The list of models that OpenCode fetches, and keeps in its cache.

Until its first fetch it goes by a list inside its program, which cannot be read from here.
"""

from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers.folders import home_of
from acp_bridge._providers.homes import Record, record_of
from acp_bridge._providers.setup import Setup
from acp_bridge._sandbox.confine import caches
from acp_bridge._sandbox.paths import AgentPaths

_FILE = "opencode/models.json"


def read_catalogue(env: Mapping[str, str], setup: Setup) -> Record:
    """The vendors by their ids. It is empty if there is no such file."""
    for path in _places(env, setup):
        if path.is_file():
            return record_of(path.read_bytes())
    return {}


def _places(env: Mapping[str, str], setup: Setup) -> list[Path]:
    if env.get("OPENCODE_MODELS_PATH"):
        return [Path(env["OPENCODE_MODELS_PATH"])]
    if env.get("OPENCODE_MODELS_URL"):  # The file is then named by a hash of that address.
        return []
    usual = home_of(env, "XDG_CACHE_HOME", ".cache") / _FILE
    if not setup.to_be_confined:
        return [usual]
    return [caches(env, AgentPaths(), setup.cache_dir, "opencode")["XDG_CACHE_HOME"] / _FILE, usual]
