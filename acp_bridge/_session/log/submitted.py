"""Turns that belong to the session and not to a caller: accepting them, and their outcomes.

A turn's stream in the store has a chunk for each stage that it has reached, and the last is its
outcome. Its host keeps the lease from the first to the last. So whoever gets the lease and finds a
turn unfinished knows that it is lost.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import Result
from acp_bridge._runner.output import Sink
from acp_bridge._session.log.lines import Chunks, read_entry, to_json, to_line
from acp_bridge._session.log.log import Log, Saving
from acp_bridge._session.policy import Cap
from acp_bridge._session.record import Record
from acp_bridge._session.scheduler import Request
from acp_bridge._store.protocol import Append, Batch, Drop, Store, write_one
from acp_bridge._util.jobs import Job, lazy_lock
from acp_bridge._util.json import encode
from acp_bridge._util.secrets import Secrets
from acp_bridge._util.waiting import Signal
from acp_bridge.entries import Failure, Question, QuestionEnded, TurnEnded, TurnStarted
from acp_bridge.events import Event, Text, TextDiscarded, ToolCall

logger = logging.getLogger("acp_bridge")

_ACCEPTED, _SENT, _ENDED = 1, 2, 3
_STAGES = "turn/"
_UNFINISHED = "unfinished/"  # an index, so that finding them does not read every turn
_UNTOLD = b"{}"  # an outcome that has neither a result nor an error
_WAITING_TURNS = 1000
_LAST_SAVE_SECONDS = 5
_NEVER_RAN = ("turn_lost", "session_closed", "session_busy")
CHECK_HOLDER_SECONDS = 1


def turn_id_for(session_id: str, key: str) -> str:
    return hashlib.sha256(f"{session_id}\n{key}".encode()).hexdigest()[:32]


class SubmittedTurn(Sink):
    """One turn that this host has accepted. It takes the turn's events to the log."""

    def __init__(
        self, turn_id: str, prompt: str, cap: Cap, request: Request[Result], log: Log
    ) -> None:
        self.id = turn_id
        self.cap = cap
        self.request = request
        self._events: list[Event] = []
        self.put = self._events.append
        self._prompt = prompt
        self._log = log
        self._sent = False
        self._holds_back = True
        self._secrets = Secrets()
        self._chunks: Chunks | None = None

    async def before_send(self, secrets: Secrets) -> None:
        """Saved first, so that a turn which the store calls unsent never was sent."""
        self._secrets, self._chunks = secrets, Chunks(secrets) if secrets.longest else None
        if not self._sent:
            self._sent = True
            self._add([TurnStarted(prompt=self._prompt)])
            await self._log.save(Append(_STAGES + self.id, b"%d" % self._log.length)).wait()

    def emit(self, event: Event) -> None:
        self.put(event)
        self.hand_over(0)

    def hand_over(self, size: int) -> bool:
        if self._events:
            self._add(self._chunks.sift(self._events) if self._chunks else self._events)
            self._events.clear()
        if self._log.error:
            self.request.cancel(self._log.error)
        return self._holds_back and self._log.is_full

    async def wait_for_reader(self) -> None:
        self._log.save()
        while self._holds_back and self._log.is_full:
            await self._log.changed.wait()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self._log.changed.wake()

    def end(self, private: bool) -> tuple[bytes, Saving]:
        """Once its request is done: the last event, on its way to the store."""
        self.hand_over(0)
        if self._chunks:
            self._add(self._chunks.release())
        try:
            cancelled = Result(stop_reason="cancelled", turn_id=self.id)
            ended = TurnEnded(result=self.request.outcome(lambda: cancelled))
        except BridgeError as error:
            ended = TurnEnded(error=Failure.of(error))
        except Exception as error:  # nobody is there to raise it to
            logger.error("Turn %s failed.", self.id, exc_info=error)
            text = f"The turn ended with {type(error).__name__}. Its host's log has the details."
            ended = TurnEnded(
                error=Failure(kind="provider_error", message=text, prompt_sent=self._sent)
            )
        stage = _SENT if self._sent else _ACCEPTED
        data, stored = to_json(ended, self._secrets), _UNTOLD if private and self._sent else None
        return data, _save_outcome(self._log, self.id, stage, data, stored)

    def _add(self, events: Sequence[Event]) -> None:
        self._log.add([to_line(self.id, to_json(event, self._secrets)) for event in events])


class Turns:
    """Owns the session's submitted turns that this host has yet to finish."""

    _lock = lazy_lock()  # against calling a turn lost as it is accepted

    def __init__(self, tasks: TaskGroup, store: Store, record: Record, log: Log) -> None:
        self._tasks = tasks
        self._store = store
        self._record = record
        self._log = log
        self._private = not record.snapshot.keep_transcript
        self._mine: dict[str, SubmittedTurn] = {}
        self._jobs: dict[str, Job[bytes | None]] = {}
        self._closed: BridgeError | None = None

    def __contains__(self, turn_id: str) -> bool:
        return turn_id in self._mine

    @property
    def running(self) -> SubmittedTurn | None:
        # Not always the first: a callback's `submit` is accepted ahead of one that is waiting.
        for turn in self._mine.values():
            if turn.request.started and not turn.request.done.is_set():
                return turn
        return None

    async def accept(self, turn: SubmittedTurn) -> bool:
        """Save a turn, and later the outcome of its request. False if it exists already."""
        if turn.id in self._mine:
            return False
        if len(self._mine) >= _WAITING_TURNS:
            message = f"{_WAITING_TURNS:,} submitted turns are waiting. Wait for some results."
            raise BridgeError("limit_exceeded", message, retryable=True)
        async with AsyncExitStack() as held:
            lease = await held.enter_async_context(self._log.writing())
            await self.end_lost()
            async with self._lock:
                if self._closed:
                    raise self._closed
                if await self._exists(turn.id):
                    return False
                stages, index = _STAGES + turn.id, _UNFINISHED + turn.id
                changes = Drop(stages), Append(stages, b""), Append(index, b"")
                await write_one(self._store, Batch(self._record.id, changes, lease))
                self._see_through(turn, held.pop_all())
        return True

    async def close(self, reason: BridgeError) -> None:
        """End the turns. One whose outcome a busy store has not taken in time is lost."""
        self._closed = reason
        with anyio.move_on_after(_LAST_SAVE_SECONDS):
            async with self._lock:
                for turn in reversed(list(self._mine.values())):
                    turn.request.cancel(reason)
            for job in list(self._jobs.values()):
                await job.done.wait()
        for job in list(self._jobs.values()):
            await job.stop()

    async def outcome(self, turn_id: str) -> Result:
        """Waits for it, whichever host runs the turn."""
        if (job := self._jobs.get(turn_id)) and (ended := await _once_saved(job)):
            return _result_of(ended)
        while True:
            stage, data = await self._stage(turn_id)
            if stage == _ENDED:
                logged = await self._logged(turn_id, 0) if self._private else []
                ended = logged[-1] if logged and isinstance(logged[-1], TurnEnded) else None
                return _result_of(ended or _read_outcome(data))
            if not stage:
                message = f"The session has no turn {quote(turn_id)}. Give what submit returned."
                raise BridgeError("invalid_argument", message)
            await self.end_lost()
            with anyio.move_on_after(CHECK_HOLDER_SECONDS):
                await self._store.watch(self._record.id, _STAGES + turn_id, stage)

    async def end_lost(self) -> bool:
        """Give the turns of a host that has gone their outcome. True if a living one has any."""
        if not await self._others():
            return False
        async with AsyncExitStack() as held:
            try:
                await held.enter_async_context(self._log.writing())
            except BridgeError as error:
                if error.kind != "session_busy":
                    raise
                return True
            async with self._lock:
                for turn_id in await self._others():
                    await self._end_lost(turn_id)
        return False

    def _see_through(self, turn: SubmittedTurn, held: AsyncExitStack) -> None:
        outcome: list[tuple[bytes, Saving]] = []
        ended = Signal()

        def on_end(request: Request[Any]) -> None:  # at once, so before the next turn's entries
            outcome.append(turn.end(self._private))
            ended.wake()

        async def finish() -> bytes | None:
            try:
                async with held:
                    while not outcome:
                        await ended.wait()
                    data, saving = outcome[0]
                    await saving.wait()
                return data
            except BridgeError as error:
                logger.error("The outcome of turn %s was not saved: %s", turn.id, error)
                return None
            finally:
                del self._mine[turn.id], self._jobs[turn.id]

        self._mine[turn.id], self._jobs[turn.id] = turn, Job(finish).start(self._tasks)
        turn.request.on_end(on_end)

    async def _exists(self, turn_id: str) -> bool:
        """False also for one that ended with its host or session before it was sent."""
        stage, data = await self._stage(turn_id)
        if stage != _ENDED:
            return stage > 0
        error = _read_outcome(data).error
        return not (error and error.kind in _NEVER_RAN and not error.prompt_sent)

    async def _others(self) -> list[str]:
        """The unfinished turns that are not this host's."""
        mine = set(self._mine)  # one may end while the store is read
        names = await self._store.lengths(self._record.id, _UNFINISHED)
        found = [name.removeprefix(_UNFINISHED) for name in names]
        return [each for each in found if each not in mine and each not in self._mine]

    async def _end_lost(self, turn_id: str) -> None:
        stage, data = await self._stage(turn_id)
        sent = stage == _SENT
        logged = await self._logged(turn_id, int(data)) if sent and not self._private else []
        advice = (
            "Its prompt was sent, so see what it did before you ask again."
            if sent
            else "Its prompt was never sent, so submit it again."
        )
        failure = Failure(
            kind="turn_lost",
            message=f"The host that had this turn stopped before the turn ended. {advice}",
            retryable=not sent,
            prompt_sent=sent,
            partial=_sum_up(turn_id, logged) if sent else None,
        )
        self._log.add([to_line(turn_id, encode(event)) for event in _withdrawals(logged)])
        ended = encode(TurnEnded(error=failure))
        await _save_outcome(self._log, turn_id, stage, ended, None).wait()

    async def _logged(self, turn_id: str, after: int) -> list[Event]:
        """The turn's events, as far as the log still has them."""
        events, mark = [], b'"turn_id":"%b"' % turn_id.encode()
        while after < self._log.length:
            try:
                lines = await self._log.read(after)
            except BridgeError as error:
                if error.kind != "limit_exceeded":
                    raise
                after = error.data["after"]
            else:
                events += [read_entry(line).event for _, line in lines if mark in line[:80]]
                after = lines[-1][0]
            await anyio.lowlevel.checkpoint()
        return events

    async def _stage(self, turn_id: str) -> tuple[int, bytes]:
        chunks = await self._store.read(self._record.id, _STAGES + turn_id)
        return (chunks[-1].end, chunks[-1].data) if chunks else (0, b"")


def _save_outcome(log: Log, turn_id: str, stage: int, ended: bytes, stored: bytes | None) -> Saving:
    """`stored` takes the place of an outcome that only the log in memory may have."""
    log.add([to_line(turn_id, ended)])
    outcome = Append(_STAGES + turn_id, stored or ended, _ENDED - stage)
    return log.save(outcome, Drop(_UNFINISHED + turn_id))


def _withdrawals(events: list[Event]) -> list[QuestionEnded]:
    """For the questions that were left open."""
    ended = {event.question_id for event in events if isinstance(event, QuestionEnded)}
    asked = [event.question_id for event in events if isinstance(event, Question)]
    return [QuestionEnded(question_id=q, reason="withdrawn") for q in asked if q not in ended]


def _sum_up(turn_id: str, events: list[Event]) -> Result:
    text, calls = "", dict[str, ToolCall]()
    for event in events:
        if isinstance(event, Text):
            text += event.text
        elif isinstance(event, TextDiscarded):
            text = text.removesuffix(event.text)
        elif isinstance(event, ToolCall):
            calls[event.id] = event
    return Result(text=text, stop_reason="error", tool_calls=tuple(calls.values()), turn_id=turn_id)


async def _once_saved(job: Job[bytes | None]) -> TurnEnded | None:
    await job.done.wait()
    return _read_outcome(data) if (data := job.outcome(lambda: None)) else None


def _read_outcome(data: bytes) -> TurnEnded:
    """Pydantic's own parser does not go as deep as a tool's input may."""
    return TurnEnded.model_validate(json.loads(data))


def _result_of(ended: TurnEnded) -> Result:
    if ended.result:
        return ended.result
    if ended.error:
        raise ended.error.error()
    error = BridgeError(
        "turn_lost",
        "The turn has run, but with keep_transcript=False its outcome was only in the memory of "
        "its host, and is gone.",
    )
    error.prompt_sent = True
    raise error
