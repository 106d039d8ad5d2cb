"""Blocking work that must get done, even during clean-up."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread

T = TypeVar("T")


async def off_loop(work: Callable[[], T], limiter: anyio.CapacityLimiter | None = None) -> T:
    """Run in a thread; or right here if none can start, as when Python 3.12 is exiting."""
    began = False

    def run() -> T:
        nonlocal began
        began = True
        return work()

    try:
        return await anyio.to_thread.run_sync(run, limiter=limiter)
    except RuntimeError:
        if began:
            raise
    return work()
