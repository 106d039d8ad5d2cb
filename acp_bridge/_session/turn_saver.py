"""Saving what came of a turn: its messages, usage and entry in the history, all at once."""

import logging
from datetime import UTC, datetime

import anyio

from acp_bridge._model import snapshot as steps
from acp_bridge._model.content import Block, as_text
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.point import Point
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message, Result
from acp_bridge._runner.outcome import Outcome
from acp_bridge._session import preamble
from acp_bridge._session.history import EntryWriter
from acp_bridge._session.preparation import Prepared
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.record import Edit, as_it_is, worth_adding
from acp_bridge._session.state import OpenSession
from acp_bridge._store.rows import HistoryRow, Stored
from acp_bridge.entries import failure_of
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")


class TurnSaver:
    """Owns one turn's row in the history. Make it just before the prompt is sent."""

    def __init__(self, session: OpenSession, prompt: Prompt, prepared: Prepared) -> None:
        record, point = session.record, prepared.point
        text = as_text(prompt.blocks) if record.snapshot.keep_transcript else None
        limit = session.limits.tool_output_chars
        self._session = session
        self._entries = EntryWriter(text, datetime.now(UTC), prepared.agent.secrets, limit)
        where = point.model_dump_json() if point else None
        self._row = HistoryRow(prompt.id, record.messages, record.messages, point=where)

    async def save(
        self, said: list[list[Block]], prepared: Prepared, outcome: Outcome
    ) -> list[Notice]:
        """What fails here and cannot undo a turn, such as `on_change`, is a notice and no error."""
        session, record = self._session, self._session.record
        agent, result = prepared.agent, outcome.result
        usage = worth_adding(result.usage)
        self._entries.steering += map(as_text, said[1:])
        with anyio.CancelScope(shield=True):  # The turn must be noted before a cancel can strike.
            mark = await agent.mark()
        if not (outcome.completed or result.text or result.tool_calls or len(said) > 1):
            # There is no sign that the prompt reached a model, so it stays out of the transcript.
            self._end_at(record.snapshot, mark)
            row = self._row_for(result, outcome.error, [])
            record.add_turn(_with_use(as_it_is, None), [], usage, row)
            await record.save_turn()
            return []
        messages = []
        if record.snapshot.keep_transcript:
            mask = agent.secrets.mask
            for blocks in said:
                messages.append(Message(role="user", text=mask(as_text(blocks))))
            messages.append(Message(role="assistant", text=mask(result.text), model=result.model))
        session.running.set([], session.running.sent)
        edit = _after_turn(session, prepared, outcome, record.messages + len(messages))
        self._end_at(edit(record.stored).record, mark)
        row = self._row_for(result, outcome.error, messages)
        first_prompt = messages[0].text if messages and not record.messages else None
        record.add_turn(_with_use(edit, first_prompt), messages, usage, row)
        notices = await session.files.after_turn(agent, row.end_message)
        error = await record.save_turn()
        if error:
            logger.error("on_change failed after a turn.", exc_info=error)
            name = type(error).__name__
            text = f"on_change raised {name}. It is called again before the next prompt."
            notices.append(Notice(severity="error", text=text))
        return notices

    async def amend(self, result: Result | None, error: Exception | None) -> None:
        """For a turn whose outcome is known only after it is saved: one that has an `output`."""
        record = self._session.record
        record.amend_turn(self._row_for(result, error, None))
        try:
            await record.flush()
        except BridgeError as failure:
            logger.warning("A turn's output is saved before the session's next use: %s", failure)

    def _end_at(self, snapshot: Snapshot, mark: str | None) -> None:
        point = Point.of(snapshot, None if steps.is_unanswered(snapshot) else mark)
        self._row = self._row._replace(end_point=point.model_dump_json())

    def _row_for(
        self, result: Result | None, error: Exception | None, messages: list[Message] | None
    ) -> HistoryRow:
        """`messages` are about to be added to the transcript."""
        if messages:
            end = self._session.record.messages + len(messages)
            self._row = self._row._replace(end_message=end)
        failure = failure_of(error, prompt_sent=True) if error else None
        entry = self._entries.of(result, failure, in_transcript=bool(messages))
        return self._row._replace(entry=entry)


def _with_use(edit: Edit, first_prompt: str | None) -> Edit:
    """Also notes the time, and the title if the transcript begins with this turn."""
    now = datetime.now(UTC)

    def edit_more(before: Stored) -> Stored:
        snapshot, offered = edit(before)
        if first_prompt:
            snapshot = steps.titled(snapshot, first_prompt)
        return Stored(steps.used(snapshot, now), offered)

    return edit_more


def _after_turn(session: OpenSession, prepared: Prepared, outcome: Outcome, messages: int) -> Edit:
    agent, command = prepared.agent, prepared.reading.command
    # While the transcript is owed the conversation stays new, so that the next prompt brings it.
    answered = command == "none" or (command == "turn" and not prepared.handover)
    if answered:
        agent.after_answer()
    with_conversation = session.runtime.with_conversation(agent)

    def edit(before: Stored) -> Stored:
        snapshot, offered = with_conversation(before)
        if command == "clear" and outcome.completed:
            return Stored(steps.cleared(snapshot, messages), offered)
        if command in ("local", "clear") and steps.is_unanswered(snapshot):
            skips = command == "local" and not prepared.handover  # it is no history to hand over
            start = messages if skips else before.record.history_start
            return Stored(steps.changed(before.record, history_start=start), offered)
        if outcome.forgot_instructions:
            snapshot = steps.instructed(snapshot, False, "")
        elif command == "none":
            snapshot = steps.instructed(snapshot, *preamble.given(agent))
        return Stored(steps.answered(snapshot) if answered else snapshot, offered)

    return edit
