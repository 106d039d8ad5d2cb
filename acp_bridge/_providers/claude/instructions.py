"""A folder's instruction files, for when Claude Code is kept from reading the folder itself."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from acp_bridge._providers.claude.settings import read_text

_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s#])+)")
_IMPORT_DEPTH = 4


def instructions(places: Sequence[Path], root: Path, users: Path, excluded: Sequence[str]) -> str:
    """Those of `places`, outermost first, with their imports. `users` is the CLI's to read.

    A link or an import is followed only within its own directory or the project's `root`.
    """
    texts: dict[Path, str] = {}

    def read(path: Path, place: Path, depth: int) -> None:
        real = Path(os.path.realpath(path))
        inside = real.is_relative_to(place) or real.is_relative_to(root)
        if real in texts or not inside or any(fnmatchcase(str(path), glob) for glob in excluded):
            return
        if text := (read_text(real) or "").strip():
            texts[real] = f"Contents of {path}:\n\n{text}"
            for name in _IMPORT.findall(_CODE.sub("", text)) if depth else ():
                read(real.parent / name.replace("\\ ", " ").replace("\0", ""), place, depth - 1)

    for place in reversed(places):
        named = [path for name in _NAMES if os.path.exists(path := place / name)]
        for path in (*(named or [place / "AGENTS.md"]), *markdown_in(place / ".claude" / "rules")):
            if not path.is_relative_to(users):
                read(path, place, _IMPORT_DEPTH)
    return "\n\n".join(texts.values())


def markdown_in(top: Path) -> Iterator[Path]:
    """At any depth, through links as the CLI goes, and each directory once."""
    seen = set()
    for parent, directories, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            directories.clear()
            continue
        seen.add(real)
        directories.sort()
        yield from (Path(parent, name) for name in sorted(names) if name.lower().endswith(".md"))
