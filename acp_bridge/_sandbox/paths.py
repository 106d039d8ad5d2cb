"""The one list of what a confined process may read and write. Both back ends enforce it."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._sandbox import settings
from acp_bridge._sandbox.programs import SYSTEM, Programs, words_of
from acp_bridge._sandbox.scope import Scope, inside, real, text_in

# Links into /run or /var, without which no name resolves or no program starts.
_SYSTEM_LINKS = ("/etc/resolv.conf", "/etc/localtime", "/run/current-system", "/var/lib/snapd")
# Not the whole of .cargo, .gradle, .m2 or .local/share/uv, since those hold tokens.
_TOOL_CHAINS = """
    .asdf .bun/bin .bun/install/global .cargo/bin .cargo/config.toml .config/mise/config.toml
    .deno/bin .fnm .ghcup .goenv .jenv .local/pipx .local/share/fnm .local/share/mise
    .local/share/pipx .local/share/pnpm .local/share/uv/python .local/share/uv/tools .nix-profile
    .nodenv .nvm .pyenv .rbenv .rustup .rvm .sdkman .tool-versions .volta sdk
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
_FILE_IN_GIT_CONFIG = re.compile(
    r"(?im)^\s*(?:path|excludesfile|attributesfile|hookspath) *=([^;#\n]+)"
)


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
    swept: Sequence[Path] = ()
    """Those of these directories that its housekeeping removes if they are empty."""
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
    launch: Launch, programs: Programs, agent: AgentPaths, given: Paths, *, writable: bool
) -> Paths:
    """`given` has the paths that the caller added."""
    scope, home = programs.scope, programs.scope.homes[0]
    named = _named_by_the_user(launch, programs, agent)
    read = [*SYSTEM, *map(Path, _SYSTEM_LINKS), *scope.readable, *agent.read, *agent.settings]
    write = [path for path in agent.state if not scope.holds_a_home(path)]
    for name, refreshed in (_CLOUDS[cloud] for cloud in agent.clouds):
        read.append(home / name)
        write += [home / name / part for part in refreshed]

    protected = [*agent.settings, *given.protected]
    # A hook's script may lie among the agent's state, and runs unconfined under its own CLI.
    for script in (path for path in programs.read if inside(path, write)):
        protected.append(script if script.parent in write else script.parent)
    for repository in scope.repositories:
        protected += repository.run_by_git()
        write += repository.written_by_git() if writable else []
    if writable:
        write += scope.workplaces
    else:
        protected += [place for place in scope.workplaces if place not in map(real, given.write)]

    chosen = [real(path) for path in (*given.read, *given.write)]
    hidden = [*scope.hidden, *(path / ".env" for path in named if os.path.isfile(path / ".env"))]
    hidden += [home for home in scope.homes if not inside(home, [*scope.workplaces, *chosen])]
    return Paths(
        read=_unique([*read, *named, *given.read]),
        write=_unique([*write, *given.write]),
        protected=_unique(protected),
        hidden=_unique(path for path in hidden if real(path) not in chosen),
        scratch=_unique(agent.scratch),
        listed=_unique(programs.listed),
    )


def with_shared_git_directories(paths: Paths, scope: Scope) -> Paths:
    """For a back end that can protect files in a writable directory.

    In a linked worktree, commands such as `git rebase` take a lock beside the hooks and settings.
    """
    for repository in scope.repositories:
        if repository.own != repository.common:
            protected = (*paths.protected, *repository.kept_by_other_checkouts())
            paths = replace(paths, write=(*paths.write, repository.common), protected=protected)
    return paths


def _named_by_the_user(launch: Launch, programs: Programs, agent: AgentPaths) -> list[Path]:
    """What the user's own set-up leads to: programs, tool chains, links and named files."""
    scope = programs.scope
    programs.add_search_path()
    # A Python project's own environment is most often made from the host's interpreter.
    programs.add_command([os.path.realpath(sys.executable), *launch.command])
    for command in settings.commands_in(list(agent.parsed.values())):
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
    return [path for path in _unique(named) if os.path.exists(path) and scope.may_grant(path)]


def _named_by_variables(env: Mapping[str, str]) -> Iterator[Path]:
    """Certificates, a cloud's key file, a library path, a socket and the like."""
    for name, value in env.items():
        if not settings.NAMES_NO_FILE.fullmatch(name):
            # A variable such as NODE_OPTIONS has its files among flags.
            separator = "[= ]" if name.endswith("_OPTIONS") else os.pathsep
            for part in re.split(separator, value.removeprefix("unix://")):
                if os.path.isabs(part) and os.path.exists(part):
                    yield Path(part)


def _git_settings(env: Mapping[str, str], scope: Scope, programs: Programs) -> list[Path]:
    """Git stops at a settings file that is there and cannot be read. Its credentials stay out."""
    directory = Path(env.get("XDG_CONFIG_HOME") or scope.homes[0] / ".config", "git")
    found = [scope.homes[0] / ".gitconfig"]
    found += [directory / name for name in ("config", "ignore", "attributes")]

    def named_in(file: Path) -> Iterator[Path]:
        for name in _FILE_IN_GIT_CONFIG.findall(text_in(file)):
            yield Path(os.path.normpath(file.parent / programs.expanded(name.strip(' \t\r"'))))

    if scope.repository:
        # An agent may have written this one, so it can name only what is plainly git's.
        own = named_in(scope.repository.common / "config")
        found += [path for path in own if re.search("gitconfig|gitignore", path.name)]
    for file in found:  # The list grows as it is read.
        if not scope.controls(file):
            found += [path for path in named_in(file) if path not in found]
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


def _unique(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(paths))


def _nearest(path: Path, places: Iterable[Path]) -> int:
    """How deep the nearest of the places lies that holds the path, or 0 if none does."""
    holding = (place for place in map(real, places) if path.is_relative_to(place))
    return max((len(place.parts) for place in holding), default=0)
