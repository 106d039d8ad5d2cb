"""The work that is under way for one open session: admitting it, ordering it and ending it."""

from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from acp_bridge._content import Block
from acp_bridge._errors import BridgeError
from acp_bridge._session.jobs import Job, Ticket, held_gates
from acp_bridge._session.output import Output
from acp_bridge._session.runner import Runner
from acp_bridge._session.turn import Turn, current_caller
from acp_bridge._session.turn_job import TurnJob

T = TypeVar("T")
Work = Callable[[], Awaitable[T]]
Readers = dict[Hashable, list[Turn]]
"""For each caller that is inside `stream` blocks on a bridge, their turns."""

_TURN_GRACE_SECONDS = 0.5


class Handle:
    """Work takes its place in line when it is asked for, before anything is awaited."""

    def __init__(self, runner: Runner, readers: Readers, on_closed: Callable[[], object]) -> None:
        self.runner = runner
        self.closing: Job[None] | None = None
        self._readers = readers
        self._on_closed = on_closed
        self._jobs: set[Job[Any]] = set()
        self._switches: set[Job[Any]] = set()
        self._turns: list[TurnJob] = []

    def check_open(self) -> None:
        if self.closing:
            raise self._closed()

    def change(self, work: Work[T]) -> Job[T]:
        """Run `work` after the changes already asked for, whether or not a turn is running."""
        runner = self.runner
        if runner.changes.held_by_caller or runner.keeper.writing.held_by_caller:
            raise _busy("change it")
        if self._switches and not self._waits_for_caller():
            return self.switch("configure", work)  # or the switch would wipe it out
        return self._start(runner.changes.join(), work)

    def switch(self, name: str, work: Work[T]) -> Job[T]:
        """Run `work` between turns, as a change that later changes wait for."""

        async def as_a_change() -> T:
            async with self.runner.changes.join():
                return await work()

        self._switches.add(job := self._start(self._admit(name), as_a_change))
        return job

    def between_turns(self, name: str, work: Work[T]) -> Job[T]:
        """Run `work` with the process to itself, after all that was already asked for."""

        async def after_changes() -> T:
            await self.runner.wait_for_changes()
            return await work()

        return self._start(self._admit(name), after_changes)

    async def result(self, job: Job[T]) -> T:
        return await job.result(self._closed)

    def queue_turn(self, blocks: list[Block], *, streaming: bool, commands: bool) -> TurnJob:
        if not isinstance(commands, bool):
            raise BridgeError("invalid_argument", "commands must be True or False.")
        output = Output(self.runner.host.limits.queued_events if streaming else None)
        turn = TurnJob(
            self.runner,
            self._admit("prompt"),
            blocks,
            output,
            self._turns.remove,
            commands=commands,
        )
        self._turns.append(turn)
        return turn

    @contextmanager
    def reading(self, turn: Turn) -> Iterator[None]:
        """The caller reads this turn's events, so the turn may be waiting for the caller."""
        turns = self._readers.setdefault(reader := current_caller(), [])
        turns.append(turn)
        try:
            yield
        finally:
            turns.remove(turn)
            if not turns:
                del self._readers[reader]

    def refuse_own_work(self, name: str) -> None:
        if self._waits_for_caller():
            raise _busy(f"call {name}")

    async def cancel_turn(self) -> None:
        if self._turns:
            (turn := self._turns[0]).cancel()
            if not self._called_back():
                await turn.done.wait()

    def begin_close(self) -> Job[None]:
        if not self.closing:
            self.closing = Job(self.runner.host.tasks, self._close)
            for turn in self._turns:
                turn.cancel(self._closed())
            for job in self._jobs:
                job.cancel()
        return self.closing

    async def close(self) -> None:
        closing = self.begin_close()
        if not self._called_back():
            await closing.finish()

    async def _close(self) -> None:
        # A turn gets a moment to stop by itself, so that the provider saves it.
        with anyio.move_on_after(_TURN_GRACE_SECONDS):
            await self._wait_for_work()
        self.runner.end()
        await self._wait_for_work()
        await self.runner.stop()
        self.runner.backlog.close()
        self._on_closed()

    async def _wait_for_work(self) -> None:
        for done in [*(turn.done for turn in self._turns), *(job.done for job in self._jobs)]:
            await done.wait()

    def _start(self, ticket: Ticket, work: Work[T]) -> Job[T]:
        async def in_turn() -> T:
            try:
                async with ticket:
                    return await work()
            finally:
                self._jobs.discard(job)
                self._switches.discard(job)

        self._jobs.add(job := Job(self.runner.host.tasks, in_turn))
        return job

    def _admit(self, name: str) -> Ticket:
        self.check_open()
        self.refuse_own_work(name)
        ticket = self.runner.activity.join()
        # Another session that waits for this caller cannot give up its live slot.
        if any(gate.owner.live for gate in held_gates()):
            self.runner.hurry()
        for turn in self._read_by_caller():
            turn._job.output.when_stalled(self.runner.hurry)
        return ticket

    def _waits_for_caller(self) -> bool:
        runner = self.runner
        return self._called_back() or any(t._job.runner is runner for t in self._read_by_caller())

    def _called_back(self) -> bool:
        return any(gate.owner is self.runner for gate in held_gates())

    def _read_by_caller(self) -> list[Turn]:
        turns = self._readers.get(current_caller(), []) if self._readers else []
        return [turn for turn in turns if not turn._exhausted]

    def _closed(self) -> BridgeError:
        message = f"Session {self.runner.keeper.id} is closed. Open it again with open_session."
        return BridgeError("session_closed", message)


def _busy(what: str) -> BridgeError:
    return BridgeError(
        "session_busy",
        f"Cannot {what} from inside this session's own turn or callback: it would wait for "
        "itself. Do it afterwards.",
    )
