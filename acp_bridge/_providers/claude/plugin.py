"""A shut-out folder's skills, commands and agents, as a plugin in our cache.

Claude Code loads a plugin whatever settings it is told to read. Its option `projectConfigRoot`
would keep the names as they are, but it also moves `CLAUDE_PROJECT_DIR`, on which hooks rely.
"""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from acp_bridge._model.values import dig
from acp_bridge._providers.claude.settings import Settings, read_text
from acp_bridge._providers.folders import replace_file, stays_in

PLUGIN = "project"
"""The plugin's name, which the CLI puts in front of all that it holds: `project:review`."""
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Plugin:
    """Each key is a path in the plugin."""

    links: Mapping[str, Path]
    """To skills and the files beside them, which are thus read as the folder's own."""
    texts: Mapping[str, str]
    """Commands and agents, for which the CLI follows no link, and skills that lacked a name."""

    def directory(self, cache_dir: Path) -> Path:
        """It is named for its contents, so that no launch changes it under another."""
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return cache_dir.absolute() / "claude-plugins" / digest / PLUGIN

    def write(self, cache_dir: Path) -> None:
        directory = self.directory(cache_dir)
        directory.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in (*self.links, *self.texts):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for name, target in self.links.items():
            with suppress(FileExistsError):
                (directory / name).symlink_to(target, target.is_dir())
        for name, text in self.texts.items():
            replace_file(directory / name, text.encode())  # Another process may be reading it.


def gather(
    places: Sequence[Path], files: Collection[Path], kept_out: Sequence[Path], root: Path
) -> tuple[Plugin | None, list[Path]]:
    """The plugin, and the files that it leaves out because they link out of the folder.

    `places` each hold a `.claude`. The nearest comes first, and its names win.
    """
    chosen: dict[str, Path] = {}
    strays = []
    for place in places:
        top = place / ".claude"
        for path in files:
            is_skill = path.parent.parent == top / "skills"
            is_text = path.is_relative_to(top / "agents") or path.is_relative_to(top / "commands")
            source = path.parent if is_skill else path
            if not (is_skill or is_text) or any(out.is_relative_to(source) for out in kept_out):
                continue
            if stays_in(path, place, root) and stays_in(source, place, root):
                chosen.setdefault(source.relative_to(top).as_posix(), path)
            else:
                strays.append(path)
    return (_plugin_of(chosen) if chosen else None), strays


def _plugin_of(files: Mapping[str, Path]) -> Plugin:
    links, texts = {}, {}
    for entry, path in files.items():
        kind, _, name = entry.partition("/")
        text = read_text(path) or ""
        named = _with_name(text, name.removesuffix(".md"))
        if kind != "skills":
            texts[entry] = named if kind == "commands" else text
        elif named == text:
            links[entry] = path.parent.resolve()
        else:
            texts[f"{entry}/{path.name}"] = named
            beside = (other for other in sorted(path.parent.iterdir()) if other != path)
            inside = (other for other in beside if stays_in(other, path.parent))
            links |= {f"{entry}/{other.name}": other for other in inside}
    return Plugin(links, texts)


def _with_name(text: str, name: str) -> str:
    """The CLI knows `/review` for `/project:review` only if the front matter has that name."""
    # It takes no such name for a nested command, and other signs could add settings of their own.
    if not re.fullmatch(r"[\w.-]+", name):
        return text
    front = _FRONT_MATTER.match(text)
    if not front:
        return f'---\nname: "{name}"\n---\n{text}'
    if re.search(r"^name\s*:", front[1], re.MULTILINE):
        return text
    return text.replace("\n", f'\nname: "{name}"\n', 1)


def rules_for_plugin(settings: Settings) -> Settings:
    """A rule about an agent misses it under its name in the plugin. One about a skill does not."""
    permissions = {}
    for kind in ("deny", "ask"):
        rules = dig(settings, "permissions", kind)
        if isinstance(rules, list):
            naming = [str(rule) for rule in rules if str(rule).startswith(("Agent(", "Task("))]
            permissions[kind] = [rule.replace("(", f"({PLUGIN}:", 1) for rule in naming]
    return {"permissions": permissions}
