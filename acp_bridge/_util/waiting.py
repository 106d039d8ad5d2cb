"""The small tools with which one task waits for another."""

import anyio


class Signal:
    """Wakes whoever waits at this moment. Unlike an event, it can be used again."""

    def __init__(self) -> None:
        self._next: anyio.Event | None = None

    def wake(self) -> None:
        if self._next:
            self._next.set()
            self._next = None

    async def wait(self) -> None:
        if not self._next:
            self._next = anyio.Event()
        await self._next.wait()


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


async def wait_shielded(event: anyio.Event) -> None:
    """Wait for clean-up, even while being cancelled."""
    if not event.is_set():
        with anyio.CancelScope(shield=True):
            await event.wait()
