"""The back end that gives a process a file system of its own, with only the listed paths in it."""

import os
import shutil
import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Literal

from acp_bridge._model.errors import BridgeError
from acp_bridge._sandbox.paths import Paths
from acp_bridge._sandbox.scope import links_to, real

Mount = Literal["read", "write", "scratch", "protected", "hidden"]

# Root keeps its power over files, which the mounts limit, and loses the power to undo the mounts.
# Without SETFCAP it could not start a sandbox of its own inside ours.
_ROOT_KEEPS = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETFCAP")
_PROBE_SECONDS = 10


@lru_cache(maxsize=16)
def works(program: str, *, nested: bool) -> bool:
    """Containers and some distributions forbid the namespaces. `nested` tries one in another."""
    command = [program, "--ro-bind", "/", "/", *_isolation()]
    if nested:
        command += [program, "--unshare-user", "--unshare-pid", "--ro-bind", "/", "/"]
    command += [program, "--version"]
    try:
        probe = subprocess.run(
            command, input=b"", capture_output=True, env={}, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        # Taking this for a no would leave a busy machine without its sandbox.
        message = f"{program} did not answer within {_PROBE_SECONDS} s. Try again."
        raise BridgeError("timeout", message, retryable=True) from None
    return probe.returncode == 0


def command(program: str, paths: Paths, cwd: str, home: Path, temporary: str) -> list[str]:
    """What to put in front of the agent's command. Scratch directories are made in `temporary`."""
    mounts = _mounts(paths)
    arguments = [program, *_isolation()]
    copied = [real(path) for path in paths.scratch if path in paths.protected]
    empty = ["/"]
    for path, mount in mounts.items():
        if mount == "write":  # A device, such as a graphics card, works only with this flag.
            arguments += ["--dev-bind", str(path), str(path)]
        elif mount in ("read", "protected"):
            arguments += ["--ro-bind", str(path), str(path)]
        elif mount == "scratch":
            private = tempfile.mkdtemp(prefix=".", dir=temporary)
            if path in copied:
                shutil.copytree(path, private, symlinks=True, dirs_exist_ok=True)
            arguments += ["--bind", private, str(path)]
        elif not path.is_dir():
            arguments += ["--ro-bind", os.devnull, str(path)]
        else:
            arguments += ["--tmpfs", str(path)]
            empty.append(str(path))
    granted = filter(os.path.exists, (*paths.read, *paths.write, home))
    followed = (link for path in granted for link in links_to(path))
    for link in dict.fromkeys(followed):
        if _covering(link, mounts) in (None, "hidden") and link.parts[1] not in ("dev", "proc"):
            arguments += ["--symlink", os.readlink(link), str(link)]
    if _covering(real(home), mounts) is None:  # Some agents stop if there is no home at all.
        arguments += ["--dir", str(real(home))]
    # These are in memory, where a write would seem to work and then vanish.
    for directory in empty:
        arguments += ["--remount-ro", directory]
    return [*arguments, "--chdir", cwd, "--"]


def _isolation() -> list[str]:
    arguments = ["--unshare-pid", "--unshare-ipc", "--proc", "/proc", "--dev", "/dev"]
    if os.geteuid() == 0:
        arguments += ["--ro-bind", "/proc/sys", "/proc/sys"]  # Root needs no capability there.
        arguments += ["--cap-drop", "ALL"]
        for name in _ROOT_KEEPS:
            arguments += ["--cap-add", f"CAP_{name}"]
    return arguments


def _mounts(paths: Paths) -> dict[Path, Mount]:
    """The mounts that change something, outermost first, since a later one covers an earlier."""
    lists: dict[Mount, tuple[Path, ...]] = {
        "read": paths.read,
        "write": paths.write,
        "scratch": paths.scratch,
        "protected": paths.protected,
        "hidden": paths.hidden,
    }
    wanted = [
        (real(path), mount)
        for mount, listed in lists.items()
        for path in filter(os.path.exists, listed)
    ]
    mounts: dict[Path, Mount] = {}
    for path, mount in sorted(wanted, key=lambda entry: entry[0].parts):
        around = _covering(path, mounts)
        if not _changes(mount, around):
            continue
        if around == "write" and path not in mounts:
            # A mount point cannot be renamed. Its parents could be, to put another in its place.
            for parent in reversed(path.parents):
                if _covering(parent, mounts) == "write":
                    mounts[parent] = "write"
        mounts[path] = mount
    return mounts


def _changes(mount: Mount, around: Mount | None) -> bool:
    if mount == "read":
        return around in (None, "hidden")
    if mount == "protected":
        return around == "write"
    if mount == "hidden":
        return around not in (None, "hidden")
    return True


def _covering(path: Path, mounts: dict[Path, Mount]) -> Mount | None:
    return next((mounts[place] for place in (path, *path.parents) if place in mounts), None)
