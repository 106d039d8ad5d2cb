"""The two things that git is asked. Neither writes to a repository.

An agent can make a repository with any settings, so all that could run a program are turned off.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from acp_bridge._model.errors import BridgeError

_SECONDS = 120
_PASSED = ("PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")  # for the user's ignore file
_SETTINGS = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


def ignored_under(directory: bytes) -> set[bytes]:
    """The paths from a directory that its repository ignores. A tracked file is never one.

    Without a repository that will say, its own `.gitignore` files decide.
    """
    places = (Path(os.fsdecode(directory)), *Path(os.fsdecode(directory)).parents)
    top = next((place for place in places if os.path.lexists(place / ".git")), None)
    listed = _list_ignored(directory, top / ".git", top) if top else None
    if listed is None or listed == [b"./"]:  # The repository may ignore the directory itself.
        with _empty_repository() as empty:
            listed = _list_ignored(directory, empty, places[0])
    if listed is None:
        message = f"Git cannot list the ignored files in {places[0]}. Check that it can be read."
        raise BridgeError("store_failed", message)
    # A directory in which all is ignored is listed with its contents. It is not ignored itself.
    paths = {path.removesuffix(b"/") for path in listed}
    return paths - {os.path.dirname(path) for path in paths}


def unified_diff(directory: Path) -> str:
    """From the directory `a` in this one to `b`."""
    arguments = ["diff", "--no-index", "--no-prefix", "--no-renames", "--no-ext-diff", "a", "b"]
    plain = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": os.devnull}
    done = _git(["-c", "core.quotePath=false", *arguments], os.fsencode(directory), plain)
    if done.returncode > 1:
        problem = done.stderr.decode(errors="replace").strip()
        raise BridgeError("store_failed", f"Git cannot make the diff: {problem}")
    # For a file that is on one side only, git names that side twice.
    text = re.sub(
        rb'(?m)^diff --git ("?)[ab](/.+) \1[ab]\2$', rb"diff --git \1a\2 \1b\2", done.stdout
    )
    return text.decode(errors="replace")


def _list_ignored(directory: bytes, repository: Path, top: Path) -> list[bytes] | None:
    done = _git([f"--git-dir={repository}", f"--work-tree={top}", *_LIST_IGNORED], directory, {})
    return done.stdout.split(b"\0")[:-1] if done.returncode == 0 else None


@contextmanager
def _empty_repository() -> Iterator[Path]:
    """The least that git takes for one."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "objects").mkdir()
        Path(name, "refs").mkdir()
        Path(name, "HEAD").write_text("ref: refs/heads/main\n")
        yield Path(name)


def _git(
    arguments: list[str], cwd: bytes, variables: dict[str, str]
) -> subprocess.CompletedProcess[bytes]:
    env = {name: os.environ[name] for name in _PASSED if name in os.environ} | _SETTINGS | variables
    # A relative entry would find a `git` in the folder.
    env["PATH"] = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(env)))
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        message = f"Git took more than {_SECONDS} s in {os.fsdecode(cwd)}. Try `git status` there."
        raise BridgeError("timeout", message) from None
    except FileNotFoundError as error:
        if error.filename != "git":
            raise
        raise BridgeError("unsupported", "Checkpoints need git. Install it.") from None
