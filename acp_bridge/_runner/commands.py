"""Whether a prompt goes to the provider as a command or as text, and whether all of it can."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from anyio.to_thread import run_sync

from acp_bridge._model.content import Block, media_type_of
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.traits import CommandKind
from acp_bridge._providers.dialect import command_name
from acp_bridge._providers.profile import Profile
from acp_bridge._runner.session import AgentSession
from acp_bridge.events import Notice

_COMMAND_LIST_SECONDS = 0.2
_USUAL_COMMANDS: Mapping[str, CommandKind] = {
    "clear": "clear",
    "login": "forbidden",
    "logout": "forbidden",
}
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

    def blocks(self, profile: Profile, preamble: list[Block], prompt: list[Block]) -> list[Block]:
        """A command goes alone, since anything beside it would change how it is read."""
        dialect = profile.dialect
        if self.command != "none":
            return dialect.reword(prompt)
        blocks = preamble + prompt
        return dialect.reword(dialect.as_text(blocks) if self.escape else blocks)


async def read_prompt(session: AgentSession, prompt: list[Block], *, commands: bool) -> Reading:
    """Also waits until the agent is quiet, so that nothing old joins the turn."""
    process, profile = session.process, session.profile
    router, agent = process.router, process.agent
    await check_attachments(session, prompt)
    await router.settle()
    if commands and router.commands is None and command_name(prompt[0]):
        await router.wait_for_quiet(_COMMAND_LIST_SECONDS)  # it comes just after a start
    if not commands:
        return Reading()
    listed = router.commands or ()
    kind = profile.dialect.command_kind(agent, prompt, listed)
    knows_commands = kind is not None or bool(profile.commands)
    if kind is None:
        kind = _kind_by_traits(command_name(prompt[0]), profile.commands, listed)
    if kind == "none":  # An agent that we do not know may have commands that it does not list.
        return Reading(escape=knows_commands)
    if kind == "writes" and process.permissions in ("write", "all"):
        return Reading("turn")
    if kind in _REFUSALS:
        text = f"The prompt was sent to {agent.provider} as text. As a command, {_REFUSALS[kind]}."
        return Reading(notice=Notice(severity="warning", text=text))
    return Reading(kind)


async def check_attachments(session: AgentSession, prompt: list[Block]) -> None:
    """Refuses a prompt with an attachment that would not reach the model."""
    agent, plan, dialect = session.process.agent, session.process.plan, session.profile.dialect
    agent.check_prompt(prompt)
    for media_type in filter(None, map(media_type_of, prompt)):
        model = session.offered.model
        taken = await run_sync(dialect.media_types, agent, plan.launch, plan.setup, model)
        if not any(fnmatchcase(media_type.lower(), glob) for glob in taken):
            # Text in UTF-8 was sent as text, so with a text type the encoding is the cause.
            cause = " that is not UTF-8" if media_type.lower().startswith("text/") else ""
            raise BridgeError(
                "unsupported",
                f"{agent.provider} would not show this model an attachment of the type "
                f"{quote(media_type)}{cause}. It takes {', '.join(['UTF-8 text', *taken])}. Save "
                "the file in the session's directory and send a link, as Resource(uri=…).",
                remedy="send_a_link",
            )


def _kind_by_traits(
    name: str | None, stated: Mapping[str, CommandKind], listed: Collection[str]
) -> CommandKind:
    if name is None or name == "*":
        return "none"
    if name in stated:
        return stated[name]
    return _USUAL_COMMANDS.get(name, stated.get("*", "turn")) if name in listed else "none"
