"""The small tools with which one task waits for another."""

import sys
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from asyncio import Future  # a trio host is spared the import


def on_asyncio() -> bool:
    if "trio" not in sys.modules:  # every wait asks, and anyio is slow to answer
        return True
    # anyio has no public way to name the event loop that it is running on.
    return anyio.get_cancelled_exc_class().__module__.startswith("asyncio")


class Signal:
    """Wakes whoever waits at this moment. Costs nothing when nobody does."""

    def __init__(self) -> None:
        self._waiters: list[Future[None] | anyio.Event] = []

    def wake(self) -> None:
        for waiter in self._waiters:
            if isinstance(waiter, anyio.Event):
                waiter.set()
            elif not waiter.done():
                waiter.set_result(None)

    async def wait(self) -> None:
        # An anyio event costs several times what a future does, and every turn waits.
        waiter = sys.modules["asyncio"].Future() if on_asyncio() else anyio.Event()
        self._waiters.append(waiter)
        try:
            await (waiter.wait() if isinstance(waiter, anyio.Event) else waiter)
        finally:
            self._waiters.remove(waiter)


class Latch:
    """As `anyio.Event`, at the cost of a `Signal`."""

    def __init__(self) -> None:
        self._is_set = False
        self._signal = Signal()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._signal.wake()

    async def wait(self) -> None:
        await (anyio.lowlevel.checkpoint() if self._is_set else self._signal.wait())


class Timeout:
    """Seconds to spend on several waits, not counting time in which the host was stopped.

    It counts in ten steps, so a stopped or blocked host loses at most one of them.
    """

    def __init__(self, seconds: float) -> None:
        self._step = seconds / 10
        self._left = seconds

    async def wait(self, event: anyio.Event) -> None:
        while not event.is_set():
            if self._left <= 0:
                raise TimeoutError
            began, step = anyio.current_time(), min(self._step, self._left)
            with anyio.move_on_after(step):
                await event.wait()
            self._left -= min(anyio.current_time() - began, step)


async def wait_shielded(event: anyio.Event | Latch) -> None:
    """Wait for clean-up, even while being cancelled."""
    if not event.is_set():
        with anyio.CancelScope(shield=True):
            await event.wait()
