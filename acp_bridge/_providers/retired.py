"""Versions of a CLI that are too old to be run.

An npm package states its version in a file. A wrapper script or a native build tells it only once
it has started, and that is remembered for as long as the file stays the same.
"""

import os
from pathlib import Path

from acp_bridge._acp.agent import parse_version
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import AgentInfo
from acp_bridge._model.values import dig
from acp_bridge._providers.node import manifest_of
from acp_bridge._providers.profile import Package

_told_versions: dict[tuple[str, float], str] = {}


class PassedOverError(BridgeError):
    """The program on PATH has proved to be retired. Another start will use the pinned version."""


def version_of(package: Package, executable: str) -> str | None:
    """None if there is no telling without starting it. Call it in a thread."""
    manifest = manifest_of(executable)
    # A wrapper script may lie under some other project's package.json.
    is_build = package.binary and Path(executable).match(package.binary)
    if is_build or dig(manifest, "bin", package.executable):
        version = dig(manifest, "version")
        return version if isinstance(version, str) else None
    return _told_versions.get(_identity(executable))


def remember(executable: str, version: str) -> None:
    """Note the version that a program gave when it started. Call it in a thread."""
    _told_versions[_identity(executable)] = version


def is_retired(package: Package, version: str | None) -> bool:
    return () < parse_version(version) < parse_version(package.oldest)


def says_it_is_retired(package: Package, agent: AgentInfo) -> bool:
    """Someone's own build on a built-in's base has a name, and so versions, of its own."""
    is_the_package = (agent.name or "").rpartition("/")[2] == package.name.rpartition("/")[2]
    return is_the_package and is_retired(package, agent.version)


def refuse_retired_package(package: Package, executable: str) -> None:
    """For a program that was given as the command. Call it in a thread."""
    is_the_package = dig(manifest_of(executable), "name") in (package.name, package.replaces or "")
    version = version_of(package, executable) if is_the_package else None
    if is_retired(package, version):
        message = f"{too_old(package, executable, version)}. {upgrade_step(package)}"
        raise BridgeError("unsupported", message)


def too_old(package: Package, program: str, version: str | None) -> str:
    number = ".".join(map(str, parse_version(version)))
    return f"{program} is version {number}, and the bridge needs {package.oldest} or later"


def upgrade_step(package: Package) -> str:
    install = f"npm install -g {package.name}@{package.version}"
    if package.replaces:  # npm will not overwrite another package's executable.
        install = f"npm uninstall -g {package.replaces} && {install}"
    return f"Upgrade it: {install}"


def _identity(executable: str) -> tuple[str, float]:
    try:
        return executable, os.stat(executable).st_mtime
    except OSError:  # An upgrade may have just removed it.
        return executable, 0
