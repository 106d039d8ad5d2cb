"""Work that runs in a task of the bridge's.

Work does not run in its caller's task, because nothing shields a task from `asyncio.timeout`.
A cancelled caller only asks the job to stop, and the job stops where that is safe.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from inspect import isawaitable
from typing import Generic, NoReturn, Self, TypeVar

import anyio
from anyio.abc import TaskGroup

from acp_bridge._util.waiting import wait_shielded

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")


class Job(Generic[T]):
    """Owns one piece of work and its outcome. The work sees its maker's context variables."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self.context = copy_context()
        self.done = anyio.Event()
        self.error: Exception | None = None
        self._outcome: tuple[T, ...] = ()
        self._reason: Exception | None = None
        self._scope: anyio.CancelScope | None = None

    def start(self, tasks: TaskGroup) -> Self:
        # The scope is shielded, so that a cancelled host still ends its sessions in good order.
        self._scope = anyio.CancelScope(shield=True)
        tasks.create_task(self._run(self._scope), name="acp_bridge job", context=self.context)
        return self

    def cancel(self, reason: Exception | None = None) -> None:
        """Once started. `reason` is the job's error, unless the work gets to an outcome."""
        self._reason = self._reason or reason
        if self._scope:
            self._scope.cancel()

    def interrupt_after(self, seconds: float) -> None:
        if self._scope:
            self._scope.deadline = anyio.current_time() + seconds

    @property
    def is_cancelled(self) -> bool:
        return bool(self._scope and self._scope.cancel_called)

    @property
    def has_succeeded(self) -> bool:
        return bool(self._outcome)

    async def stop(self) -> None:
        """Cancel the work and wait until it has cleaned up."""
        self.cancel()
        await wait_shielded(self.done)

    async def wait(self) -> None:
        """Wait for the work to end. Cancelling the caller cancels the work."""
        try:
            await self.done.wait()
        except BaseException:
            await self.stop()
            raise

    async def result(self) -> T:
        await self.wait()
        return self.outcome(_cancelled)

    async def finish(self) -> None:
        """Wait for clean-up work, which a cancelled caller does not stop."""
        await wait_shielded(self.done)
        if self.error:
            raise self.error

    def outcome(self, if_cancelled: Callable[[], T]) -> T:
        """What the finished work returned or raised."""
        if self.error:
            raise self.error
        return self._outcome[0] if self._outcome else if_cancelled()

    def end(self, *outcome: T, error: Exception | None = None) -> None:
        """Record how the work ended. With neither argument, it was cancelled."""
        self._outcome, self._scope = outcome, None
        self.error = None if outcome else error or self._reason
        self.done.set()

    async def _run(self, scope: anyio.CancelScope) -> None:
        outcome: tuple[T, ...] = ()
        error = None
        try:
            with scope:
                outcome = (await self._work(),)
        except Exception as failure:
            error = failure
        except anyio.get_cancelled_exc_class():
            error = stray_cancel()  # The task group would take it for its own cancellation.
        finally:
            self.end(*outcome, error=error)


def in_background(tasks: TaskGroup, work: Callable[[], Awaitable[None]]) -> Job[None]:
    """Start work whose outcome nobody reads, so that a failure of it is logged."""

    async def run() -> None:
        try:
            await work()
        except Exception:
            logger.exception("A background task of the bridge has failed.")

    return Job(run).start(tasks)


def _cancelled() -> NoReturn:
    raise RuntimeError("A job was cancelled with no reason while its caller was waiting.")


def stray_cancel() -> RuntimeError:
    return RuntimeError("A callback raised CancelledError, as awaiting a cancelled future does.")


async def maybe_await(value: T | Awaitable[T]) -> T:
    """What a callback returned, whether it is a plain function or an async one."""
    try:
        return await value if isawaitable(value) else value
    except anyio.get_cancelled_exc_class():
        if anyio.current_effective_deadline() == -math.inf:
            raise
        raise stray_cancel() from None
