"""The work that is under way for one open session: admitting it, ordering it and ending it."""

from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from acp_bridge._content import Block
from acp_bridge._errors import BridgeError, quote
from acp_bridge._session.jobs import Gate, Job
from acp_bridge._session.keeper import OnChange
from acp_bridge._session.output import Output
from acp_bridge._session.runner import Runner
from acp_bridge._session.turn import Turn, current_caller
from acp_bridge._session.turn_job import TurnJob
from acp_bridge._types import ElicitationCallback, Permissions

T = TypeVar("T")

_TURN_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Callbacks:
    """What a caller attaches to a session and is never stored. None leaves one as it is."""

    permissions: Permissions | None
    on_change: OnChange | None
    on_elicitation: ElicitationCallback | None

    def __post_init__(self) -> None:
        if not callable(self.permissions) and self.permissions not in (None, "deny", "read", "all"):
            raise BridgeError(
                "invalid_argument",
                f'permissions cannot be {quote(self.permissions)}. Give "deny", "read", "all" '
                "or a function.",
            )
        for name in ("on_change", "on_elicitation"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise BridgeError("invalid_argument", f"{name} must be a function.")

    def attach_to(self, runner: Runner) -> None:
        answerer, keeper = runner.answerer, runner.keeper
        answerer.permissions = self.permissions or answerer.permissions
        answerer.on_elicitation = self.on_elicitation or answerer.on_elicitation
        keeper.on_change = self.on_change or keeper.on_change


class Handle:
    def __init__(self, runner: Runner, on_closed: Callable[[], object]) -> None:
        self.runner = runner
        self.closing: Job[None] | None = None
        self._on_closed = on_closed
        self._jobs: set[Job[Any]] = set()
        self._turns: list[TurnJob] = []
        self._readers: dict[Turn, Hashable] = {}

    def check_open(self) -> None:
        if self.closing:
            raise self._closed()

    async def changing(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` after the changes already asked for, whether or not a turn is running."""
        self._refuse_within("change it", self.runner.changes, self.runner.keeper.writing)
        return await self._run(self.runner.changes, work)

    async def between_turns(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` with the process to itself, after all that was already asked for."""
        self._admit(name)

        async def after_changes() -> T:
            await self.runner.wait_for_changes()
            return await work()

        return await self._run(self.runner.activity, after_changes)

    def queue_turn(self, blocks: list[Block], *, streaming: bool) -> TurnJob:
        self._admit("prompt")
        output = Output(self.runner.host.limits.queued_events if streaming else None)
        self._turns.append(turn := TurnJob(self.runner, blocks, output, self._turns.remove))
        return turn

    @contextmanager
    def reading(self, turn: Turn) -> Iterator[None]:
        """The caller reads this turn's events, so the turn cannot end while the caller waits."""
        self._readers[turn] = current_caller()
        try:
            yield
        finally:
            del self._readers[turn]

    async def cancel_turn(self) -> None:
        if self._turns:
            (turn := self._turns[0]).cancel()
            if not self._called_by_own_work():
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
        if not self._called_by_own_work():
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

    async def _run(self, gate: Gate, work: Callable[[], Awaitable[T]]) -> T:
        ticket = gate.join()

        async def in_turn() -> T:
            try:
                async with ticket:
                    return await work()
            finally:
                self._jobs.discard(job)

        self._jobs.add(job := Job(self.runner.host.tasks, in_turn))
        return await job.result(self._closed)

    def _admit(self, name: str) -> None:
        self.check_open()
        runner = self.runner
        self._refuse_within(f"call {name}", runner.activity, runner.changes, runner.keeper.writing)
        if self._readers:
            me = current_caller()
            if any(reader == me and not turn._exhausted for turn, reader in self._readers.items()):
                raise self._busy(f"call {name}")

    def _refuse_within(self, what: str, *gates: Gate) -> None:
        for gate in gates:
            if gate.held_by_caller:
                raise self._busy(what)

    def _called_by_own_work(self) -> bool:
        runner = self.runner
        gates = (runner.activity, runner.changes, runner.keeper.writing)
        return any(gate.held_by_caller for gate in gates)

    def _busy(self, what: str) -> BridgeError:
        return BridgeError(
            "session_busy",
            f"Cannot {what} from inside this session's own turn or callback: it would wait for "
            "itself. Do it afterwards.",
        )

    def _closed(self) -> BridgeError:
        message = f"Session {self.runner.keeper.id} is closed. Open it again with open_session."
        return BridgeError("session_closed", message)
