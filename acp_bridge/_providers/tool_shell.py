"""Keeping an agent's credentials out of the variables of its shell tool. All of it blocks.

The CLI needs them in its own environment, and hands all of that to each command. So the shell is
made to unset them before the command runs.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from acp_bridge._model.types import Launch
from acp_bridge._providers.folders import replace_file
from acp_bridge._providers.setup import Setup

_CLOUD = re.compile(
    r"(AWS|AZURE|CLOUDSDK|GCE_METADATA|GOOGLE_CLOUD|MSI)_\w+|IDENTITY_(ENDPOINT|HEADER)"
    r"|GOOGLE_(\w*CREDENTIALS|\w*ACCESS_TOKEN|API_KEY)",
    re.ASCII,
)
# These grant nothing, and a tool that lacked them might act on the wrong place.
_PLACE = re.compile(r"_(REGION|LOCATION|PROJECT|PROJECT_ID)$|_ENDPOINT_URL")


def cloud_credentials(env: Mapping[str, str], setup: Setup) -> list[str]:
    """The names to hide from the shell tool. They are plain words, safe in a shell script."""
    names = (name for name in env if _CLOUD.fullmatch(name) and not _PLACE.search(name))
    return to_hide(names, setup)


def is_passed_on(name: str, setup: Setup) -> bool:
    """Whether the caller named the variable in `inherit_env`."""
    return any(fnmatchcase(name, glob) for glob in setup.inherit_env)


def to_hide(credentials: Iterable[str], setup: Setup) -> list[str]:
    # A name may come from a settings file, and `unset` fails on one that is no shell variable.
    names = {name for name in credentials if name.isascii() and name.isidentifier()}
    return sorted(name for name in names if not is_passed_on(name, setup))


def hiding_from_bash(launch: Launch, setup: Setup, credentials: Iterable[str]) -> Launch:
    """For a CLI that runs each command with `bash -c`, which first runs the file in BASH_ENV."""
    env = dict(launch.env)
    lines = [f". {shlex.quote(env['BASH_ENV'])}"] if env.get("BASH_ENV") else []
    lines.append(
        shlex.join(["unset", *to_hide(credentials, setup), *cloud_credentials(env, setup)])
    )
    env["BASH_ENV"] = _script(lines, "bash-env", setup)
    # Node's pipes are sockets. An outermost bash with a socket for its input takes itself for a
    # remote shell, and runs ~/.bashrc in place of BASH_ENV.
    env["SHLVL"] = "1"
    return replace(launch, env=env)


def wrapped_shell(shell: str, hidden: Iterable[str], setup: Setup) -> str:
    """A program that runs `shell` without these variables, and has the same file name."""
    lines = ["#!/bin/sh", shlex.join(["unset", *hidden]), f'{shlex.quote(shell)} "$@"']
    lines.append("exit $?")  # OpenCode 1.19 waits for ever for a shell that a signal has ended.
    return _script(lines, Path(shell).name, setup)


def _script(lines: list[str], name: str, setup: Setup) -> str:
    """Its directory is named after its content, so that processes can share it."""
    data = os.fsencode("\n".join([*lines, ""]))
    directory = setup.cache_dir.absolute() / "tool-shell" / hashlib.sha256(data).hexdigest()[:16]
    replace_file(directory / name, data, mode=0o700)
    return str(directory / name)
