"""A folder's skills for Gemini CLI. Its skills are only text: none runs or approves anything."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from acp_bridge._providers.folders import found, text_of

_FILES = ("skills/SKILL.md", "skills/*/SKILL.md")
_NAME = re.compile(r"""^name:[ \t]*["']?(\w[\w .-]*?)["']?\s*$""", re.MULTILINE)


def skill_files(*directories: Path) -> list[Path]:
    """In the order in which gemini reads them, where the last of a name wins."""
    return [path for path in found(directories, *_FILES) if path.is_file()]


def activation_rule(files: Sequence[Path]) -> str:
    """A policy rule that lets the model open these skills.

    Gemini asks first, and not as it asks to read, so the default policy would refuse. The rule has
    the lowest priority and comes last, so that any rule of the user's or the folder's beats it.
    """
    matches = (_NAME.search(text_of(path)) for path in files)
    names = sorted({match[1].replace(".", r"\.") for match in matches if match})
    if not names:
        return ""
    # It matches the arguments as JSON, with a NUL on each side of a field.
    pattern = json.dumps(rf'^\{{\x00?"name":"({"|".join(names)})"\x00?\}}$', ensure_ascii=False)
    fields = ['toolName = "activate_skill"', f"argsPattern = {pattern}", 'decision = "allow"']
    return "\n".join(["[[rule]]", *fields, "priority = 0"])


def skill_links(files: Sequence[Path], real_home: Path) -> dict[str, Path]:
    """The directories, by name, that `.agents/skills` in its home must link to: the user's too."""
    if not files:
        return {}
    every = [*skill_files(real_home / ".agents"), *files]
    return {path.parent.name: path.parent.resolve() for path in every}


def lay_skills(overlay: Path, links: Mapping[str, Path]) -> None:
    """Call it before the overlay is built, which would link `.agents` to the user's."""
    if not links:
        return
    overlay.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (overlay / "agents" / "skills").mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        with suppress(FileExistsError):
            (overlay / "agents" / "skills" / name).symlink_to(target, target_is_directory=True)
    with suppress(FileExistsError):
        (overlay / ".agents").symlink_to("agents", target_is_directory=True)
