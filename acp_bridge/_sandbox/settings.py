"""What an agent's own settings lead to: linked files, imports, hooks and MCP servers.

These are the user's settings, and never a folder's, so what they name is taken on trust.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from acp_bridge._sandbox.programs import Programs
from acp_bridge._sandbox.scope import real, text_in

_RUNS = re.compile(r"args|bash|command|notify|plugins?|\w+(Helper|AuthRefresh|CredentialExport)")
_NAMES_FILES = re.compile(
    r"(admin)?[pP]olicyPaths|config_file|extra_skill_dirs|instructions|model_catalog_json"
    r"|model_instructions_file|paths"
)
_INCLUDED = re.compile(r"\{file:([^}]+)\}")
NAMES_NO_FILE = re.compile(r"ACP_BRIDGE_CACHE_DIR|HOME|PATH|PWD|TE?MP(DIR)?|USERPROFILE|XDG_\w+")
"""The variables whose paths are not the agent's to read."""
# The events at which a hook can stop something, in all the agents' spellings.
_GUARDING = re.compile(r"(pre|before)(tool|agent|model)\w*|permissionrequest|userprompt\w+", re.I)
_IMPORT = re.compile(r"(?<!\S)@([^\s`]+\.md)\b")
_DEEPEST_LINK = 3  # as in skills/GROUP/NAME/SKILL.md


class Command(NamedTuple):
    text: str
    guards: bool
    """Whether it is a hook that can block what the agent is about to do."""


def links_in(directory: Path) -> Iterator[Path]:
    for depth in range(1, _DEEPEST_LINK + 1):
        yield from filter(os.path.islink, directory.glob("/".join("*" * depth)))


def imports_of(instructions: Path, programs: Programs) -> list[Path]:
    """The Markdown files that an instruction file brings in with `@path`, at any depth."""
    found = [instructions] if instructions.suffix == ".md" else []
    for file in found:  # The list grows as it is read.
        for name in _IMPORT.findall(text_in(file)):
            # Agents differ in whether a linked file's imports count from the link or the file.
            for place in (file.parent, real(file).parent):
                path = Path(os.path.normpath(place / programs.expanded(name)))
                if path not in found and os.path.isfile(path):
                    found.append(path)
    return found[1:]


def commands_in(settings: Any, *, runs: bool = False, guards: bool = False) -> Iterator[Command]:
    """Each text in parsed settings that the agent runs, or gives to a program that it runs."""
    if isinstance(settings, str) and runs:
        yield Command(settings.replace("\0", ""), guards)
    elif isinstance(settings, list):
        for item in settings:
            yield from commands_in(item, runs=runs, guards=guards)
    elif isinstance(settings, dict):
        # Some agents name a hook's event in a key above it, and others in a field beside it.
        guards = guards or bool(_GUARDING.fullmatch(str(settings.get("event"))))
        for key, value in settings.items():
            is_guard = guards or bool(_GUARDING.fullmatch(key))
            yield from commands_in(value, runs=bool(_RUNS.fullmatch(key)), guards=is_guard)


def files_in(settings: Any, key: str = "") -> Iterator[str]:
    """The files that parsed settings name for the agent, or for a program that it runs, to read."""
    if isinstance(settings, str):
        yield from [settings] if _NAMES_FILES.fullmatch(key) else _INCLUDED.findall(settings)
    elif isinstance(settings, list):
        for item in settings:
            yield from files_in(item, key)
    elif isinstance(settings, dict):
        for name, value in settings.items():
            is_variable = key in ("env", "environment") and not NAMES_NO_FILE.fullmatch(name)
            yield from files_in(value, "paths" if is_variable else name)
