"""A home for Gemini CLI that is the user's in all but a few settings.

Gemini takes these settings from no flag or variable, and we never write the user's file. So it
is pointed at a directory in our cache, with a changed copy of the settings and links to the rest.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acp_bridge._errors import BridgeError
from acp_bridge._locks import lock, open_lock
from acp_bridge._providers.quirks import merged, user_home

# It rebuilds its list of projects, and replaces the file in a way that would break a link.
_NOT_LINKED = ("settings.json", "projects.json")
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def overlay_home(env: Mapping[str, str], changes: dict[str, Any], cache_dir: Path) -> Path:
    overlays = cache_dir / "gemini-homes"
    real = Path(env.get("GEMINI_CLI_HOME") or user_home(env)).absolute()
    if real.parent == overlays:
        real = (real / "real").readlink()
    overlay = overlays / hashlib.sha256(json.dumps([str(real), changes]).encode()).hexdigest()[:16]
    overlays.mkdir(mode=0o700, parents=True, exist_ok=True)
    (overlay / ".gemini").mkdir(parents=True, exist_ok=True)
    (real / ".gemini" / "tmp").mkdir(parents=True, exist_ok=True)  # where its sessions go
    settings = merged(read_settings(real), changes)
    with open_lock(overlay / "lock") as file:
        lock(file, wait=True)
        _link(overlay / "real", real)
        for path in (real / ".agents", real / ".env", *(real / ".gemini").iterdir()):
            if path.exists() and not path.name.startswith(_NOT_LINKED):
                _link(overlay / path.relative_to(real), path)
        for path in (overlay / ".gemini").iterdir():
            if not path.exists():  # a link to what the user has since removed
                path.unlink(missing_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=overlay, delete=False) as copy:
            json.dump(settings, copy)
        os.replace(copy.name, overlay / ".gemini" / "settings.json")
    return overlay


def _link(link: Path, target: Path) -> None:
    if link.is_symlink():
        return
    if link.exists():  # made by gemini here before the user had one
        link.rename(link.with_name(f"{link.name}.{os.urandom(4).hex()}"))
    link.symlink_to(target, target.is_dir())


def read_settings(home: Path) -> dict[str, Any]:
    path = home / ".gemini" / "settings.json"
    try:
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", path.read_text("utf-8-sig"))
        return dict(json.loads(text.strip() or "{}"))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        message = f"{path} is not a JSON object ({error}). Correct it."
        raise BridgeError("invalid_argument", message) from None
