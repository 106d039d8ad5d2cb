"""What OpenCode would take from a folder, and what is kept out."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from acp_bridge._model.values import dig
from acp_bridge._providers import folders
from acp_bridge._providers.folders import merged, user_home
from acp_bridge._providers.opencode.settings import at_home
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery, Trust

_CONFIGS = ("opencode.json", "opencode.jsonc")
_PLUGINS = (".opencode/plugin*/*.js", ".opencode/plugin*/*.ts")
_EXTRAS = ("agent*", "command*", "mode*", "tool*", "package.json")
# An MCP server's tools are named SERVER_TOOL, and have the one-letter argument `*`.
_ASKING = [("edit", "*", "ask"), ("bash", "*", "ask"), ("web*", "*", "ask"), ("*_*", "?", "ask")]

Rule = tuple[str, str, str]
"""A glob for tools, a glob for their argument, and `allow`, `ask` or `deny`."""


@dataclass(frozen=True)
class Findings:
    settings: dict[str, Any]
    """The user's settings and a trusted folder's, merged."""
    trusted: list[Rule]
    """The rules in those settings."""
    kept_out: list[Rule]
    """The rules of a folder whose settings are kept out."""
    skills: Sequence[str] = ()
    """The directories of that folder's plain skills."""
    directories: Sequence[Path] = ()
    """The folder's `.opencode` directories, if it is to read them."""


class OpenCodeFolderRules(FolderRules):
    def judge(self, query: FolderQuery) -> Folder:
        return _judge(at_home(query.env), query.cwd, query.trust)


def _judge(env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
    home = user_home(env).resolve()
    places = folders.up_to_root(cwd)
    hidden = [place / ".opencode" for place in places if place != home]
    configs = folders.found([*places, *hidden], *_CONFIGS)
    plugins = folders.found((place.parent for place in hidden), *_PLUGINS)
    own = [folders.read_json(path) for path in configs]
    loaded = [directory for directory in hidden if not directory.is_symlink()]
    if trust == "all":
        return Folder(findings=replace(_findings(_users(env, home, own), []), directories=loaded))
    # It imports plugins even with OPENCODE_DISABLE_PROJECT_CONFIG or OPENCODE_PURE.
    plugins += [p for p, c in zip(configs, own, strict=True) if c.get("plugin") or c.get("plugins")]
    if plugins and trust == "none":
        raise folders.cannot_keep_out("opencode", plugins)
    root, users = folders.project_root(env, cwd), _users(env, home, [])
    # It reads the first kind of instruction file that it finds.
    kinds = (folders.found(places, name) for name in ("AGENTS.md", "CLAUDE.md", "CONTEXT.md"))
    instructions: list[Path] = next(filter(None, kinds), [])
    kept_out = configs + folders.found(hidden, *_EXTRAS)
    kept_out += [path for path in instructions if folders.leads_out(path, root)]
    if not kept_out:
        return Folder(findings=replace(_findings(users, []), directories=loaded))
    # The switch that keeps them out drops the instructions and the skills too.
    own = [c for p, c in zip(configs, own, strict=True) if not folders.leads_out(p, root)]
    directories = folders.found(hidden, "skill", "skills")
    directories += [cwd / path for settings in own for path in skill_paths(settings)]
    paths = [path for directory in directories for path in _walk(directory, root)]
    unfit = [path for path in paths if not _is_plain(path, root)]
    skills = [path.parent for path in paths if path.name == "SKILL.md"]
    # It searches the whole of each directory that it is given.
    plain = [str(s) for s in skills if all(_is_plain(path, root) for path in _walk(s, root))]
    return Folder(
        kept_out=kept_out + unfit,
        instructions=folders.instructions_in(instructions, root),
        findings=replace(_findings(users, own), skills=plain),
    )


def skill_paths(settings: Mapping[str, Any]) -> list[str]:
    paths = dig(settings, "skills", "paths")
    if not isinstance(paths, list):
        return []
    return [path for path in paths if isinstance(path, str) and "\0" not in path]


def _is_plain(path: Path, root: Path) -> bool:
    """Whether this part of a skill is the project's own, and runs nothing."""
    if not folders.is_project_file(path, root):
        return False
    if path.name != "SKILL.md":
        return True
    # In its settings, where the path would go, `{file:PATH}` stands for that file's content.
    return "{" not in str(path) and "!`" not in folders.text_of(path)


def _walk(top: Path, root: Path) -> Iterator[Path]:
    """It and all under it, through links as opencode goes, but never outside the project."""
    yield top
    seen = set()
    for parent, directories, files in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or not folders.is_project_file(Path(parent), root):
            directories.clear()
            continue
        seen.add(real)
        directories.sort()
        yield from (Path(parent, name) for name in [*directories, *sorted(files)])


def _findings(trusted: list[dict[str, Any]], kept_out: list[dict[str, Any]]) -> Findings:
    return Findings(reduce(merged, trusted), _rules(trusted), _rules(kept_out))


def asking_rules(rules: Findings, allows_all: bool) -> str:
    """The value of OPENCODE_PERMISSION. Of the rules that match a call, the last one holds."""
    ordered: list[Rule] = []
    if not allows_all:
        ordered = [*_ASKING, *(rule for rule in rules.kept_out if rule[2] == "ask")]
    for tools, argument, action in rules.trusted:
        ordered.append((tools, argument, action))
        if not allows_all and (argument, action) == ("*", "allow"):  # as a mode that never asks
            ordered += [rule for rule in _ASKING if tools == "*" or tools[:3] == rule[0][:3]]
    ordered += [rule for rule in rules.kept_out if rule[2] == "deny"]
    if not allows_all:  # a sub-agent's questions never reach the client, so it waits for ever
        ordered.append(("task", "*", "deny"))
    # A key that its settings have too would keep its place there. More stars make it a new one.
    keyed: dict[str, dict[str, str]] = {}
    for tools, argument, action in ordered:
        key = f"{tools}**"
        while key in keyed and key != next(reversed(keyed)):
            key += "*"
        keyed.setdefault(key, {}).pop(argument, None)
        keyed[key][argument] = action
    return json.dumps(keyed)


def _users(env: Mapping[str, str], home: Path, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The user's settings, with the folder's `own` among them, weakest first."""
    directory = folders.home_of(env, "XDG_CONFIG_HOME", ".config") / "opencode"
    early = folders.found([directory], "config.json", *_CONFIGS)
    early += map(Path, filter(None, [env.get("OPENCODE_CONFIG")]))
    late = [home / ".opencode", *map(Path, filter(None, [env.get("OPENCODE_CONFIG_DIR")]))]
    content, permission = (
        folders.parse_json(env.get(name, ""), name)
        for name in ("OPENCODE_CONFIG_CONTENT", "OPENCODE_PERMISSION")
    )
    return [
        *map(folders.read_json, early),
        *own,
        *map(folders.read_json, folders.found(late, *_CONFIGS)),
        content,
        {"permission": permission},
    ]


def _rules(settings: Iterable[Mapping[str, Any]]) -> list[Rule]:
    stated: dict[str, Any] = {}
    for each in settings:
        switched = each["tools"] if isinstance(each.get("tools"), dict) else {}  # the older form
        off = ["edit" if n in ("write", "patch") else n for n, on in switched.items() if not on]
        stated = merged(stated, dict.fromkeys(off, "deny") | _by_glob(each.get("permission")))
    return [
        (tools, argument, action)
        for tools, rule in stated.items()
        for argument, action in _by_glob(rule).items()
        if action in ("allow", "ask", "deny")
    ]


def _by_glob(rule: object) -> dict[str, Any]:
    return rule if isinstance(rule, dict) else {"*": rule} if rule else {}
