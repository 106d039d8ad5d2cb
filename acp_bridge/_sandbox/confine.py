"""Choosing a back end, and what a confined process needs for as long as it lives."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from acp_bridge._model.types import Confinement, Launch
from acp_bridge._sandbox import bubblewrap, landlock
from acp_bridge._sandbox.paths import AgentPaths, Paths
from acp_bridge._sandbox.scope import Scope, inside, real
from acp_bridge._transport.leftovers import Leftovers, is_diverted, pinned

logger = logging.getLogger("acp_bridge")

BUS = "DBUS_SESSION_BUS_ADDRESS"
_CACHES = ("CARGO_HOME", "GOMODCACHE", "NODE_COMPILE_CACHE", "XDG_CACHE_HOME", "npm_config_cache")
_TEMPORARY = ("TMPDIR", "TMP", "TEMP")


@dataclass(frozen=True)
class Backend:
    bwrap: str | None
    """The path of bubblewrap, or None for Landlock."""


@dataclass(frozen=True)
class Confined:
    launch: Launch
    """With the back end's command in front."""
    summary: Confinement
    versions: Mapping[Path, tuple[int, int] | None]
    """Of the files that bubblewrap keeps read-only among writable ones, as the process started."""
    leftovers: Leftovers

    def has_lost_its_hold(self) -> bool:
        """A mount ends when its file is replaced from outside, as `git config` and editors do."""
        return any(_version(path) != version for path, version in self.versions.items())


def find_backend(scope: Scope, *, nested: bool, bundled: Sequence[Path] = ()) -> Backend | None:
    """`nested` is for an agent that starts bubblewrap itself, which Landlock forbids."""
    if sys.platform != "linux":
        return None
    # It runs unconfined, so it must not be one that an agent could have put into the folder.
    search = [entry for entry in os.get_exec_path() if not scope.controls(Path(entry).absolute())]
    installed = shutil.which("bwrap", path=os.pathsep.join(search))
    copies = [str(path) for path in bundled if not scope.controls(path)]
    for program in filter(None, [installed, *copies]):
        if bubblewrap.works(program, nested=nested):
            return Backend(program)
    if not nested and landlock.version() >= landlock.OLDEST_VERSION:
        return Backend(None)
    return None


def caches(
    env: Mapping[str, str], agent: AgentPaths, cache_dir: Path, agent_name: str
) -> dict[str, Path]:
    """Caches hold code, so only the confined processes of one agent may share them."""
    found = {}
    for name in (*_CACHES, *agent.cache_variables):
        parent = Path(env[name]) if os.path.isabs(env.get(name, "")) else cache_dir / "tools" / name
        found[name] = parent / f"confined-{agent_name}"
    return found


def bus_in(env: Mapping[str, str]) -> list[Path]:
    """The session bus's socket, unless it is an abstract one."""
    path = env.get(BUS, "").partition("unix:path=")[2].partition(",")[0]
    return [Path(path)] if path else []


@contextmanager
def confined(
    backend: Backend, launch: Launch, scope: Scope, agent: AgentPaths, paths: Paths
) -> Iterator[Confined]:
    """Enter it just before the process starts, and leave it once the process has gone."""
    # Only what exists can be granted.
    for directory in (*agent.state, *agent.scratch, *agent.expected):
        if not os.path.lexists(directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if directory in agent.swept:  # Another of its processes could remove it under this one.
            with suppress(OSError):  # It is there already, or the agent cannot write here either.
                (directory / ".keep").touch(mode=0o600, exist_ok=False)  # So it follows no link.
    with ExitStack() as stack:
        parent = launch.env.get("TMPDIR", "")
        private = tempfile.TemporaryDirectory(
            prefix="acp-", dir=parent if os.path.isdir(parent) else None, ignore_cleanup_errors=True
        )
        temporary = stack.enter_context(private)
        paths = replace(paths, write=(*paths.write, Path(temporary)))
        versions, stand_ins, own = {}, {}, [temporary]
        if backend.bwrap:
            from acp_bridge._sandbox.placeholders import standing_in  # It needs POSIX to import.

            stand_ins = _stand_ins(agent, scope, paths)
            stack.enter_context(standing_in(stand_ins))
            writable = [real(path) for path in paths.write]
            held = [p for p in paths.protected if os.path.isfile(p) and inside(real(p), writable)]
            versions = {path: _version(path) for path in held}
            home = Path(launch.env.get("HOME") or scope.homes[0]).absolute()
            front = bubblewrap.command(backend.bwrap, paths, launch.cwd, home, temporary)
        else:
            closes_sockets = bool(_services()) and not _sockets_in(paths)
            front = landlock.command(paths, scope.workplaces, closes_sockets=closes_sockets)
        for repository in scope.repositories:
            redirection = Path(pinned(repository.common / "commondir"))
            if inside(repository.common, paths.write) and not os.path.lexists(redirection):
                stack.callback(_remove_redirection, redirection)
                own.append(str(redirection))
        env = {**launch.env, **dict.fromkeys(_TEMPORARY, temporary)}
        launch = replace(launch, command=[*front, *launch.command], env=env)
        leftovers = Leftovers([pinned(path) for path in own], [pinned(path) for path in stand_ins])
        yield Confined(launch, _summary(backend, paths), versions, leftovers)


def _remove_redirection(redirection: Path) -> None:
    """A new `commondir` would send git to hooks and settings of the agent's own making."""
    if is_diverted(redirection):
        logger.warning("%s has become a link, which an agent may have made.", redirection.parent)
    elif os.path.lexists(redirection):
        redirection.unlink(missing_ok=True)
        logger.warning("Removed %s, which an agent had made.", redirection)


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def gaps(backend: Backend, scope: Scope, paths: Paths) -> list[str]:
    """What this back end cannot hold here, of all that the user was promised."""
    if backend.bwrap:
        return []
    found = []
    whole = [*scope.workplaces, *map(real, paths.write)]
    exposed = [str(path) for path in scope.hidden if inside(path, whole) and os.path.exists(path)]
    if exposed:
        found.append(
            f"Landlock cannot hide {', '.join(exposed)} from the agent, which works in a directory "
            "that holds it. Move it elsewhere, or install bubblewrap."
        )
    services = _services() if _sockets_in(paths) else []
    if services:
        found.append(
            f"Landlock cannot let the agent use one socket without all the others, such as "
            f"{services[0]}, through which it could leave the sandbox. Install bubblewrap."
        )
    if landlock.version() < landlock.GOVERNS_TRUNCATION:
        found.append(
            "Before Linux 6.2, Landlock cannot keep the agent from emptying a file outside the "
            "sandbox. Install bubblewrap."
        )
    return found


def _stand_ins(agent: AgentPaths, scope: Scope, paths: Paths) -> dict[Path, str]:
    """The settings that the agent could make if they are missing, each with a harmless text."""
    settings = list(agent.settings)
    settings += [repository.common / "hooks" for repository in scope.repositories]
    writable = [real(path) for path in paths.write]
    exposed = [path for path in settings if inside(real(path.parent), writable)]
    blank = {path: "{}" if path.suffix in (".json", ".jsonc") else "" for path in exposed}
    return {**blank, **agent.stand_ins}


def _services() -> list[Path]:
    """The sockets here through which a command could be run outside the sandbox."""
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    names = ("bus", "docker.sock", "podman/podman.sock", "systemd/private")
    sockets = [place / name for place in (runtime, Path("/run")) for name in names]
    sockets += [*bus_in(os.environ), Path(f"/tmp/tmux-{os.getuid()}/default")]
    return [path for path in sockets if os.access(path, os.W_OK)]


def _sockets_in(paths: Paths) -> list[Path]:
    return [
        path for path in (*paths.read, *paths.write) if os.path.exists(path) and path.is_socket()
    ]


def _summary(backend: Backend, paths: Paths) -> Confinement:
    write = _outermost([*paths.write, *paths.scratch])
    read = [path for path in _outermost(paths.read) if not inside(path, write)]
    return Confinement(
        backend="bubblewrap" if backend.bwrap else "landlock",
        read=tuple(map(str, read)),
        write=tuple(map(str, write)),
    )


def _outermost(paths: Sequence[Path]) -> list[Path]:
    present = {real(path) for path in paths if os.path.exists(path)}
    return sorted(path for path in present if present.isdisjoint(path.parents))
