"""A new session with another's conversation."""

from itertools import takewhile
from typing import NamedTuple

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.identity import agent_of
from acp_bridge._model.provider import Provider
from acp_bridge._runner.change import RequestedChange
from acp_bridge._session.conversation import source_has_moved_on
from acp_bridge._session.rewind import snapshot_at
from acp_bridge._session.state import OpenSession
from acp_bridge._store.rows import HistoryRow, Stored, Transcript


class Fork(NamedTuple):
    stored: Stored
    transcript: Transcript
    turns: list[HistoryRow]
    provider: Provider


async def copy_record(
    source: OpenSession,
    new_id: str,
    name: str | None,
    change: RequestedChange,
    provider: Provider | None,
    at: str | None,
) -> Fork:
    """With the turns up to `at`, or all. The source's conversation must stand still."""
    record = source.record
    transcript, turns = await record.whole_history()
    # Second, so that it has any turn which another host has added to those meanwhile.
    later = [] if at is None else await record.history_rows(after=at)
    await record.refresh()
    (snapshot, offered), provider = record.stored, provider or record.provider
    earlier = None if at is None else await snapshot_at(source, at, later)
    snapshot = earlier or snapshot
    if later:
        transcript = transcript._replace(messages=transcript.messages[: later[0].first_message])
        turns = list(takewhile(lambda row: row.id != later[0].id, turns))
    had_conversation = not steps.is_unanswered(snapshot)
    if not earlier and await source_has_moved_on(record):
        snapshot = steps.without_conversation(snapshot)
    if agent_of(provider) != agent_of(record.provider):
        snapshot, offered = steps.without_choices(snapshot), None
    copy = change.applied_to(steps.forked(snapshot, provider, new_id, name), provider, offered)
    if had_conversation and steps.is_unanswered(copy) and not transcript.messages:
        raise BridgeError(
            "unsupported",
            f"{provider.name} cannot take over this conversation, which has no transcript. "
            "Fork without a provider, or create a session.",
        )
    return Fork(Stored(copy, offered), transcript, turns, provider)


async def copy_conversation(source: OpenSession, fork: OpenSession) -> None:
    """Have the provider make its copy now, before the source's next turn."""
    await fork.checkpoints.inherit(source.record.id)
    if steps.is_borrowed(fork.record.snapshot):
        # The source cannot give up its slot while it waits for this.
        await fork.runtime.warm_up(borrow=source.runtime.holds_slot)
        fork.runtime.set_idle()
