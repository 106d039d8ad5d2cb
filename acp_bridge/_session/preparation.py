"""Getting a session ready for a prompt, and gathering what must ride along with it."""

from typing import NamedTuple

from anyio.to_thread import run_sync

from acp_bridge._model import snapshot as steps
from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.point import Point
from acp_bridge._runner.budget import check_budget
from acp_bridge._runner.commands import Reading, read_prompt
from acp_bridge._runner.gateway import has_gateway
from acp_bridge._runner.output import Sink
from acp_bridge._runner.session import AgentSession, conversation_lost
from acp_bridge._session import preamble
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.read_only import check_policy
from acp_bridge._session.state import OpenSession
from acp_bridge.events import HistoryHandedOver


class Prepared(NamedTuple):
    agent: AgentSession
    reading: Reading
    preamble: list[Block]
    handover: HistoryHandedOver | None = None
    """Set if the conversation is owed the transcript, which a command does not bring."""
    point: Point | None = None
    """Where the conversation stands before the prompt."""


async def get_ready(session: OpenSession, prompt: Prompt, sink: Sink) -> Prepared:
    record, runtime = session.record, session.runtime
    foreseen = has_gateway(record.provider)
    if foreseen is not None:  # A budget that cannot be kept then starts no process.
        await _check_budget(session, prompt, behind_gateway=foreseen)
    if record.snapshot.checkpoints:  # before the agent reads files that a rewind has left half done
        await session.checkpoints.settle()
    while True:  # until no change slips in between the preparations and the prompt
        agent = await runtime.ready_or_stop()
        if foreseen is None:
            await _check_budget(session, prompt, behind_gateway=bool(agent.process.monitor))
        prepared = await _prepare(session, agent, prompt)
        mark = None if steps.is_unanswered(record.snapshot) else await agent.mark()
        point = Point.of(record.snapshot, mark)
        if record.snapshot.checkpoints:
            await session.checkpoints.before_turn(agent, prompt, point)
        if sink.before_send:
            await sink.before_send(prepared.agent.secrets)
        await session.scheduler.wait_for_changes()
        if runtime.is_ready(prepared.agent):
            if not callable(runtime.permissions):  # It may have been widened while the turn waited.
                check_policy(runtime.permissions)
            return prepared._replace(point=point)


async def _check_budget(session: OpenSession, prompt: Prompt, *, behind_gateway: bool) -> None:
    if prompt.budget:
        provider, model = session.record.provider, session.record.snapshot.model
        await check_budget(provider, model, prompt.budget, behind_gateway=behind_gateway)


async def _prepare(session: OpenSession, agent: AgentSession, prompt: Prompt) -> Prepared:
    """Also saves which conversation the prompt goes to."""
    record, runtime = session.record, session.runtime
    reading = await read_prompt(agent, prompt.blocks, commands=prompt.commands)
    if prompt.output and reading.command != "none":
        message = "A slash command takes no output. To send it as text, give commands=False."
        raise BridgeError("invalid_argument", message)
    if reading.command not in ("local", "clear"):
        await agent.refuse_foreseen_swap()
    if runtime.is_saved and steps.is_established(record.snapshot):
        return Prepared(agent, reading, preamble.instructions(agent, record.snapshot))
    snapshot = runtime.with_conversation(agent)(record.stored).record
    is_unanswered = steps.is_unanswered(snapshot)
    # Providers do not keep a conversation that has had nothing but local commands.
    if not (is_unanswered and reading.command in ("local", "clear")):
        await runtime.save_conversation(agent)
    blocks = preamble.instructions(agent, snapshot)
    if is_unanswered and reading.command != "clear":
        if record.messages > snapshot.history_start:
            chars = session.limits.history_chars
            transcript = await record.transcript(snapshot.history_start, chars)
            first = record.messages - len(transcript.messages)
            turns = await record.history_rows(first_message=first + 1)
            block, handover = await run_sync(preamble.handover, transcript, first, turns, chars)
            return Prepared(agent, reading, [*blocks, block], handover)
        if snapshot.has_history:  # restored from a snapshot, without its transcript
            raise conversation_lost(agent.provider, None)
    return Prepared(agent, reading, blocks)
