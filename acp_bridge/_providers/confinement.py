"""Whether a provider's process is confined, and to what. What touches files runs in a thread."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Launch
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.folders import found, home_of, json_files, up_to_root, user_home
from acp_bridge._providers.setup import Rights, Setup
from acp_bridge._sandbox import confine, guards, settings
from acp_bridge._sandbox.confine import Backend, Confined
from acp_bridge._sandbox.paths import AgentPaths, Paths, paths_for, with_shared_git_directories
from acp_bridge._sandbox.programs import Programs, script_text
from acp_bridge._sandbox.scope import Scope

_HOLD_SKILLS = (".agents", "extensions", "installed-plugins", "plugins", "skills")
_FILE_ERROR = re.compile(r"(?i)EACCES|ENOENT|EROFS|no such file|permission denied|read-only file")


@dataclass(frozen=True)
class Fence:
    """All that decides how one process is confined. Equal fences confine alike."""

    backend: Backend
    scope: Scope
    agent: AgentPaths
    paths: Paths
    env: Mapping[str, str]

    def entered(self, launch: Launch) -> AbstractContextManager[Confined]:
        launch = replace(launch, env=self.env)
        return confine.confined(self.backend, launch, self.scope, self.agent, self.paths)


def is_exempt(provider: Provider) -> bool:
    """Whether it runs unconfined by choice, so that "write" grants as "all" does."""
    if provider.sandbox is not None:
        return provider.sandbox is False
    return is_fake(_command_of(provider)) and not profile_of(provider).state_paths


def is_confinable(provider: Provider) -> bool:
    """Whether it is meant to be confined, and its own files are known well enough for that."""
    profile = profile_of(provider)
    is_known = bool(provider.sandbox or provider.base or profile.state_paths)
    return is_known and not is_exempt(provider)


def is_to_be_confined(provider: Provider, rights: Rights) -> bool:
    return is_confinable(provider) and (rights != "all" or bool(provider.sandbox))


def is_fake(command: Sequence[str]) -> bool:
    return ("-m", "fake_providers") in pairwise(command)


def choose_backend(
    provider: Provider, executable: Path, scope: Scope, rights: Rights
) -> Backend | str:
    """The back end that would hold these rights, or else why there is none."""
    footprint, name = profile_of(provider).footprint, provider.name
    if not is_confinable(provider):
        return (
            f"It is not known where {name} keeps its own files. Give traits.state_paths, which "
            "`acp-bridge verify` finds for you."
        )
    if rights == "write":
        for place in filter(scope.holds_a_home, scope.workplaces):
            return f"{place} is your home or holds it. Work in a directory inside it."
    nested, bundled = footprint.starts_bubblewrap, footprint.bundled_bubblewrap(executable)
    backend = confine.find_backend(scope, nested=nested, bundled=bundled)
    if backend:
        return backend
    if nested:
        return f"{name} can be confined only by bubblewrap, which does not work here."
    return "This system has neither a working bubblewrap nor Landlock (Linux 5.19 or later)."


def fence_for(
    provider: Provider, launch: Launch, setup: Setup, scope: Scope
) -> tuple[Fence | None, list[str]]:
    """How to confine a launch, if at all, and what the caller must be told about that."""
    needs_one = setup.rights == "write" and not is_exempt(provider)
    if not (needs_one or setup.to_be_confined):
        return None, []
    chosen = choose_backend(provider, Path(launch.command[0]), scope, setup.rights)
    if isinstance(chosen, Backend):
        return _fence(provider, launch, setup, scope, chosen)
    if needs_one:
        message = f'permissions="write" needs a sandbox. {chosen} Or use "ask" or "all".'
        raise BridgeError("unsupported", message)
    if provider.sandbox:
        message = f"{provider.name} was given a sandbox, and cannot have one. {chosen}"
        raise BridgeError("unsupported", message)
    return None, [
        f"{provider.name} runs without a sandbox. {chosen} The policy decides only what the "
        "agent asks about: what it does unasked can read your home, and what its own settings "
        "allow can change any of your files."
    ]


def blame_sandbox(error: BridgeError, confined: Confined) -> None:
    """Add advice to the error of a failed start, if the want of a path may be its cause."""
    # An agent that lacks a path may also exit in silence.
    if error.kind == "provider_crashed" or _FILE_ERROR.search(error.message):
        error.message += (
            f"\nIt ran in a sandbox ({confined.summary.backend}), where most of your home is "
            "hidden. If it needs a further path, allow that with sandbox=Sandbox(read=[PATH]) or "
            "Sandbox(write=[PATH]) on the provider, or pass --allow-read or --allow-write."
        )


def readable_elsewhere(
    provider: Provider, launch: Launch, setup: Setup, scope: Scope
) -> list[Path]:
    """What "read" covers outside the folder: the caller's own paths, and the user's skills."""
    added, agent = added_paths(provider), _agent_paths(provider, launch, scope, setup)
    skills = [path for path in agent.settings if path.name in _HOLD_SKILLS]
    linked = [link for path in skills for link in settings.links_in(path) if scope.may_grant(link)]
    return [*added.read, *added.write, *skills, *linked]


def added_paths(provider: Provider) -> Paths:
    """Those of the provider's `sandbox`."""
    if not provider.sandbox:
        return Paths()
    read, write = (
        tuple(Path(os.path.expanduser(path)).absolute() for path in paths)
        for paths in (provider.sandbox.read, provider.sandbox.write)
    )
    return Paths(read=read, write=write)


def _fence(
    provider: Provider, launch: Launch, setup: Setup, scope: Scope, backend: Backend
) -> tuple[Fence, list[str]]:
    given = added_paths(provider)
    for path in (*given.read, *given.write):
        if not os.path.exists(path):
            message = f"The sandbox is to allow {path}, which does not exist. Create it."
            raise BridgeError("invalid_argument", message)
    agent, env = _agent_paths(provider, launch, scope, setup), dict(launch.env)
    caches = confine.caches(env, agent, setup.cache_dir, provider.base or "other")
    env |= {name: str(path) for name, path in caches.items()}
    agent = replace(agent, state=[*agent.state, *caches.values()])
    if agent.login_is_in_keyring or confine.BUS in (*provider.env, *provider.inherit_env):
        agent = replace(agent, read=[*agent.read, *confine.bus_in(env)])
    else:
        env.pop(confine.BUS, None)
    # The bridge runs the CLIs that it has installed, and not always confined.
    given = replace(given, protected=(setup.cache_dir,))
    writable = setup.rights != "read"
    programs = Programs(scope, env)
    paths = paths_for(replace(launch, env=env), programs, agent, given, writable=writable)
    if writable and backend.bwrap:
        paths = with_shared_git_directories(paths, scope)

    # A folder's hooks must be able to run too, though nothing is granted on their word.
    places = up_to_root(scope.folder) if scope.repository else [scope.folder]
    rules = profile_of(provider).folder
    globs = rules.hook_files if rules and setup.trust != "none" else ()
    notices = guards.check({**agent.parsed, **json_files(*found(places, *globs))}, paths, programs)
    notices += confine.gaps(backend, scope, paths)
    if agent.login_is_in_keyring and confine.BUS in env:
        notices.append(
            "The agent's login is in your keyring, so it can reach your session bus, and through "
            "that leave the sandbox. Give it a key instead to close that way."
        )
    return Fence(backend, scope, agent, paths, env), notices


def _agent_paths(provider: Provider, launch: Launch, scope: Scope, setup: Setup) -> AgentPaths:
    profile, env, home = profile_of(provider), launch.env, user_home(launch.env)
    agent = AgentPaths()
    if not is_fake(launch.command):
        agent = profile.footprint.own_paths(env, scope.folder, setup)
    state = [*agent.state, *(home / path.removeprefix("~/") for path in profile.state_paths)]
    if not provider.base and profile.home_variable and profile.home_variable in env:
        state.append(Path(env[profile.home_variable]))
    # A spare starts in the first, whichever folder it is for. The second has shells' wrappers.
    read = [*agent.read, setup.cache_dir / "empty", setup.cache_dir / "tool-shell"]
    if _runs_a_fake(launch.command):
        usual = home_of(env, "XDG_STATE_HOME", ".local/state") / "fake-providers"
        state.append(Path(env.get("FAKE_PROVIDER_HOME") or usual))
        read.append(Path(__file__).parents[2] / "fake_providers")
    servers = [
        {"command": server.command, "args": list(server.args), "env": dict(server.env)}
        for server in provider.mcp_servers
    ]
    parsed = {**agent.parsed, Path("mcp_servers"): servers}
    return replace(agent, state=state, read=read, parsed=parsed)


def _runs_a_fake(command: Sequence[str]) -> bool:
    """Tests often put a script on PATH that plays a real CLI with one of the fakes."""
    return is_fake(command) or "fake_providers" in script_text(Path(command[0]))


def _command_of(provider: Provider) -> Sequence[str]:
    return provider.command or profile_of(provider).command
