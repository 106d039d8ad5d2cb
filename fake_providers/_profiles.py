"""The agents that can be played."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._agent import Agent

# The first version of each is the default.
VERSIONS = {
    "fake": ("1.0.0",),
    "fake-claude": ("0.101.0",),
    "fake-codex": ("2.13.0",),
    "fake-gemini": ("0.72.0", "0.47.0"),
}


def checked_version(profile: str, version: str | None) -> str:
    if profile not in VERSIONS:
        raise ValueError(f'there is no profile "{profile}". Choose from: {", ".join(VERSIONS)}')
    known = VERSIONS[profile]
    if version is not None and version not in known:
        raise ValueError(f'{profile} has no version "{version}". Choose from: {", ".join(known)}')
    return version or known[0]


def agent_class(profile: str) -> "type[Agent]":
    name = profile.partition("-")[2] or "agent"
    found: type[Agent] = getattr(import_module(f"._{name}", __package__), name.capitalize())
    return found
