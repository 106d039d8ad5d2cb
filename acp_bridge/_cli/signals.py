"""Running a command's async part so that a signal ends it, and its agents, in good order."""

import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import anyio
import click
from anyio.abc import TaskGroup, TaskStatus

from acp_bridge._api.session import Session
from acp_bridge._cli import output
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result

T = TypeVar("T")


class Signalled(Exception):
    """A signal has ended the command before it had a result."""

    def __init__(self, number: int, partial: Result | None = None) -> None:
        self.number = number
        self.partial = partial


class Overdue(Exception):
    """Not `TimeoutError`, which as an `OSError` would pass for a failure of the read."""


class Interrupts:
    def __init__(self) -> None:
        self.session: Session | None = None
        """While this is set, the first Ctrl-C only cancels its turn."""
        self.received: int | None = None
        self.partial: Result | None = None
        """What a turn that was cut short had produced."""

    async def watch(
        self, work: anyio.CancelScope, tasks: TaskGroup, task_status: TaskStatus[None]
    ) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        with anyio.open_signal_receiver(*numbers) as signals:
            task_status.started()
            async for number in signals:
                gently = number == signal.SIGINT and not self.received
                self.received = number
                if self.session:
                    tasks.start_soon(_cancel if gently else Session.close, self.session)
                if not (self.session and gently):
                    work.cancel()


async def _cancel(session: Session) -> None:
    with suppress(BridgeError):  # closed meanwhile, which cancels too
        await session.cancel()


@contextmanager
def interruptible(seconds: float | None) -> Iterator[None]:
    """Round a blocking read. SIGTERM raises `Signalled`, and `seconds` passing `Overdue`."""

    def interrupt(number: int, frame: object) -> None:
        raise Signalled(number) if number == signal.SIGTERM else Overdue

    if not hasattr(signal, "SIGALRM"):
        yield
        return
    before = {n: signal.signal(n, interrupt) for n in (signal.SIGTERM, signal.SIGALRM)}
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)


def run_async(work: Callable[[], Awaitable[T]], interrupts: Interrupts | None = None) -> T:
    """What `work` returns. A signal cancels it, and the command exits with 128 plus its number."""
    watcher = interrupts or Interrupts()
    results: list[T] = []
    errors: list[Exception] = []

    async def supervise() -> None:
        scope = anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            if hasattr(signal, "SIGHUP"):  # Windows has only KeyboardInterrupt
                await tasks.start(watcher.watch, scope, tasks)
            try:
                with scope:
                    results.append(await work())
            except Exception as error:  # raised outside, or the task group would wrap it
                errors.append(error)
            tasks.cancel_scope.cancel()

    anyio.run(supervise)
    if watcher.received:
        with suppress(OSError):  # the terminal may be what went away
            output.end_line()
        if not results:
            raise Signalled(watcher.received, watcher.partial)
        raise click.exceptions.Exit(128 + watcher.received)
    if errors:
        raise errors[0]
    return results[0]
