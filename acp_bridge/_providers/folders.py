"""Finding and reading an agent's files and settings. Whatever touches a file blocks."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig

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


def has_content(value: object) -> bool:
    """Whether a JSON value holds anything but empty objects and arrays."""
    if isinstance(value, dict):
        return any(map(has_content, value.values()))
    return bool(value)


def is_blank(path: Path) -> bool:
    """Whether it is a JSON file that lists nothing, such as `{"version": 1, "hooks": {}}`."""
    try:
        content = json.loads(text_of(path))
        return not has_content({**content, "version": None, "$schema": None})
    except (ValueError, TypeError, RecursionError):
        return False


def project_root(env: Mapping[str, str], cwd: Path) -> Path:
    """The folder's repository, or else the folder. A repository round the home does not count."""
    root, home = up_to_root(cwd)[0], user_home(env).resolve()
    return root if in_repository(cwd) and not home.is_relative_to(root) else cwd.resolve()


def is_project_file(path: Path, root: Path) -> bool:
    """Whether the path, with its links resolved, is in the project and not among git's own files.

    Those do not count, since they may hold a remote's token.
    """
    real = Path(os.path.realpath(path))
    return real.is_relative_to(root) and ".git" not in real.relative_to(root).parts


def stays_in(path: Path, *directories: Path) -> bool:
    """Whether the path, with its links resolved, is in one of the directories."""
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(os.path.realpath(directory)) for directory in directories)


def leads_out(path: Path, root: Path) -> bool:
    """Whether a link takes it out of the project. A file above that may link to its neighbour."""
    real = Path(os.path.realpath(path))
    return real.parent != path.parent and not is_project_file(path, root)


def without_granted(settings: Mapping[str, Any], granted: Sequence[str]) -> dict[str, Any]:
    """Settings without the allow rules that the CLI saved because our caller granted a command."""
    rules = dig(settings, "permissions", "allow")
    if not isinstance(rules, list):
        return dict(settings)
    parts = [part.strip() + " " for command in granted for part in re.split(r"[;&|\n]", command)]
    others = []
    for rule in rules:
        start = re.fullmatch(r"Bash\(([^*]+?)(?:[: ]\*)?\)", str(rule))
        if not (start and any(part.startswith(start[1] + " ") for part in parts)):
            others.append(rule)
    return {**settings, "permissions": {**settings["permissions"], "allow": others}}


def instructions_in(paths: Iterable[Path], root: Path) -> str:
    """Instruction files as one text, for a CLI that no longer reads them itself."""
    texts = ((path, text_of(path).strip()) for path in paths if not leads_out(path, root))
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


def paths_in(directory: Path, names: str) -> list[Path]:
    """The paths in a directory, from their names with spaces between them."""
    return [directory / name for name in names.split()]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text_of(path))
    except (
        OSError,
        ValueError,
    ):  # The CLI reports what is wrong with its own file.
        return {}


def json_files(*paths: Path) -> dict[Path, Any]:
    """The content of each. One that is broken is left for the CLI to report."""
    parsed = {}
    for path in paths:
        with suppress(BridgeError):
            parsed[path] = read_json(path)
    return parsed


def replace_file(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Rename a new file into place, so that `path` is never seen or left half written.

    Missing directories are made, for the user alone.
    """
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir(mode=0o700, exist_ok=True)
    # The draft is in no directory of its own, which a running agent's housekeeping would remove
    # while it was empty.
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings with `changes` laid over them."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result


def is_on(value: str | None) -> bool:
    """How a variable that is a switch reads."""
    return (value or "").strip().lower() not in ("", "0", "false", "no", "off")


def user_home(env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME") or Path.home())


def home_of(env: Mapping[str, str], variable: str, usual: str) -> Path:
    """The directory that a variable names, or else the usual one in the user's home."""
    return Path(env.get(variable) or user_home(env) / usual)
