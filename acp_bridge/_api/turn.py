"""`Turn`: a running prompt, as its caller sees it."""

from collections.abc import Callable
from typing import Generic, Self

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import OutputT, Result
from acp_bridge._session.feed import TurnQueue
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.scheduler import Request, Scheduler
from acp_bridge.events import Event


class Turn(Generic[OutputT]):
    """A running turn, which `Session.stream` gives. Iterate over it for its events.

    Each item is an `acp_bridge.events.Event`. A turn that fails raises its error after its last
    event. If you fall behind, the agent is made to wait. That time does not count as its silence,
    and `Session.cancel` still works.
    """

    def __init__(
        self, prompt: Prompt, request: Request[Result], queue: TurnQueue, on_end: Callable[[], None]
    ) -> None:
        self._prompt = prompt
        self._request = request
        self._queue = queue
        self._events = queue.events
        self._on_end = on_end
        self._ended = False

    @property
    def result(self) -> Result[OutputT]:
        """The turn's `Result`, once the events have ended or the `async with` block is left.

        Raises:
            BridgeError: `session_busy` while the turn is running, or the error of a turn that
                failed.
        """
        if not self._queue.closed:
            message = "The turn is still running. Read its events to the end, or leave its block."
            raise BridgeError("session_busy", message)
        return self._request.outcome(self._prompt.never_sent)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._queue.closed:
                failed, self._ended = not self._ended and self._request.error, True
                self._on_end()
                raise failed or StopAsyncIteration
            await self._queue.wait_for_events()
        return self._events.popleft()


def next_waiting(turn: Turn) -> Callable[[], Event]:
    """A function that takes an event without waiting, from any thread, or raises IndexError."""
    return turn._events.popleft  # noqa: SLF001


class TurnBlock:
    """Begins once the prompt is sent. Leaving cancels the turn, and raises an unseen error.

    A class, since nested generators that are left open at exit are closed in any order.
    """

    def __init__(
        self, prompt: Prompt, request: Request[Result], queue: TurnQueue, scheduler: Scheduler
    ) -> None:
        self._prompt = prompt
        self._request = request
        self._queue = queue
        self._scheduler = scheduler
        self._read_to_end = False

    async def __aenter__(self) -> Turn:
        request, queue = self._request, self._queue
        request.on_end(lambda request: queue.close())
        try:
            await queue.wait_until_open()
        except BaseException:
            await request.stop()
            raise
        if request.error and not queue.opened:
            raise request.error
        self._stop_reading = self._scheduler.reading(request)
        return Turn(self._prompt, request, queue, self._on_end)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._stop_reading()
        await self._request.stop()
        if self._request.error and not (error or self._read_to_end):
            raise self._request.error

    def _on_end(self) -> None:
        self._read_to_end = True
        self._stop_reading()
