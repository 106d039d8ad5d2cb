"""Whether Node is there, and new enough. All of it blocks."""

import json
import re
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path

from acp_bridge._acp.agent import parse_version
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig


def require_node(user: str, oldest: int, path: str | None) -> str:
    """The path of a Node that `user` can run on."""
    wanted = f"Node.js {oldest} or later" if oldest else "Node.js"
    fix = "Install it from https://nodejs.org, and put it first on PATH."
    node = shutil.which("node", path=path)
    if not node:
        raise BridgeError(
            "provider_not_installed", f"{user} needs {wanted}, and PATH has none. {fix}"
        )
    version = node_version(node) if oldest else ()
    if version and version < (oldest,):
        found = ".".join(map(str, version))
        message = f"{user} needs {wanted}, and {node} is version {found}. {fix}"
        raise BridgeError("provider_not_installed", message)
    return node


def node_version(node: str) -> tuple[int, ...]:
    """Empty if it will not say; the launch then shows what is wrong."""
    return _ask_version(node, Path(node).stat().st_mtime)


@lru_cache(maxsize=8)
def _ask_version(node: str, modified: float) -> tuple[int, ...]:
    try:
        run = subprocess.run(
            [node, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return parse_version(run.stdout.decode(errors="replace"))


def is_node_script(executable: str) -> bool:
    try:
        with open(executable, "rb") as file:
            return bool(re.match(rb"#!\S*env (-S )?node\b", file.readline(200)))
    except OSError:  # a program may be executable and yet not readable
        return False


def manifest_of(script: str) -> object:
    """The package.json that a script belongs to, or None."""
    for folder in Path(script).resolve().parents:
        try:
            manifest = json.loads((folder / "package.json").read_bytes())
        except (OSError, ValueError):
            continue
        if dig(manifest, "name"):
            return manifest
    return None


def oldest_node(script: str) -> int:
    stated = re.fullmatch(r">=\s*(\d+)[\d.]*", str(dig(manifest_of(script), "engines", "node")))
    return int(stated[1]) if stated else 0
