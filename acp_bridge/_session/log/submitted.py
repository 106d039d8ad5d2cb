"""Turns that belong to the session and not to a caller: accepting them, and their outcomes.

A turn's row goes from `accepted` through `sent` to `ended`, and its host keeps the lease all that
time. So whoever gets the lease and finds a turn unfinished knows that it is lost.
"""

import hashlib
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._model.content import as_text
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import Result
from acp_bridge._runner.output import Sink
from acp_bridge._session.history import EntryWriter
from acp_bridge._session.log.lines import ChunkMasker, read_entry, to_json, to_line
from acp_bridge._session.log.log import Log, Saving
from acp_bridge._session.policy import Cap
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.record import Ended, Record
from acp_bridge._session.scheduler import Request
from acp_bridge._store.rows import Lease, Turn
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.jobs import Job
from acp_bridge._util.json import encode
from acp_bridge._util.secrets import Secrets
from acp_bridge._util.waiting import Signal
from acp_bridge.entries import Failure, Question, QuestionEnded, TurnEnded, TurnStarted, failure_of
from acp_bridge.events import Event, Text, TextDiscarded, ToolCall

logger = logging.getLogger("acp_bridge")

_UNTOLD = b"{}"  # an outcome that has neither a result nor an error
_WAITING_TURNS = 1000
_WAITING_BYTES = 256 * 1024 * 1024
_LAST_SAVE_SECONDS = 5
_NEVER_RAN = ("turn_lost", "session_closed", "session_busy")
_CHECK_HOLDER_SECONDS = 1
_IDLE_SECONDS = 10


def turn_id_for(session_id: str, key: str) -> str:
    return hashlib.sha256(f"{session_id}\n{key}".encode()).hexdigest()[:32]


@dataclass
class Backlog:
    """Counts the prompts of a bridge's unfinished submitted turns, which are all in memory."""

    size: int = 0

    def add(self, size: int) -> None:
        if self.size and self.size + size > _WAITING_BYTES:
            message = (
                f"Submitted turns may hold {_WAITING_BYTES:,} bytes of prompts, and this one would "
                "pass that. Wait for some results."
            )
            raise BridgeError("limit_exceeded", message, retryable=True)
        self.size += size

    def remove(self, size: int) -> None:
        self.size -= size


class SubmittedTurn(Sink):
    """One turn that this host has accepted. It takes the turn's events to the log."""

    def __init__(self, prompt: Prompt, cap: Cap, request: Request[Result], log: Log) -> None:
        self.id = prompt.id
        self.prompt = prompt
        self.cap = cap
        self.request = request
        self._events: list[Event] = []
        self.put = self._events.append
        self._log = log
        self._sent = False
        self._holds_back = True
        self._secrets = Secrets()
        self._masker: ChunkMasker | None = None

    async def before_send(self, secrets: Secrets) -> None:
        """Saved first, so that a turn which the store calls unsent never was sent."""
        self._secrets = secrets
        self._masker = ChunkMasker(secrets) if secrets.longest else None
        if not self._sent:
            self._sent = True
            self._add([TurnStarted(prompt=as_text(self.prompt.blocks))])
            await self._log.save(Turn(self.id, "sent", log_after=self._log.length)).wait()

    def emit(self, event: Event) -> None:
        self.put(event)
        self.hand_over(0)

    def hand_over(self, size: int) -> bool:
        if self._events:
            self._add(self._masker.mask(self._events) if self._masker else self._events)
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
        if self._masker:
            self._add(self._masker.release())
        try:
            cancelled = Result(stop_reason="cancelled", turn_id=self.id)
            ended = TurnEnded(result=self.request.outcome(lambda: cancelled))
        except BridgeError as error:
            ended = TurnEnded(error=Failure.of(error))
        except Exception as error:  # nobody is there to raise it to
            logger.error("Turn %s failed.", self.id, exc_info=error)
            ended = TurnEnded(error=failure_of(error, prompt_sent=self._sent))
        data, stored = to_json(ended, self._secrets), _UNTOLD if private and self._sent else None
        return data, _save_outcome(self._log, self.id, data, stored)

    def _add(self, events: Sequence[Event]) -> None:
        self._log.add([to_line(self.id, to_json(event, self._secrets)) for event in events])


class Turns:
    """Owns the session's submitted turns that this host has yet to finish."""

    def __init__(
        self,
        tasks: TaskGroup,
        store: SqlStore,
        record: Record,
        log: Log,
        backlog: Backlog,
        tool_output_chars: int,
        start_job: Callable[[Callable[[], Awaitable[None]]], Job[None]],
    ) -> None:
        # The lock keeps a turn from being called lost while it is being accepted.
        self._lock = anyio.Lock(fast_acquire=True)
        self._backlog = backlog
        self._tool_output_chars = tool_output_chars
        self._start_job = start_job
        self._tasks = tasks
        self._store = store
        self._record = record
        self._log = log
        self._mine: dict[str, SubmittedTurn] = {}
        self._jobs: dict[str, Job[bytes | None]] = {}
        self._closed: BridgeError | None = None
        self._swept: Lease | None = None
        """The lease under which the lost turns were last ended."""
        self._watching: Job[None] | None = None

    def __contains__(self, turn_id: str) -> bool:
        return turn_id in self._mine

    @property
    def running(self) -> SubmittedTurn | None:
        # Not always the first: a callback's `submit` is accepted ahead of one that is waiting.
        for turn in self._mine.values():
            if turn.request.started and not turn.request.done.is_set():
                return turn
        return None

    async def accept(self, turn: SubmittedTurn, key: str | None) -> bool:
        """Save a turn, and later the outcome of its request. False if it exists already."""
        # Only the content is compared: a retry may come from a program with a newer output type.
        asked = encode(turn.prompt.blocks)
        digest = None if key is None else hashlib.sha256(encode(key) + asked).hexdigest()
        async with AsyncExitStack() as held:
            lease = await held.enter_async_context(self._log.writing())
            # Even a turn with no key may exist, if it was passed to a host that has since gone.
            earlier = await self._store.turn(self._record.id, turn.id)
            if lease != self._swept or (earlier and earlier.status != "ended"):
                await self.end_lost()
                earlier = earlier and await self._store.turn(self._record.id, turn.id)
            if earlier and not _never_ran(earlier):
                _check_same(earlier, digest)
                return False
            async with self._lock:
                if self._closed:
                    raise self._closed
                if turn.id in self._mine:  # A callback has submitted it meanwhile.
                    return False
                if len(self._mine) >= _WAITING_TURNS:
                    message = f"{_WAITING_TURNS:,} submitted turns are waiting. Wait for results."
                    raise BridgeError("limit_exceeded", message, retryable=True)
                self._backlog.add(len(asked))
                held.callback(self._backlog.remove, len(asked))
                await self._store.accept_turn(lease, turn.id, digest)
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
        if turn_id not in self._jobs:
            await self._log.refresh()
        closed: Ended | None = None
        while True:
            job = self._jobs.get(turn_id)
            ended = await _once_saved(job) if job else None
            if ended:
                return _result_of(ended)
            length = self._log.length
            turn = await self._store.turn(self._record.id, turn_id)
            if closed and not (turn and turn.outcome):
                raise closed
            if not turn:
                message = f"The session has no turn {quote(turn_id)}. Give what submit returned."
                raise BridgeError("invalid_argument", message)
            if turn.outcome is not None:
                logged = await self._logged(turn_id, 0) if self._log.is_private else []
                ended = logged[-1] if logged and isinstance(logged[-1], TurnEnded) else None
                return _result_of(ended or _read_outcome(turn.outcome))
            if self._log.is_ours:
                await self.end_lost()
            if self._log.length == length:  # An outcome is saved together with an entry.
                try:
                    with anyio.move_on_after(_CHECK_HOLDER_SECONDS):
                        await self.wait_for_entries()
                except Ended as error:
                    closed = error

    async def wait_for_entries(self) -> None:
        """Until the log may have grown, or the session has closed.

        One job looks at the store for all of the session's readers.
        """
        if not self._log.is_ours and not self._watching:
            self._watching = self._start_job(self._watch)
        job = self._watching
        await self._log.changed.wait()
        if job and job.error:
            raise job.error

    async def end_lost(self) -> bool:
        """Give the turns of a host that has gone their outcome. True if a living one has any."""
        lease = self._record.held
        if await self._others():
            async with AsyncExitStack() as held:
                try:
                    lease = await held.enter_async_context(self._log.writing())
                except BridgeError as error:
                    if error.kind != "session_busy":
                        raise
                    return True
                async with self._lock:
                    for turn in await self._others():
                        await self._end_lost(turn, lease)
        self._swept = lease
        return False

    async def _watch(self) -> None:
        try:
            is_running = await self.end_lost()
            if not is_running:  # A close is saved before the outcomes of the turns that it ends.
                await self._log.end_if_closed()
            await self._log.watch(_CHECK_HOLDER_SECONDS if is_running else _IDLE_SECONDS)
        except BridgeError as error:
            if error.kind != "store_failed" or not error.retryable:
                raise
            logger.debug("A log could not be read, and is tried again: %s", error)
            await anyio.sleep(_CHECK_HOLDER_SECONDS)
        finally:
            self._watching = None
            self._log.changed.wake()

    def _see_through(self, turn: SubmittedTurn, held: AsyncExitStack) -> None:
        outcome: list[tuple[bytes, Saving]] = []
        ended = Signal()

        def on_end(request: Request[Any]) -> None:  # at once, so before the next turn's entries
            outcome.append(turn.end(self._log.is_private))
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

    async def _others(self) -> list[Turn]:
        """The unfinished turns that are not this host's."""
        mine = set(self._mine)  # One may end while the store is read.
        found = await self._store.unfinished_turns(self._record.id)
        return [turn for turn in found if turn.id not in mine and turn.id not in self._mine]

    async def _end_lost(self, turn: Turn, lease: Lease) -> None:
        turn_id, sent = turn.id, turn.status == "sent"
        has_entries = sent and not self._log.is_private
        logged = await self._logged(turn_id, turn.log_after or 0) if has_entries else []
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
        if sent:
            await self._store.add_lost_turn(lease, turn_id, self._lost_entry(failure, logged))
        self._log.add([to_line(turn_id, encode(event)) for event in _withdrawals(logged)])
        ended = encode(TurnEnded(error=failure))
        await _save_outcome(self._log, turn_id, ended, None).wait()

    def _lost_entry(self, failure: Failure, logged: list[Event]) -> bytes:
        prompt = next((event.prompt for event in logged if isinstance(event, TurnStarted)), "")
        kept = None if self._log.is_private else prompt
        entries = EntryWriter(kept, None, Secrets(), self._tool_output_chars)  # The log is masked.
        return entries.of(failure.partial, failure, in_transcript=False)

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


def _never_ran(turn: Turn) -> bool:
    """Whether it ended with its host or its session before it was sent."""
    error = None if turn.outcome is None else _read_outcome(turn.outcome).error
    return bool(error and error.kind in _NEVER_RAN and not error.prompt_sent)


def _check_same(earlier: Turn, digest: str | None) -> None:
    """A turn of format 2 has no digest, and is taken to be the same."""
    if earlier.digest and earlier.digest != digest:
        raise BridgeError(
            "invalid_argument",
            f"This key belongs to turn {earlier.id}, which was submitted with other content. "
            "Repeat that, or give a new key.",
        )


def _save_outcome(log: Log, turn_id: str, ended: bytes, stored: bytes | None) -> Saving:
    """`stored` takes the place of an outcome that only the log in memory may have."""
    log.add([to_line(turn_id, ended)])
    return log.save(Turn(turn_id, "ended", outcome=stored or ended))


def _withdrawals(events: list[Event]) -> list[QuestionEnded]:
    """For the questions that were left open."""
    ended = {event.question_id for event in events if isinstance(event, QuestionEnded)}
    asked = [event.question_id for event in events if isinstance(event, Question)]
    return [QuestionEnded(question_id=q, reason="withdrawn") for q in asked if q not in ended]


def _sum_up(turn_id: str, events: list[Event]) -> Result:
    text, calls = "", dict[str, ToolCall]()
    for event in events:
        if isinstance(event, Text) and not event.parent_id:
            text += event.text
        elif isinstance(event, TextDiscarded):
            text = text.removesuffix(event.text)
        elif isinstance(event, ToolCall):
            calls[event.id] = event
    return Result(text=text, stop_reason="error", tool_calls=tuple(calls.values()), turn_id=turn_id)


async def _once_saved(job: Job[bytes | None]) -> TurnEnded | None:
    await job.done.wait()
    data = job.outcome(lambda: None)
    return _read_outcome(data) if data else None


def _read_outcome(data: bytes) -> TurnEnded:
    """Pydantic's own parser does not go as deep as a tool's input may."""
    try:
        return TurnEnded.model_validate(json.loads(data))
    except ValueError:
        message = "The turn has ended, but its stored outcome is damaged. Look for it in the log."
        raise BridgeError("record_damaged", message) from None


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
