"""Looking through a working directory for an agent's own files. All of it blocks."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from acp_bridge._errors import BridgeError

_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")


def up_to_root(cwd: Path) -> list[Path]:
    """The directory and those above it, outermost first: to its repository's root, or all."""
    places = [cwd.resolve(), *cwd.resolve().parents]
    roots = (at for at, place in enumerate(places) if os.path.exists(place / ".git"))
    return places[next(roots, len(places)) :: -1]


def in_repository(cwd: Path) -> bool:
    return os.path.exists(up_to_root(cwd)[0] / ".git")


def found(places: Iterable[Path], *globs: str) -> list[Path]:
    return [path for place in places for glob in globs for path in sorted(place.glob(glob))]


def text_of(path: Path) -> str:
    """Empty for what is not a plain file, such as a pipe."""
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""


def read_json(path: Path) -> dict[str, Any]:
    """A settings file, which may have comments and trailing commas, or be missing."""
    return parse_json(text_of(path), str(path))


def parse_json(text: str, source: str) -> dict[str, Any]:
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda match: match[1] or "", text)
    try:
        return {**json.loads(text.strip() or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        message = f"{source} is not a JSON object ({error}). Correct it."
        raise BridgeError("invalid_argument", message) from None


def instructions_in(paths: Iterable[Path]) -> str:
    """Instruction files as one text, for a CLI that no longer reads them itself."""
    texts = ((path, text_of(path).strip()) for path in paths)
    return "\n\n".join(f"Instructions from {path}:\n\n{text}" for path, text in texts if text)


def cannot_keep_out(agent: str, paths: Sequence[Path]) -> BridgeError:
    return BridgeError(
        "unsupported",
        f"{agent} would run what is in {', '.join(map(str, paths))} unasked, and has no way to "
        "leave it out. If you trust the folder, set trust_folder=True on the provider, or pass "
        "--trust-folder.",
    )


def needs_own_trust(agent: str, paths: Sequence[Path]) -> list[str]:
    """The warning, if one is due, from an agent that keeps its own list of trusted folders."""
    advice = f"until you start `{agent}` in the folder and trust it there"
    return [f"{agent} leaves out {', '.join(map(str, paths))} {advice}."] if paths else []


def home_of(env: Mapping[str, str], variable: str, usual: str) -> Path:
    """The directory that a variable names, or else the usual one in the user's home."""
    return Path(env.get(variable) or Path(env.get("HOME") or Path.home(), usual))
