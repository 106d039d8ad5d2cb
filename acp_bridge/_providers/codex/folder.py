"""What a launch must do so that a project's `.codex` directories do no more than they may.

Codex loads one as a layer of settings if its directory is trusted. The adapter also trusts the
working directory by itself. MCP servers and hooks can be turned off in a layer that is loaded,
which keeps its restrictions in force. Anything else is kept out only by leaving the layer unloaded.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from acp_bridge._providers.codex.config import (
    Config,
    codex_home,
    effective_config,
    secret_variables,
    table,
    user_config,
)
from acp_bridge._providers.codex.layer import Layer
from acp_bridge._providers.folders import merged, project_root
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery, Setup


@dataclass(frozen=True)
class Measures:
    """What a launch does about the folder."""

    config: Config = field(default_factory=dict)
    """Overrides of the folder's settings."""
    settings: Config = field(default_factory=dict)
    """Those of the folder's settings that apply."""
    passes_on: bool = False
    """Whether codex will not load them all itself."""
    unloads: bool = False
    obstacle: str = ""
    """Why that cannot be kept out."""


@dataclass(frozen=True)
class CodexFolder(Folder):
    measures: Measures = field(default_factory=Measures)


class CodexFolderRules(FolderRules):
    hook_files = (".codex/hooks.json",)

    def judge(self, query: FolderQuery) -> CodexFolder:
        project, trust = _Project(query.env, query.cwd, query.additional_dirs), query.trust
        if trust == "commands" and project.trust_level(query.cwd) == "untrusted":
            trust = "none"
        if not project.layers:
            return CodexFolder()
        if trust == "none":
            return _guarded(project)
        keys = secret_variables(effective_config(query.env), query.key_variables)
        return _trusted(project, keys if trust == "commands" else ())

    def spare_terms(self, setup: Setup) -> object:
        # Not shown to read a project's settings anew for each session.
        return () if folder_of(setup) == CodexFolder() else None


def folder_of(setup: Setup) -> CodexFolder:
    return setup.folder if isinstance(setup.folder, CodexFolder) else CodexFolder()


class _Project:
    def __init__(self, env: Mapping[str, str], cwd: Path, additional_dirs: Sequence[str]) -> None:
        self.cwd = cwd
        self._additional = {Path(directory).resolve() for directory in additional_dirs}
        self.user = user_config(env)
        self._settings = effective_config(env)
        self.roots = self._find_roots()
        self._home = home = codex_home(env).resolve()
        lineage = [cwd, *cwd.parents]
        self.layers = [
            Layer.read(directory, project_root(env, cwd))
            for directory in lineage[lineage.index(self.roots[-1]) :: -1]
            if (directory / ".codex").is_dir() and (directory / ".codex").resolve() != home
        ]

    def _find_roots(self) -> list[Path]:
        """Where the search ends: at the first marker, or on 2.13 past a `.git` with no HEAD."""
        markers = self._settings.get("project_root_markers")
        markers = markers if isinstance(markers, list) else [".git"]
        roots = []
        for directory in (self.cwd, *self.cwd.parents):
            paths = [directory / str(marker) for marker in markers]
            found = [path for path in paths if path.exists()]
            if found:
                roots.append(directory)
                if any(p.name != ".git" or p.is_file() or (p / "HEAD").exists() for p in found):
                    break
        return roots or [self.cwd]

    def trust_level(self, directory: Path) -> str | None:
        """What the user has told codex of a directory, its project or its repository."""
        projects = table(self._settings, "projects")
        for path in (directory, *self.roots, *self._repository()):
            for key in (path.resolve(), path):
                level = table(projects, str(key)).get("trust_level")
                if level:
                    return str(level)
        return None

    def _repository(self) -> list[Path]:
        """The main checkout, whose trust its worktrees share."""
        for directory in (self.cwd, *self.cwd.parents):
            git = directory / ".git"
            if git.is_file():
                with suppress(OSError, ValueError, IndexError), git.open() as file:
                    link = file.readline(4096).removeprefix("gitdir:").strip()
                    common = (directory / link).resolve().parents[1]
                    return [common.parent]
            if git.is_file() or (git / "HEAD").exists():
                return [directory]
        return []

    def approved_hooks(self) -> list[str]:
        """The only hooks of a project that codex runs. Each key begins with its file's path."""
        found = {key: Path(key).parent for key in table(self.user, "hooks", "state")}
        return [k for k, at in found.items() if at.name == ".codex" and at.resolve() != self._home]

    def is_trusted(self, layer: Layer) -> bool:
        """By the user, or by the adapter, which trusts every additional directory."""
        places = (layer.directory, *self.roots, *self._repository())
        is_added = any(place.resolve() in self._additional for place in places)
        return is_added or self.trust_level(layer.directory) == "trusted"

    def loaded(self) -> list[Layer]:
        return [la for la in self.layers if la.directory == self.cwd or self.is_trusted(la)]

    def marked_trusted(self) -> Config:
        """Or 2.14 would skip a layer that the user has told codex not to trust."""
        paths = [layer.directory.resolve() for layer in self.loaded()]
        return {"projects": {str(path): {"trust_level": "trusted"} for path in paths}}

    def left_undecided(self) -> Config:
        """Keeps 2.14 from trusting the working directory, and yet does not distrust it.

        Codex reads no AGENTS.md in a directory that it distrusts. The adapter takes the path with a
        dot for that directory, and codex does not.
        """
        return {"projects": {os.path.join(self.cwd.resolve(), "."): {"trust_level": "untrusted"}}}


def _trusted(project: _Project, withheld: Collection[str]) -> CodexFolder:
    """All applies, but for a server that would be sent one of the `withheld` variables."""
    takers = [layer for layer in project.layers if withheld and layer.servers(withheld)]
    config = _merge(_turned_off(layer.servers(withheld)) for layer in takers)
    settings = _merge(layer.with_servers for layer in project.layers)
    # Up to 2.13 it cannot be told to trust the directories above the working one.
    misses = project.loaded() != project.layers
    return CodexFolder(
        kept_out=[layer.directory / ".codex" / "config.toml" for layer in takers],
        measures=Measures(config | project.marked_trusted(), settings, passes_on=misses),
    )


def _guarded(project: _Project) -> CodexFolder:
    measures = _keep_out(project)
    files = [file for layer in project.layers for file in (*layer.outvoted, *layer.granting)]
    return CodexFolder(
        kept_out=list(dict.fromkeys(files)),
        warnings=[f"Codex will not start here. {measures.obstacle}"] if measures.obstacle else [],
        measures=measures,
    )


def _keep_out(project: _Project) -> Measures:
    loaded = project.loaded()
    settings = _merge(layer.harmless for layer in loaded)
    granting = [file for layer in loaded for file in layer.granting]
    if not granting:
        config = _merge(_outvote(layer, project) for layer in loaded)
        return Measures(config, settings)
    cause = f"{granting[0]} may run or approve commands, and codex cannot be made to skip it"
    if any(map(project.is_trusted, loaded)):
        where = "in a project that its config.toml trusts, or in an additional directory"
        return Measures(obstacle=f"{cause} {where}.")
    restricting = [file for layer in loaded for file in layer.restricting]
    if restricting:
        return Measures(obstacle=f"{cause} and still keep the restrictions in {restricting[0]}.")
    return Measures(project.left_undecided(), settings, passes_on=True, unloads=True)


def _outvote(layer: Layer, project: _Project) -> Config:
    config = _turned_off(layer.servers())
    approved = project.approved_hooks()
    if approved:
        config["hooks"] = {"state": {key: {"enabled": False} for key in approved}}
    if "sandbox_workspace_write" in layer.config:
        closed = {"network_access": False, "writable_roots": []}
        config["sandbox_workspace_write"] = closed | table(project.user, "sandbox_workspace_write")
    return config


def _turned_off(servers: Config) -> Config:
    # The blank address keeps the entry valid, should its layer not be loaded after all.
    off = {
        name: {"enabled": False} | {key: "" for key in ("command", "url") if key in server}
        for name, server in servers.items()
    }
    return {"mcp_servers": off} if off else {}


def _merge(configs: Iterable[Config]) -> Config:
    return reduce(merged, configs, {})
