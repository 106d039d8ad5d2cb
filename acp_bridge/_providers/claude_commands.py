"""What each of Claude Code's slash commands does, from 0.31 to 0.101, with its aliases."""

import re
from collections.abc import Collection, Sequence

from acp_bridge._model.content import Block
from acp_bridge._providers.claude_plugin import PLUGIN
from acp_bridge._providers.quirks import CommandKind, command_name

_NAMES: dict[CommandKind, str] = {
    "clear": "clear new reset",
    "local": "agents color context cost list-agents peers recap reload-plugins reload-skills "
    "name rename stats usage",
    "turn": "compact goal init review security-review",
    "writes": "commit commit-push-pr heapdump insights team-onboarding ultrareview "
    "__remote-workflow workflow-launch-exec",
    "forbidden": "add-dir advisor auto-mode-setup design-consent design-revoke doctor extra-usage "
    "fast fewer-permission-prompts focus import login logout memory-pause pause-memory "
    "remote-control statusline toggle-memory update-config usage-credits",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Alone these show a setting. With these arguments they save it.
_SAVING = {
    **dict.fromkeys(("autocompact", "config", "output-style", "settings"), re.compile(r"\S")),
    "mcp": re.compile(r"\b(en|dis)able\b", re.IGNORECASE),
}
_FOR_THE_SESSION = ("effort", "model")  # where they are listed: 0.101, which does not save them


def command_kind(blocks: Sequence[Block], listed: Collection[str]) -> CommandKind:
    """The CLI finds a command in any block, and which one it takes depends on its version."""
    kinds = [_kind(block, listed) for block in blocks]
    for kind in ("forbidden", "writes"):
        if kind in kinds:
            return kind
    if len(kinds) == 1:
        return kinds[0]
    return "turn" if set(kinds) - {"none"} == {"turn"} else "none"


def _kind(block: Block, listed: Collection[str]) -> CommandKind:
    if not (name := command_name(block)):
        return "none"
    if name in _SAVING:
        arguments = block["text"].lstrip()[len(name) + 1 :]
        if _SAVING[name].search(arguments):
            return "forbidden"
        return "local" if name in listed else "none"
    if name in _FOR_THE_SESSION:
        return "local" if name in listed else "forbidden"
    is_listed = name in listed or f"{PLUGIN}:{name}" in listed
    return _KINDS.get(name, "turn" if is_listed else "none")
