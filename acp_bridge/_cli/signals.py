"""Running a command's async part so that a signal ends it, and its providers, in good order."""

import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
import click
from anyio.abc import TaskGroup, TaskStatus

from acp_bridge._cli import output
from acp_bridge._errors import BridgeError
from acp_bridge._session.session import Session

T = TypeVar("T")


class Interrupts:
    def __init__(self) -> None:
        self.session: Session | None = None
        """While this is set, the first Ctrl-C only cancels its turn."""
        self.received: int | None = None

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
        raise click.exceptions.Exit(128 + watcher.received)
    if errors:
        raise errors[0]
    return results[0]
