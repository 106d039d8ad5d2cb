"""Tasks that the bridge owns, and the queues in which they take their turn.

Work runs in a bridge's task and not in its caller's, because nothing shields a task from
`asyncio.timeout`. A cancelled caller only asks the work to stop, and it stops where it is safe.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")

_held: ContextVar[tuple["Ticket", ...]] = ContextVar("acp_bridge_held", default=())


class Job(Generic[T]):
    def __init__(self, tasks: TaskGroup, work: Callable[[], Awaitable[T]]) -> None:
        # Shielded, so that a cancelled host still ends its sessions in good order.
        self._scope = anyio.CancelScope(shield=True)
        self._outcome: list[T] = []
        self.error: Exception | None = None
        self.done = anyio.Event()
        tasks.start_soon(self._run, work)

    def cancel(self) -> None:
        self._scope.cancel()

    async def stop(self) -> None:
        """Cancel the work and wait until it has cleaned up."""
        self.cancel()
        await wait_out(self.done)

    async def finish(self) -> None:
        """Wait for clean-up work, which a cancelled caller does not stop."""
        await wait_out(self.done)
        if self.error:
            raise self.error

    async def result(self, if_cancelled: Callable[[], Exception]) -> T:
        try:
            await self.done.wait()
        except BaseException:
            await self.stop()
            raise
        if self._outcome:
            return self._outcome[0]
        raise self.error or if_cancelled()

    async def _run(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            with self._scope:
                self._outcome.append(await work())
        except Exception as error:
            self.error = error
        except anyio.get_cancelled_exc_class():
            # Not ours, and the task group would take it for its own.
            self.error = stray_cancel()
        finally:
            self.done.set()


async def wait_out(event: anyio.Event) -> None:
    """Wait for clean-up, even while being cancelled."""
    if not event.is_set():
        with anyio.CancelScope(shield=True):
            await event.wait()


async def settled(value: T | Awaitable[T]) -> T:
    """What a callback returned, whether it is a plain function or an async one."""
    try:
        return await value if isawaitable(value) else value
    except anyio.get_cancelled_exc_class():
        if anyio.current_effective_deadline() == -math.inf:
            raise
        raise stray_cancel() from None


def stray_cancel() -> RuntimeError:
    return RuntimeError("A callback raised CancelledError, as awaiting a cancelled future does.")


class Gate:
    """A first-come lock. A place in line is taken without waiting, so calls keep their order."""

    def __init__(self, on_busy: Callable[[bool], None] = lambda busy: None) -> None:
        self.owner: Any = None
        """What must wait while the gate is shut."""
        self._line: deque[Ticket] = deque()
        self._on_busy = on_busy

    @property
    def busy(self) -> bool:
        return bool(self._line)

    @property
    def held_by_caller(self) -> bool:
        """Whether the running code was called by the holder, and so would wait for itself."""
        return bool(self._line) and self._line[0] in _held.get()

    def join(self) -> "Ticket":
        ticket = Ticket(self, anyio.Event() if self._line else None)
        self._line.append(ticket)
        if len(self._line) == 1:
            self._on_busy(True)
        return ticket

    def leave(self, ticket: "Ticket") -> None:
        self._line.remove(ticket)
        if not self._line:
            self._on_busy(False)
        elif called := self._line[0].called:
            called.set()


def held_gates() -> list[Gate]:
    """The gates that stay shut until the running code is done."""
    return [ticket.gate for ticket in _held.get() if ticket.gate.held_by_caller]


class Ticket:
    def __init__(self, gate: Gate, called: anyio.Event | None) -> None:
        self.called = called
        self.gate = gate

    async def __aenter__(self) -> None:
        try:
            if self.called:
                await self.called.wait()
        except BaseException:
            self.gate.leave(self)
            raise
        self._token = _held.set((*_held.get(), self))

    async def __aexit__(self, *exc_info: object) -> None:
        _held.reset(self._token)
        self.gate.leave(self)
