"""Whether a prompt goes to the provider as a command or as text. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from acp_bridge._acp.agent import Agent
from acp_bridge._content import Block
from acp_bridge._providers.quirks import CommandKind, Quirks
from acp_bridge.events import Notice

_REFUSALS = {
    "forbidden": "it would change the provider's login or settings. Run it in the provider's CLI",
    "writes": 'it would write files unasked. It runs only under permissions="all"',
}


@dataclass(frozen=True)
class Reading:
    """How one prompt is sent."""

    command: CommandKind = "none"
    """What it is sent as: never `writes` or `forbidden`."""
    escape: bool = True
    notice: Notice | None = None

    def blocks(self, quirks: Quirks, preamble: list[Block], prompt: list[Block]) -> list[Block]:
        """A command goes alone, since anything beside it would change how it is read."""
        if self.command != "none":
            return quirks.reword(prompt)
        blocks = preamble + prompt
        return quirks.reword(quirks.as_text(blocks) if self.escape else blocks)


def read_prompt(
    quirks: Quirks,
    agent: Agent,
    prompt: list[Block],
    listed: Collection[str],
    *,
    commands: bool,
    may_write: bool,
) -> Reading:
    if not commands:
        return Reading()
    kind = quirks.command_kind(agent, prompt, listed)
    if kind == "none":  # an agent that we do not know may have commands that it does not list
        return Reading(escape=quirks.knows_commands)
    if kind == "writes" and may_write:
        return Reading("turn")
    if kind in _REFUSALS:
        text = f"The prompt was sent to {agent.provider} as text. As a command, {_REFUSALS[kind]}."
        return Reading(notice=Notice(severity="warning", text=text))
    return Reading(kind)
