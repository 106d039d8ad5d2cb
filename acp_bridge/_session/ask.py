"""A side question: one turn of a throwaway copy of the session.

The copy has its own queue and its own store, in memory. So it waits for nothing of its source's,
nobody can open it, and a crash leaves no record of it.
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import anyio

from acp_bridge._acp import verbs
from acp_bridge._model import snapshot as steps
from acp_bridge._model.content import Block, as_text
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Message, Result
from acp_bridge._providers.modes import unasking
from acp_bridge._runner.host import Host
from acp_bridge._runner.listing import unowned_process
from acp_bridge._runner.output import Sink
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.session import AgentSession
from acp_bridge._session import preamble
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.prompt import Prompt, run_turn
from acp_bridge._session.scheduler import Kind
from acp_bridge._session.state import OpenSession
from acp_bridge._store.protocol import Stored, Transcript
from acp_bridge._util.waiting import Timeout

if TYPE_CHECKING:
    from acp_bridge._service.manager import Manager

logger = logging.getLogger("acp_bridge")

_SAVE_SECONDS = 1
_NO_CONTEXT = {"context_used": None, "context_size": None}  # the copy's is not the session's


@dataclass(frozen=True)
class Aside:
    """A conversation as it stood when a question was asked about it."""

    source: OpenSession
    provider: Provider
    stored: Stored
    transcript: Transcript
    under_way: list[Block]

    @classmethod
    async def of(cls, source: OpenSession) -> "Aside":
        """The work of a status request."""
        record, chars = source.record, source.limits.history_chars
        running = source.running
        if turn := source.scheduler.earlier_turn():
            turn.on_end(lambda turn: running.changed.wake())
            while turn.started and not (running.blocks or running.sent or turn.done.is_set()):
                await running.changed.wait()  # only for its task to be given its turn
        else:
            await record.refuse_if_live_elsewhere()
            await record.refresh()
        under_way = [preamble.under_way(said, chars)] if (said := _said_so_far(source)) else []
        transcript = await record.transcript(record.snapshot.history_start, chars)
        snapshot, offered = record.stored
        if steps.is_borrowed(snapshot) and record.messages:  # its source may have moved on
            snapshot = steps.without_conversation(snapshot)
        provider = record.provider.model_copy(update={"mcp_servers": ()})
        mode = offered and offered.option("mode")
        modes = [mode.id if mode else "mode", *unasking(snapshot.config_options, provider, offered)]
        copy = steps.aside(snapshot, provider, modes)
        return cls(source, provider, Stored(copy, offered), transcript, under_way)

    async def ask(self, manager: "Manager", prompt: Prompt) -> Result:
        prompt = prompt._replace(blocks=[*self.under_way, *prompt.blocks])
        try:
            return await self.source.start_job(partial(self._answer, manager, prompt)).result()
        except BridgeError as error:
            if error.kind != "conversation_lost":
                raise
            raise BridgeError(
                "unsupported",
                f"{self.provider.name} cannot copy this conversation, which has no transcript. "
                "Ask with prompt instead, or keep the transcript.",
            ) from None

    async def _answer(self, manager: "Manager", prompt: Prompt) -> Result:
        async def turn() -> Result:
            if not source.runtime.live:  # its conversation may not be in this home yet
                await copy.carrier.take_from(source.carrier)
            return await run_turn(copy, prompt, Sink())

        source, agents = self.source, list[AgentSession]()
        async with (
            source.asking,
            manager.throwaway(self.stored, self.transcript, self.provider) as copy,
        ):
            copy.attach(Callbacks(permissions="deny"))
            copy.runtime.watch_starts(agents.append)
            try:
                return await copy.scheduler.submit(Kind.TURN, turn, copy.keys).result()
            finally:
                source.totals.add(copy.totals.usage.model_copy(update=_NO_CONTEXT))
                for agent in agents:
                    await _delete_conversation(manager.host, agent)
                with anyio.move_on_after(_SAVE_SECONDS, shield=True):
                    await source.totals.save()


def _said_so_far(session: OpenSession) -> list[Message]:
    running = session.running
    if not running.blocks:
        return []
    sent = running.sent
    prompts = [running.blocks, *(sent.steering.taken if sent else ())]
    said = [Message(role="user", text=as_text(blocks)) for blocks in prompts]
    return [*said, Message(role="assistant", text=sent.output.messages.text if sent else "")]


async def _delete_conversation(host: Host, agent: AgentSession) -> None:
    """After a failure that ended its process, by starting another, unless the caller has left."""
    process, provider = agent.process, agent.provider

    async def delete(by: AgentProcess) -> None:
        with anyio.CancelScope(shield=True), by.client.within(Timeout(provider.timeouts.cancel)):
            await verbs.delete_session(by.client, agent.id)

    try:
        if process.agent.can("delete") and agent.alive:
            await delete(process)
        elif process.agent.can("delete"):
            async with unowned_process(host, provider, process.plan.launch.session_id) as other:
                await delete(other)
    except (BridgeError, TimeoutError) as error:
        logger.warning(
            "%s kept the side question's conversation %s: %r", provider.name, agent.id, error
        )
