"""Making sure that the hooks which guard what an agent does can run in its sandbox.

Agents go ahead when a hook breaks, so a guard that cannot run would guard nothing. Running one to
find out could have effects, so its text is read instead.
"""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._sandbox import settings
from acp_bridge._sandbox.paths import Paths
from acp_bridge._sandbox.programs import (
    Programs,
    first_line,
    is_shell_script,
    paths_in,
    script_text,
    words_of,
)
from acp_bridge._sandbox.scope import inside

_ALWAYS_THERE = (Path("/dev"), Path("/proc"))
_SHELLS_OWN = re.compile(r"case|cd|command|eval|exec|exit|export|for|if|read|set|source|while|\.")
_RUNS_A_FILE = re.compile(r"\.(bash|[cm]?js|py|sh|ts)$")
_READS_NEXT_WORD = re.compile(r"<|\.|source|cat|-\w*f|--file")
_STOPS_AT_ERRORS = re.compile(r"(?m)^\s*set +(-\w*e|-o errexit)|^#!.* -\w*e")


class _Use(NamedTuple):
    path: Path
    writes: bool = False
    is_certain: bool = True
    """False if the hook may only mention the file, or would go on without it."""


def check(parsed: Mapping[Path, Any], paths: Paths, programs: Programs) -> list[str]:
    """Raises if a guard cannot run. Returns a notice for each file that one may miss."""
    notices = []
    for source, content in parsed.items():
        hook = f"A hook in {source} guards what the agent does, and"
        for command in settings.commands_in(content):
            if not command.guards:
                continue
            scripts = _programs_of(command.text, programs)
            for missing in (path for path in scripts if not os.path.exists(path)):
                message = f"{hook} needs {missing}, which does not exist. Correct or remove it."
                raise BridgeError("unsupported", message)
            for use in _uses_of(command.text, scripts, programs):
                if paths.allows(use.path, writing=use.writes):
                    continue
                if use.is_certain:
                    raise BridgeError("unsupported", f"{hook} must {_advice(use)}")
                notices.append(f"{hook} may need to {_advice(use)}")
    return list(dict.fromkeys(notices))


def _advice(use: _Use) -> str:
    verb = "write" if use.writes else "read"
    first = "Allow that" if os.path.exists(use.path) else "Create the file, and allow it"
    return (
        f"{verb} {use.path}, which the sandbox does not let it. {first} with "
        f"sandbox=Sandbox({verb}=[{quote(str(use.path))}]) on the provider, or --allow-{verb}."
    )


def _programs_of(command: str, programs: Programs) -> list[Path]:
    """The program, the scripts that it is given, and their interpreters."""
    first, *rest = map(programs.expanded, words_of(command) or [":"])
    if first in ("[", "[[", "test") or _SHELLS_OWN.fullmatch(first):
        # Such a command may look for a script before it runs it.
        return [Path(word) for word in rest if os.path.isabs(word) and script_text(Path(word))]
    found = [Path(word) for word in rest if os.path.isabs(word) and _RUNS_A_FILE.search(word)]
    if os.path.isabs(first):
        found.append(Path(first))
    elif re.fullmatch(r"[\w.-]+", first) and not programs.which(first):
        found.append(Path(f"{first} on PATH"))
    return found + [Path(word) for path in found for word in words_of(first_line(path))[:1]]


def _uses_of(command: str, scripts: list[Path], programs: Programs) -> Iterator[_Use]:
    yield from map(_Use, scripts)
    for text in (command, *(script_text(path) for path in scripts if is_shell_script(path))):
        yield from _uses_in_shell(text, programs)
    for text in (command, *map(script_text, scripts)):
        for path in map(Path, map(programs.expanded, paths_in(text))):
            if os.path.isfile(path) and not inside(path, _ALWAYS_THERE):
                yield _Use(path, is_certain=False)


def _uses_in_shell(text: str, programs: Programs) -> Iterator[_Use]:
    stops_at_errors = bool(_STOPS_AT_ERRORS.search(text))
    for words in map(words_of, text.splitlines()):
        for position, (before, word) in enumerate(pairwise(words)):
            path = Path(programs.expanded(word))
            if not path.is_absolute() or inside(path, _ALWAYS_THERE):
                continue
            if before in (">", ">>", "&>", "&>>") and os.path.isdir(path.parent):
                is_fatal = stops_at_errors or "&&" in words[position:]
                yield _Use(path, writes=True, is_certain=is_fatal)
            elif _READS_NEXT_WORD.fullmatch(before) and os.path.isfile(path):
                yield _Use(path)
