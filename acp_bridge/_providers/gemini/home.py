"""A home for Gemini CLI that is the user's in all but a few settings.

Gemini takes these settings from no flag or variable, and we never write the user's file. So it
is pointed at a directory in our cache, with a changed copy of the settings and links to the rest.
Equal launches share a directory, and it stays: conversations name files by their path in it.

0.72 refreshes a login by renaming a new file over the link. That copy goes back to the user's
home when a process ends, or at the next start if the host was killed.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers.folders import replace_file, text_of, user_home
from acp_bridge._providers.gemini.settings import Settings
from acp_bridge._util.locks import lock, open_lock

logger = logging.getLogger("acp_bridge")

_OVERLAYS = "gemini-homes"
# It rebuilds its list of projects, and replaces the file in a way that would break a link.
_NOT_LINKED = ("settings.json", "projects.json")
_MEMORY = "GEMINI.md"
# What gemini takes for the user's own settings, instructions, and consent to a folder's code.
_USERS_ALONE = """
    .env GEMINI.md acknowledgments agents bin commands extensions mcp-server-enablement.json
    policies policy_integrity.json skills trustedFolders.json trusted_hooks.json
"""
_LOGINS = (
    "oauth_creds.json",
    "gemini-credentials.json",
    "mcp-oauth-tokens.json",
    "a2a-oauth-tokens.json",
)


def real_home(env: Mapping[str, str]) -> Path:
    home = Path(env.get("GEMINI_CLI_HOME") or user_home(env)).absolute()
    return (home / "real").readlink() if home.parent.name == _OVERLAYS else home


def overlay_path(real: Path, changes: object, cache_dir: Path) -> Path:
    name = hashlib.sha256(json.dumps([str(real), changes]).encode()).hexdigest()[:16]
    return (cache_dir / _OVERLAYS / name).absolute()


def build_overlay(overlay: Path, real: Path, settings: Settings, files: Mapping[str, str]) -> None:
    """`files` are further texts, by their names in the overlay."""
    overlay.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (overlay / ".gemini").mkdir(parents=True, exist_ok=True)
    (real / ".gemini" / "tmp").mkdir(parents=True, exist_ok=True)  # where its sessions go
    for other in overlay.parent.iterdir():
        return_logins(other)
    with open_lock(overlay / "lock") as file:
        lock(file, wait=True)
        _link(overlay / "real", real)
        for path in (real / ".agents", real / ".env", *(real / ".gemini").iterdir()):
            if path.exists() and not path.name.startswith(_NOT_LINKED):
                _link(overlay / path.relative_to(real), path)
        memory = overlay / ".gemini" / _MEMORY
        for path in (overlay / ".gemini").iterdir():
            if not path.exists() and path != memory:  # a link to what the user has since removed
                path.unlink(missing_ok=True)
        # It is linked even if the user has none, or a first memory would be saved in the cache.
        if not os.path.lexists(memory):
            memory.symlink_to(real / ".gemini" / _MEMORY)
        for name in _LOGINS:
            if (overlay / ".gemini" / name).is_symlink():
                _note_version(overlay, name)
        for name, text in {**files, ".gemini/settings.json": json.dumps(settings)}.items():
            # A sandbox that holds the file read-only would lose its hold on a new one.
            if (overlay / name).is_symlink() or text_of(overlay / name) != text:
                replace_file(overlay / name, text.encode())


def disarm(overlay: Path, real: Path) -> None:
    """Undo what a confined gemini has done to its settings. Call it before the overlay is built.

    It must be able to write in `.gemini`, where no sandbox can protect a link or a missing name.
    """
    if not (overlay / ".gemini").is_dir():
        return
    with open_lock(overlay / "lock") as file:
        lock(file, wait=True)
        for path in list((overlay / ".gemini").iterdir()):
            try:
                target = path.readlink() if path.is_symlink() else None
            except FileNotFoundError:  # A gemini that is running has just removed it.
                continue
            if target and target != real / ".gemini" / path.name:
                path.unlink(missing_ok=True)
                logger.warning("Removed the link %s, which an agent had made.", path)
            elif not target and path.name in _USERS_ALONE.split():
                logger.warning("An agent had made %s. It is now %s.", path, _set_aside(path))


def return_logins(overlay: Path) -> None:
    """Leave no copy of a login here. A refresh is kept, unless the user has logged in or out."""
    if not _copies(overlay):
        return
    with open_lock(overlay / "lock") as file:
        lock(file, wait=True)
        for copy in _copies(overlay):
            original = (overlay / "real").readlink() / ".gemini" / copy.name
            noted = overlay / f"{copy.name}.version"
            if copy.name not in _LOGINS or not original.exists():
                copy.unlink(missing_ok=True)
                continue
            if noted.exists() and noted.read_text() == _version(original):
                replace_file(original.resolve(), _read_plain(copy))
            link = overlay / "link"  # renamed into place: another process may be reading
            link.unlink(missing_ok=True)
            link.symlink_to(original)
            link.replace(copy)
            _note_version(overlay, copy.name)


def _copies(overlay: Path) -> list[Path]:
    """Gemini's temporary files and those once set aside count too."""
    paths = (overlay / ".gemini").glob("*")
    logins = (path for path in paths if path.name.lstrip(".").startswith(_LOGINS))
    return [path for path in logins if path.is_file() and not path.is_symlink()]


def _note_version(overlay: Path, name: str) -> None:
    """Remember which login a later copy is a refresh of."""
    (overlay / f"{name}.version").write_text(_version(overlay / "real" / ".gemini" / name))


def _version(login: Path) -> str:
    return hashlib.sha256(login.read_bytes()).hexdigest()


def _read_plain(path: Path) -> bytes:
    """A confined agent could have just made it a link to a file that it may not read."""
    no_follow = getattr(os, "O_NOFOLLOW", 0)  # Windows has neither the flag nor a sandbox.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | no_follow)) as file:
        return file.read()


def _link(link: Path, target: Path) -> None:
    if link.is_symlink():
        return
    if link.exists():  # made by gemini here before the user had one
        _set_aside(link)
    link.symlink_to(target, target.is_dir())


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"{path.name}.{os.urandom(4).hex()}"))
