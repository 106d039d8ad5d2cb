"""`Turn`: a running prompt, as its caller sees it."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Self

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge._session.jobs import wait_out
from acp_bridge._session.turn_job import TurnJob
from acp_bridge._types import Result
from acp_bridge.events import Event

caller: ContextVar[Hashable | None] = ContextVar("acp_bridge_caller", default=None)
"""Who is calling, where that is not simply the task: the blocking API sets its thread."""


def current_caller() -> Hashable:
    return caller.get() or anyio.get_current_task().id


class Turn:
    """Iterate it for the events. A turn that fails raises at the end of them."""

    def __init__(self, job: TurnJob) -> None:
        self._job = job
        self._output = job.output
        self._events = job.output.events
        self._exhausted = False

    @property
    def result(self) -> Result:
        """Available once the events have ended or the `async with` block is left."""
        if self._job.error:
            raise self._job.error
        if not self._output.finished or self._job.result is None:
            message = "The turn is still running. Read its events to the end, or leave its block."
            raise BridgeError("session_busy", message)
        return self._job.result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._output.finished:
                failed, self._exhausted = not self._exhausted and self._job.error, True
                raise failed or StopAsyncIteration
            self._output.caught_up()
            await self._output.arrived.wait()
        return self._events.popleft()

    async def _wait_until_sent(self) -> None:
        while not self._job.sent and not self._output.finished:
            await self._output.arrived.wait()
        if self._job.error and not self._job.sent:
            raise self._job.error

    async def _close(self) -> Exception | None:
        """Cancel and drain the turn. Returns its error if the caller has not had it yet."""
        self._job.cancel()
        await wait_out(self._job.done)
        return None if self._exhausted else self._job.error
