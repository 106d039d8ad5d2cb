"""Whether a prompt goes to the provider as a command or as text."""

from typing import NamedTuple

from acp_bridge._model.content import Block
from acp_bridge._providers.quirks import CommandKind, Quirks, command_name
from acp_bridge._runner.session import AgentSession
from acp_bridge.events import Notice

_COMMAND_LIST_SECONDS = 0.2
_REFUSALS = {
    "forbidden": "it would change the provider's login or settings. Run it in the provider's CLI",
    "writes": 'it would write files unasked. It runs only under permissions="write" or "all"',
}


class Reading(NamedTuple):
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


async def read_prompt(session: AgentSession, prompt: list[Block], *, commands: bool) -> Reading:
    """Also waits until the agent is quiet, so that nothing old joins the turn."""
    router = session.process.router
    session.process.agent.check_prompt(prompt)
    await router.settle()
    if commands and router.commands is None and command_name(prompt[0]):
        await router.wait_for_quiet(_COMMAND_LIST_SECONDS)  # it comes just after a start
    if not commands:
        return Reading()
    process, quirks, agent = session.process, session.quirks, session.process.agent
    kind = quirks.command_kind(agent, prompt, process.router.commands or ())
    if kind == "none":  # an agent that we do not know may have commands that it does not list
        return Reading(escape=quirks.knows_commands)
    if kind == "writes" and process.permissions in ("write", "all"):
        return Reading("turn")
    if kind in _REFUSALS:
        text = f"The prompt was sent to {agent.provider} as text. As a command, {_REFUSALS[kind]}."
        return Reading(notice=Notice(severity="warning", text=text))
    return Reading(kind)
