"""What Claude Code would take from a folder, and whether the folder's trust covers that.

The CLI reads all of a folder or none of it. So a folder that holds anything to keep out is shut
out whole, and its instructions and restrictions are handed over instead. Its skills, commands and
agents are handed over as a plugin, if the trust covers them.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from acp_bridge._model.values import dig
from acp_bridge._providers.claude.plugin import Plugin, gather, rules_for_plugin
from acp_bridge._providers.claude.settings import (
    Reach,
    Settings,
    combined,
    commands,
    config_directory,
    reach_of,
    read_settings,
    read_text,
    restrictions,
    user_settings,
)
from acp_bridge._providers.folders import project_root, stays_in, user_home, without_granted
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery, Setup, Trust

_COVERED = {"none": ("harmless",), "commands": ("harmless", "commands")}
_FRONT_MATTER = re.compile(r"\s*---(.*?)\n---", re.DOTALL)
_ACTING_KEY = re.compile(
    r"^\s*(hooks|isolation|memory|mcp.?servers|permission.?mode|allowed.?tools)\s*:", re.I | re.M
)
_EFFORT_KEY = re.compile(r"^effort\s*:", re.MULTILINE)
_PLAIN_LINE = re.compile(r"[\w-]+\s*:|[-#\]]")
_INLINE_COMMAND = re.compile(r"(?<!\S)!`|```!")
_INSTRUCTION_FILES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s#])+)")
_IMPORT_DEPTH = 4


@dataclass(frozen=True)
class Findings:
    user: Settings = field(default_factory=dict)
    own: Settings = field(default_factory=dict)
    """The folder's settings, if the CLI is to read them."""
    handed_over: Settings = field(default_factory=dict)
    """What the CLI is given in their place, or on top of them."""
    server_files: tuple[Path, ...] = ()
    """The `.mcp.json` files that may run although the folder is shut out."""
    usual_model: str | None = None
    """The user's, if the adapter would take a shut-out folder's in its place."""
    plugin: Plugin | None = None
    """A shut-out folder's skills, commands and agents."""


class ClaudeFolderRules(FolderRules):
    hook_files = (".claude/settings*.json",)

    def judge(self, query: FolderQuery) -> Folder:
        return _judge(query.env, query.cwd, query.trust, query.granted)

    def spare_terms(self, setup: Setup) -> object:
        return ()  # The adapter starts the CLI for each session, in that session's directory.


def _judge(env: Mapping[str, str], cwd: Path, trust: Trust, granted: Sequence[str]) -> Folder:
    cwd, home = cwd.resolve(), user_home(env).resolve()
    users, user = config_directory(env).resolve(), user_settings(env)
    above = [cwd, *cwd.parents]
    root = next((place for place in above if os.path.exists(place / ".git")), None)
    checkout = _main_checkout(root) if root else cwd
    paths = [
        cwd / ".claude" / "settings.json",
        cwd / ".claude" / "settings.local.json",
        checkout / ".claude" / "settings.local.json",  # 0.101 keeps it in the main checkout.
    ]
    files = {path: read_settings(path) for path in paths if path != users / "settings.json"}
    own = combined(*(settings or {} for settings in files.values()))
    if trust == "all":
        return Folder(warnings=_effort_cap(user, own), findings=Findings(user, own))

    servers = [place / ".mcp.json" for place in reversed(above) if _has_servers(place)]
    project = above[: above.index(root) + 1] if root else above
    if home in project[1:]:  # the search for skills and agents stops short of it
        project = project[: project.index(home)]
    places = [place for place in dict.fromkeys([*project, checkout]) if place / ".claude" != users]
    extras = dict(extra for place in places for extra in _extras(place / ".claude"))
    needs: dict[Path, Reach] = {
        **{
            path: "all" if found is None else reach_of(without_granted(found, granted))
            for path, found in files.items()
        },
        **{path: "commands" for path in servers if path.parent != home},
        **extras,
    }
    handed_over: Settings = {}
    if trust == "none" and "sandbox" in own:  # a sandbox lets every command run unasked
        is_users = dig(user, "sandbox", "enabled") is True
        unasked = is_users and dig(user, "sandbox", "autoAllowBashIfSandboxed") is not False
        handed_over = {"sandbox": {"autoAllowBashIfSandboxed": unasked}}
    kept_out = [path for path, reach in needs.items() if reach not in _COVERED[trust]]
    if not kept_out:
        return Folder(warnings=_effort_cap(user), findings=Findings(user, own, handed_over))

    boundary = project_root(env, cwd)
    for path, settings in files.items():
        is_own = stays_in(path, path.parents[1], boundary)
        may_run = commands(settings or {}) if trust == "commands" and is_own else {}
        handed_over = combined(may_run, handed_over, restrictions(settings or {}, path.parents[1]))
    # The adapter reads these two itself, whatever the CLI reads.
    effort = own.get("effortLevel")
    if isinstance(effort, str):
        handed_over["effortLevel"] = user.get("effortLevel", effort)
    usual_model = str(user.get("model") or "default") if own.get("model") else None
    warnings = [
        f"{path} is not a JSON object, so none of its rules hold. Correct it."
        for path, settings in files.items()
        if settings is None
    ]
    plugin, strays = gather(places, extras, kept_out, boundary)
    warnings += [f"{path} is left out, since it links out of the folder." for path in strays]
    if plugin:
        handed_over = combined(handed_over, rules_for_plugin(combined(user, own)))
    may_start = tuple(
        path
        for path in servers
        if path.parent == home or (trust == "commands" and stays_in(path, path.parent, boundary))
    )
    if combined(user, own).get("disabledMcpjsonServers"):  # a file handed over starts them all
        may_start = ()
    excluded = combined(user, own).get("claudeMdExcludes")
    globs = [str(glob) for glob in excluded] if isinstance(excluded, list) else []
    return Folder(
        kept_out=kept_out,
        instructions=_instructions(above, boundary, users, globs),
        warnings=warnings + _effort_cap(user),
        findings=Findings(user, {}, handed_over, may_start, usual_model, plugin),
    )


def _main_checkout(root: Path) -> Path:
    """The repository that a linked worktree belongs to, or else `root` itself."""
    pointer = (read_text(root / ".git") or "").removeprefix("gitdir:").strip().replace("\0", "")
    directory = Path(os.path.realpath(root / pointer))
    if not pointer or directory.parent.name != "worktrees":
        return root
    common = directory.parent.parent
    return common.parent if common.name == ".git" else common


def _has_servers(place: Path) -> bool:
    found = read_settings(place / ".mcp.json")
    return found is None or any(found.values())


def _extras(directory: Path) -> Iterator[tuple[Path, Reach]]:
    """The skills, commands, agents and scheduled prompts in a `.claude`."""
    for kind in ("agents", "commands", "skills"):
        for path in _markdown_in(directory / kind):
            if kind != "skills" or path.name.upper() == "SKILL.MD":
                yield path, _reach_of_markdown(read_text(path))
    for plugin in directory.glob("skills/*/.claude-plugin"):
        yield plugin, "commands"
    schedule = directory / "scheduled_tasks.json"
    tasks = read_settings(schedule)
    if tasks and tasks.get("tasks"):
        yield schedule, "commands"


def _reach_of_markdown(text: str | None) -> Reach:
    if text is None:
        return "all"
    found = _FRONT_MATTER.match(text)
    front = found[1] if found else ""
    if _EFFORT_KEY.search(front):  # it would run at that effort, and nothing would say so
        return "all"
    lines = [line for line in front.splitlines() if line.strip() and line.lstrip()[0] != "#"]
    margin = len(lines[0]) - len(lines[0].lstrip()) if lines else 0
    # YAML has many ways to spell a key. Any but the plain one may hide something.
    outer = [line.lstrip() for line in lines if line[: margin + 1].strip()]
    plain = all(_PLAIN_LINE.match(line) for line in outer)
    acts = not plain or _ACTING_KEY.search(front) or _INLINE_COMMAND.search(text)
    return "commands" if acts else "harmless"


def _effort_cap(*layers: Settings) -> list[str]:
    """0.101 takes the lowest cap of all its files, so none can be lifted."""
    caps = [settings.get("maxEffortLevel") for settings in layers]
    return [
        f"maxEffortLevel in claude's settings holds the effort at {cap} or below, whatever is set."
        for cap in caps
        if cap in ("low", "medium", "high", "xhigh")
    ]


def _instructions(places: Sequence[Path], root: Path, users: Path, excluded: Sequence[str]) -> str:
    """The instruction files of `places` as one text, outermost first, with their imports.

    A link or an import is followed only within its own directory or the project's `root`. The CLI
    reads those in `users` itself.
    """
    texts: dict[Path, str] = {}

    def read(path: Path, place: Path, depth: int) -> None:
        real = Path(os.path.realpath(path))
        inside = real.is_relative_to(place) or real.is_relative_to(root)
        if real in texts or not inside or any(fnmatchcase(str(path), glob) for glob in excluded):
            return
        text = (read_text(real) or "").strip()
        if text:
            texts[real] = f"Contents of {path}:\n\n{text}"
            for name in _IMPORT.findall(_CODE.sub("", text)) if depth else ():
                read(real.parent / name.replace("\\ ", " ").replace("\0", ""), place, depth - 1)

    for place in reversed(places):
        named = [place / name for name in _INSTRUCTION_FILES if os.path.exists(place / name)]
        for path in (*(named or [place / "AGENTS.md"]), *_markdown_in(place / ".claude" / "rules")):
            if not path.is_relative_to(users):
                read(path, place, _IMPORT_DEPTH)
    return "\n\n".join(texts.values())


def _markdown_in(top: Path) -> Iterator[Path]:
    """At any depth, through links as the CLI goes, and each directory once."""
    seen = set()
    for parent, directories, names in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            directories.clear()
            continue
        seen.add(real)
        directories.sort()
        yield from (Path(parent, name) for name in sorted(names) if name.lower().endswith(".md"))
