"""Guards for logins, cloud credentials and links that several providers have in common."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from acp_bridge._providers.folders import in_repository, up_to_root
from acp_bridge._providers.quirks import user_home
from acp_bridge._types import Launch

NO_KEY = "acp-bridge-was-given-no-key"
"""Sent in place of a key, so that the CLI does not fall back on its login."""

# The gateway's address looks like the caller's when a launch is shaped again. This variable keeps
# the first answer: whichever of the two names an address first sets it.
_LOGIN = "ACP_BRIDGE_LOGIN"
_CLOUD = re.compile(
    r"(AWS|AZURE|CLOUDSDK|GCE_METADATA|GOOGLE_CLOUD|MSI)_\w+|IDENTITY_(ENDPOINT|HEADER)"
    r"|GOOGLE_(\w*CREDENTIALS|\w*ACCESS_TOKEN|API_KEY)",
    re.ASCII,
)
# These grant nothing, and a tool that lacked them might act on the wrong place.
_PLACE = re.compile(r"_(REGION|LOCATION|PROJECT|PROJECT_ID)$|_ENDPOINT_URL")


def withholding_login(launch: Launch) -> Launch:
    """Note that the caller named the address, and did not ask to send the login there."""
    return replace(launch, env={_LOGIN: "withheld", **launch.env})


def passing_login(launch: Launch) -> Launch:
    """Note that the gateway may carry the login, unless it is withheld already."""
    return replace(launch, env={_LOGIN: "passed", **launch.env})


def login_is_withheld(env: Mapping[str, str]) -> bool:
    return env.get(_LOGIN) == "withheld"


def cloud_credentials(env: Mapping[str, str], inherit_env: Sequence[str]) -> list[str]:
    """The names to hide from the shell tool. They are plain words, safe in a shell script."""
    return [
        name
        for name in sorted(env)
        if _CLOUD.fullmatch(name)
        and not _PLACE.search(name)
        and not any(fnmatchcase(name, glob) for glob in inherit_env)
    ]


def project_root(env: Mapping[str, str], cwd: Path) -> Path:
    """How far a folder's links may lead: its repository, unless that holds the user's home."""
    root = up_to_root(cwd)[0]
    if in_repository(cwd) and not user_home(env).resolve().is_relative_to(root):
        return root
    return cwd.resolve()


def stays_in(path: Path, *directories: Path) -> bool:
    """Whether the path, with its links resolved, is in one of the directories."""
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(os.path.realpath(directory)) for directory in directories)
