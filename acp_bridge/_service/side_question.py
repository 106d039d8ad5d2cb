"""A side question: one turn of a throwaway copy of the session.

The copy has its own queue and its own store, in memory. So it waits for nothing of its source's,
nobody can open it, and a crash leaves no record of it.
"""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

import anyio
from anyio.to_thread import run_sync

from acp_bridge._acp import verbs
from acp_bridge._model import snapshot as steps
from acp_bridge._model.content import Block, as_text
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Message, Result
from acp_bridge._model.usage import Usage
from acp_bridge._providers.modes import unasking
from acp_bridge._runner.erase import discard
from acp_bridge._runner.host import Host
from acp_bridge._runner.listing import unowned_process
from acp_bridge._runner.output import Sink
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.session import AgentSession
from acp_bridge._service.sessions import Sessions
from acp_bridge._session import preamble
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.record import worth_adding
from acp_bridge._session.scheduler import Kind
from acp_bridge._session.state import OpenSession
from acp_bridge._session.turn import run_turn
from acp_bridge._store.rows import Stored, Transcript
from acp_bridge._util.waiting import Timeout

logger = logging.getLogger("acp_bridge")

_SAVE_SECONDS = 10
_NO_CONTEXT = {"context_used": None, "context_size": None}  # the copy's is not the session's


@dataclass(frozen=True)
class SideQuestion:
    """A conversation as it stood when a question was asked about it."""

    source: OpenSession
    provider: Provider
    stored: Stored
    transcript: Transcript
    under_way: list[Block]

    @classmethod
    async def of(cls, source: OpenSession) -> "SideQuestion":
        """The work of a status request."""
        record, chars = source.record, source.limits.history_chars
        running = source.running
        turn = source.scheduler.earlier_turn()
        if turn:
            turn.on_end(lambda turn: running.changed.wake())
            while turn.started and not (running.blocks or running.sent or turn.done.is_set()):
                await running.changed.wait()  # only for its task to be given its turn
        else:
            await record.refuse_if_live_elsewhere()
            await record.refresh()
        said, mark = _said_so_far(source), _place_to_cut(source)
        under_way = [preamble.under_way(said, chars)] if said else []
        transcript = await record.transcript(record.snapshot.history_start, chars)
        snapshot, offered = record.stored
        if steps.is_borrowed(snapshot) and snapshot.cut is None and record.messages:
            snapshot = steps.without_conversation(snapshot)  # Its source may have moved on.
        provider = record.provider.model_copy(update={"mcp_servers": ()})
        mode = offered and offered.option("mode")
        modes = [mode.id if mode else "mode", *unasking(snapshot.config_options, provider, offered)]
        copy = steps.aside(snapshot, provider, modes)
        if mark and steps.is_borrowed(copy):
            copy = steps.changed(copy, cut=mark)
        return cls(source, provider, Stored(copy, offered), transcript, under_way)

    async def ask(self, sessions: Sessions, prompt: Prompt, *, masked: bool) -> Result:
        """With `masked`, the keys that the process was given are masked in the result."""
        prompt = prompt._replace(blocks=[*self.under_way, *prompt.blocks])
        try:
            answer = partial(self._answer, sessions, prompt, masked)
            return await self.source.start_job(answer).result()
        except BridgeError as error:
            if error.kind != "conversation_lost":
                raise
            raise BridgeError(
                "unsupported",
                f"{self.provider.name} cannot copy this conversation, which has no transcript. "
                "Ask with prompt instead, or keep the transcript.",
            ) from None

    async def _answer(self, sessions: Sessions, prompt: Prompt, masked: bool) -> Result:
        source, agents = self.source, list[AgentSession]()
        async with source.asking, AsyncExitStack() as after_exit:
            after_exit.push_async_callback(_erase_files, agents)
            # Without a process, the conversation may not be in this home yet.
            files = None if source.runtime.live else await source.files.stored_copy()
            async with sessions.throwaway(
                self.stored, self.transcript, files, self.provider
            ) as copy:
                copy.attach(Callbacks(permissions="deny"))
                copy.runtime.watch_starts(agents.append)
                turn = partial(run_turn, copy, prompt, Sink())
                try:
                    request = copy.scheduler.submit(Kind.TURN, turn, copy.queue_key)
                    request.subject = copy
                    result = await request.result()
                finally:
                    for agent in agents:
                        await _delete_conversation(sessions.host, agent)
                    await self._add_usage(copy.record.usage)
        for agent in agents if masked else ():
            result = Result.model_validate(agent.secrets.mask_json(result.model_dump()))
        return result

    async def _add_usage(self, used: Usage) -> None:
        """A failure must not cost the question its answer."""
        record = self.source.record
        usage = worth_adding(used.model_copy(update=_NO_CONTEXT))
        try:
            with anyio.fail_after(_SAVE_SECONDS, shield=True):
                if usage:
                    await record.add_usage(usage)
        except (BridgeError, TimeoutError) as error:
            logger.warning("A side question's usage was not added to %s: %r", record.id, error)


def _said_so_far(session: OpenSession) -> list[Message]:
    running = session.running
    if not running.blocks:
        return []
    sent = running.sent
    prompts = [running.blocks, *(sent.steering.taken if sent else ())]
    said = [Message(role="user", text=as_text(blocks)) for blocks in prompts]
    return [*said, Message(role="assistant", text=sent.output.messages.text if sent else "")]


def _place_to_cut(session: OpenSession) -> str | None:
    """A copy of a log in the middle of a turn could end in a call that has no result."""
    agent = session.runtime.live
    if not (agent and session.running.blocks):
        return None
    forks_itself = agent.process.agent.can("fork") and not agent.profile.prefers_copy
    return None if forks_itself else session.running.mark


async def _erase_files(agents: Sequence[AgentSession]) -> None:
    """Only once their processes have ended, since an agent writes to its log as it exits."""
    for agent in agents:
        await discard(agent.process, agent.id)


async def _delete_conversation(host: Host, agent: AgentSession) -> None:
    """After a failure that ended its process, by starting another, unless the caller has left."""
    process, provider = agent.process, agent.provider

    async def delete(by: AgentProcess) -> None:
        with anyio.CancelScope(shield=True), by.client.within(Timeout(provider.timeouts.cancel)):
            await verbs.delete_session(by.client, agent.id)

    try:
        with anyio.CancelScope(shield=True):
            found = await run_sync(agent.files.find) if agent.files else {}
        if found:
            return  # Its own deletion may leave text that can no longer be found.
        if process.agent.can("delete") and agent.alive:
            await delete(process)
        elif process.agent.can("delete"):
            async with unowned_process(host, provider, process.plan.launch.session_id) as other:
                await delete(other)
    except (BridgeError, OSError) as error:
        logger.warning(
            "%s kept the side question's conversation %s: %r", provider.name, agent.id, error
        )
