"""The one list of what a confined process may read and write. Both back ends enforce it."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acp_bridge._errors import BridgeError, quote
from acp_bridge._sandbox import settings
from acp_bridge._sandbox.programs import SYSTEM, Programs, words_of
from acp_bridge._sandbox.scope import Scope, inside, real, text_in
from acp_bridge._types import Launch

# Links into /run or /var, without which no name resolves or no program starts.
_SYSTEM_LINKS = ("/etc/resolv.conf", "/etc/localtime", "/run/current-system", "/var/lib/snapd")
# Not the whole of .cargo, .gradle, .m2 or .local/share/uv, since those hold tokens.
_TOOL_CHAINS = """
    .asdf .bun/bin .bun/install/global .cargo/bin .cargo/config.toml .config/mise .deno/bin .fnm
    .ghcup .goenv .jenv .local/pipx .local/share/fnm .local/share/mise .local/share/pipx
    .local/share/pnpm .local/share/uv/python .local/share/uv/tools .nix-profile .nodenv .nvm
    .pyenv .rbenv .rustup .rvm .sdkman .tool-versions .volta sdk
"""
_INSTRUCTIONS = ("AGENTS.md", "CLAUDE.md", "CLAUDE.local.md", "GEMINI.md", "QWEN.md")
# For each cloud, the directory of its credentials and the parts that a refresh writes to.
_CLOUDS = {
    "aws": (".aws", ["cli/cache", "login/cache", "sso/cache"]),
    "azure": (
        ".azure",
        ["az.sess", "commands", "logs", "msal_http_cache.bin", "msal_token_cache.json"],
    ),
    "google": (".config/gcloud", ["access_tokens.db", "logs"]),
}
_FILE_IN_GIT_CONFIG = re.compile(r"(?im)^\s*(?:path|excludesfile|attributesfile|hookspath) *=(.+)")


@dataclass(frozen=True)
class AgentPaths:
    """Where one agent keeps its own files. None of them need exist."""

    state: Sequence[Path] = ()
    """What it must be able to write. One that is missing is made, as a directory."""
    settings: Sequence[Path] = ()
    """What could make it run something later. They stay read-only, even among its state."""
    parsed: Mapping[Path, Any] = field(default_factory=dict)
    """The content of those settings files that may name hooks and MCP servers."""
    scratch: Sequence[Path] = ()
    """Directories in which it leaves code for itself. Each process gets its own: an empty
    one, or a copy of one that is among the settings."""
    read: Sequence[Path] = ()
    expected: Sequence[Path] = ()
    """Directories that it only reads, and yet would stop at if it could not make them."""
    stand_ins: Mapping[Path, str] = field(default_factory=dict)
    """Read-only files that it would stop at if it could not make them, each with a text for it."""
    cache_variables: Sequence[str] = ()
    """Its own variables for caches, beside the common ones."""
    clouds: Sequence[str] = ()
    """Those whose credentials it is set to use: aws, azure or google."""
    login_is_in_keyring: bool = False


@dataclass(frozen=True)
class Paths:
    """Where two entries cover a file, the one nearer to it decides."""

    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    protected: tuple[Path, ...] = ()
    """Read-only, although they may lie in something writable."""
    hidden: tuple[Path, ...] = ()
    """Unreadable, although they may lie in something readable."""
    scratch: tuple[Path, ...] = ()
    listed: tuple[Path, ...] = ()
    """Directories whose entries may be named, but not opened."""

    def allows(self, path: Path, *, writing: bool = False) -> bool:
        granted = [*self.write, *self.scratch, *(() if writing else self.read)]
        barred = [*self.hidden, *(self.protected if writing else ())]
        return _nearest(real(path), granted) > _nearest(real(path), barred)


def paths_for(
    launch: Launch, scope: Scope, agent: AgentPaths, given: Paths, *, writable: bool
) -> Paths:
    """`given` has the paths that the caller added. Raises if a guard hook could not run."""
    programs = Programs(scope, launch.env)
    programs.add_search_path()
    # A Python project's own environment is most often made from the host's interpreter.
    programs.add_command([os.path.realpath(sys.executable), *launch.command])
    for parsed in agent.parsed.values():
        for command in settings.commands_in(parsed):
            programs.add_command([command.text, *words_of(command.text)])

    named = [
        *programs.read,
        *(path for path in _named_by_variables(launch.env) if path not in agent.state),
        *(Path(word) for word in launch.command if os.path.isabs(word) and os.path.isfile(word)),
        *(scope.homes[0] / name for name in _TOOL_CHAINS.split()),
        *_git_settings(launch.env, scope, programs),
        *_instructions_above(scope, programs),
        *_named_by_settings(agent, programs),
    ]
    read = [*SYSTEM, *map(Path, _SYSTEM_LINKS), *scope.readable, *agent.read, *agent.settings]
    read += [path for path in named if not (scope.holds_a_home(path) or scope.controls(path))]
    write = [path for path in agent.state if not scope.holds_a_home(path)]
    for name, refreshed in (_CLOUDS[cloud] for cloud in agent.clouds):
        read.append(scope.homes[0] / name)
        write += [scope.homes[0] / name / part for part in refreshed]
    # A hook's script may lie among the agent's state, and runs unconfined under its own CLI.
    scripts = [path for path in programs.read if inside(path, write) and os.path.isfile(path)]
    protected = [*agent.settings, *scripts, *given.protected]
    if writable:
        write += scope.workplaces
        write += scope.repository.written_by_git() if scope.repository else []
        protected += scope.repository.run_by_git() if scope.repository else []
    else:
        protected += [place for place in scope.workplaces if place not in map(real, given.write)]
    chosen = [*scope.workplaces, *map(real, (*given.read, *given.write))]
    homes = [home for home in scope.homes if not inside(home, chosen)]
    paths = Paths(
        read=_unique([*read, *given.read]),
        write=_unique([*write, *given.write]),
        protected=_unique(protected),
        hidden=_unique([*scope.hidden, *homes, *programs.hidden], but=[*given.read, *given.write]),
        scratch=_unique(agent.scratch),
        listed=_unique(programs.listed),
    )
    _check_guards(agent, paths, programs)
    return paths


def _check_guards(agent: AgentPaths, paths: Paths, programs: Programs) -> None:
    """Agents go ahead when a hook breaks, so a guard that cannot run would guard nothing."""
    for source, parsed in agent.parsed.items():
        guards = [command.text for command in settings.commands_in(parsed) if command.guards]
        for need in (need for text in guards for need in settings.needs_of(text, programs)):
            how, flag = ("write", "--allow-write") if need.writes else ("read", "--allow-read")
            if not (need.writes or os.path.exists(need.path)):
                problem = f"needs {need.path}, which does not exist. Correct or remove the hook"
            elif not paths.allows(need.path, writing=need.writes):
                path = str(need.path if os.path.exists(need.path) else need.path.parent)
                problem = (
                    f"must {how} {need.path}, which is outside the sandbox. Allow that with "
                    f"sandbox=Sandbox({how}=[{quote(path)}]) on the provider, or {flag}"
                )
            else:
                continue
            message = f"A hook in {source} guards what the agent does, and {problem}."
            raise BridgeError("unsupported", message)


def _named_by_variables(env: Mapping[str, str]) -> Iterator[Path]:
    """Certificates, a cloud's key file, a library path, a socket and the like."""
    for name, value in env.items():
        if not settings.NAMES_NO_FILE.fullmatch(name):
            for part in value.removeprefix("unix://").split(os.pathsep):
                if os.path.isabs(part) and os.path.exists(part):
                    yield Path(part)


def _git_settings(env: Mapping[str, str], scope: Scope, programs: Programs) -> list[Path]:
    """Git stops at a settings file that is there and cannot be read. Its credentials stay out."""
    directory = Path(env.get("XDG_CONFIG_HOME") or scope.homes[0] / ".config", "git")
    found = [scope.homes[0] / ".gitconfig"]
    found += [directory / name for name in ("config", "ignore", "attributes")]
    for file in found:  # The list grows as it is read.
        for name in _FILE_IN_GIT_CONFIG.findall(text_in(file)):
            path = Path(os.path.normpath(file.parent / programs.expanded(name.strip(' \t\r"'))))
            if path not in found and not scope.controls(path):
                found.append(path)
    return found


def _instructions_above(scope: Scope, programs: Programs) -> Iterator[Path]:
    for place in scope.folder.parents:
        for path in (place / name for name in _INSTRUCTIONS):
            if os.path.isfile(path) and not scope.controls(path):
                yield path
                yield from settings.imports_of(path, programs)


def _named_by_settings(agent: AgentPaths, programs: Programs) -> Iterator[Path]:
    for name in settings.files_in(list(agent.parsed.values())):
        path = Path(programs.expanded(name))
        if path.is_absolute() and os.path.exists(path):
            yield path
    for path in agent.settings:
        yield from settings.links_in(path)
        yield from settings.imports_of(path, programs)


def _unique(paths: Iterable[Path], but: Sequence[Path] = ()) -> tuple[Path, ...]:
    left_out = set(map(real, but))
    return tuple(path for path in dict.fromkeys(paths) if not but or real(path) not in left_out)


def _nearest(path: Path, places: Iterable[Path]) -> int:
    """How deep the nearest of the places lies that holds the path, or 0 if none does."""
    holding = (place for place in map(real, places) if path.is_relative_to(place))
    return max((len(place.parts) for place in holding), default=0)
