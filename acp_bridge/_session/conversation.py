"""Which conversation a new process gets: the record's, a copy of it, or a new one."""

from functools import partial

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Message
from acp_bridge._runner.opening import Opener
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.session import AgentSession, conversation_lost
from acp_bridge._session.conversation_copy import ConversationCopy
from acp_bridge._session.record import Record
from acp_bridge._store.rows import Stored
from acp_bridge.events import Notice


def survives_loss(record: Record, files: ConversationCopy) -> bool:
    """Whether to go on from the transcript if the provider has lost the conversation."""
    snapshot = record.snapshot
    may_go_on = snapshot.on_lost == "transcript" or files.was_left_behind
    return may_go_on and record.messages > snapshot.history_start


async def open_conversation(
    process: AgentProcess,
    record: Record,
    files: ConversationCopy,
    stored: Stored,
    loss: BridgeError | None,
) -> AgentSession:
    """A new conversation takes the place of the old only where the transcript makes up for it.

    `loss` is how the last process showed, only after opening it, that the conversation is gone.
    """
    snapshot, name = stored.record, process.provider.name
    opener = Opener(process, snapshot.cwd, snapshot.name or "acp-bridge")
    has_transcript = record.messages > snapshot.history_start
    earlier = snapshot.provider_session_id
    arrival = await files.arrive(process.plan, earlier)
    if earlier is None:
        return await opener.new()
    agent, refusal, whole = None, None, arrival.is_whole
    try:
        if loss:
            raise loss
        if steps.is_borrowed(snapshot):
            agent = await _fork(opener, record, stored, earlier) if whole else None
        else:
            whole = whole and await opener.prepare_resume(earlier)
            if whole or not has_transcript:
                cost = snapshot.cost_total if arrival.knows_cost else None
                agent = await opener.resume(earlier, stored.offered, cost, whole=whole)
    except BridgeError as error:
        if error.kind != "conversation_lost":
            raise
        refusal = error
    if agent is None:
        is_lost = refusal and steps.is_established(snapshot)
        if steps.is_unanswered(snapshot):
            text = f"{name} kept nothing of the unanswered prompt, and starts anew."
            process.router.publish(Notice(text=text))
        elif not has_transcript or (is_lost and not survives_loss(record, files)):
            raise refusal or conversation_lost(process.provider, None)
        agent = await opener.new()
        if is_lost:
            where = " after the move" if files.was_left_behind else ""
            agent.warn(
                f"{name} no longer has this session's conversation{where}, so it starts anew and "
                "is given the transcript."
            )
    if not whole:
        agent.warn(
            f"{name} cannot bring back the whole conversation, "
            + (
                "so it starts anew and is given the transcript."
                if has_transcript
                else "and there is no transcript. It goes on with the part that it has."
            )
        )
    agent.strayed_before = snapshot.strayed_mode
    return agent


async def source_has_moved_on(record: Record) -> bool:
    """Whether a fork that has no copy yet would get turns that came after it was made."""
    snapshot = record.snapshot
    if not (steps.is_borrowed(snapshot) and snapshot.forked_from and record.messages):
        return False
    source = await record.row_of(snapshot.forked_from) if snapshot.cut is None else None
    if not source:
        return False
    # After a rewind the source may be as long as it was, while its old conversation is longer.
    now = source.stored.record
    is_on_another = now.provider_session_id != snapshot.provider_session_id
    has_left = now.cut is not None or (is_on_another and source.messages > 0)
    return has_left or source.messages not in (0, record.messages)


async def _fork(
    opener: Opener, record: Record, stored: Stored, source_id: str
) -> AgentSession | None:
    snapshot, offered = stored
    if snapshot.cut is not None:  # Agents that accept a place to fork at may ignore it.
        return await opener.copy(source_id, offered, snapshot.cut)
    if await source_has_moved_on(record):
        return None
    ends_with: list[Message] = []
    if snapshot.forked_from:
        source = await record.row_of(snapshot.forked_from)
        if not (source and source.messages):  # Then only the provider can tell.
            ends_with = (await record.transcript()).messages
    fork = partial(opener.fork, source_id, offered, ends_with)
    copy = partial(opener.copy, source_id, offered, None)
    if ends_with:
        return await fork()
    return (await copy() or await fork()) if opener.prefers_copy else (await fork() or await copy())
