"""Blocking work that must get done, even during clean-up."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio
import anyio.to_thread

T = TypeVar("T")


async def off_loop(work: Callable[[], T], limiter: anyio.CapacityLimiter | None = None) -> T:
    """Run in a thread; or right here if none can start, as when Python 3.12 is exiting.

    Work that has begun ends before this does. It returns in spite of a cancel scope; asyncio's
    own cancellation cannot be held back, and is raised once the work has ended.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    async def run_in_thread() -> None:
        try:
            await anyio.to_thread.run_sync(run, limiter=anyio.CapacityLimiter(1))
        except RuntimeError:
            run()

    async with limiter or anyio.to_thread.current_default_thread_limiter():
        # `Task.cancel` goes through a shield and abandons the thread. A task group waits for it.
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as group:
                group.start_soon(run_in_thread)
    return outcome.result(timeout=0)
