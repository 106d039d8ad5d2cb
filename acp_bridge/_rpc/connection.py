"""One client. On stdio it owns the sessions that it has used, and is sent their events."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import anyio
from anyio.abc import TaskGroup

from acp_bridge._api.bridge import Bridge, manager_of
from acp_bridge._api.session import ByKey, Session, state_of
from acp_bridge._model.errors import BridgeError
from acp_bridge._rpc.outbox import EventSink, Outbox
from acp_bridge._rpc.params import Params
from acp_bridge._rpc.questions import Questions
from acp_bridge._runner.output import Sink
from acp_bridge.events import Notice

_WAITING_BYTES = 256 * 1024 * 1024
_BYTES_PER_REQUEST = 4096  # counted for each, besides its line, for the task that carries it out


class Call(NamedTuple):
    """What a method needs of the request that it serves."""

    connection: "Connection"
    on_use: Callable[[Session], None]
    sink: Callable[[str], Sink]

    def target(self, key: str) -> ByKey:
        return ByKey(key, self.on_use, self.sink)


Run = Callable[[Call, Any], Awaitable[Any]]


@dataclass
class Waiting:
    """Counts the requests that are not answered yet."""

    limit: int | None = None
    requests: int = 0
    size: int = 0

    def add(self, size: int) -> None:
        self.requests += 1
        self.size += size + _BYTES_PER_REQUEST

    def remove(self, size: int) -> None:
        self.requests -= 1
        self.size -= size + _BYTES_PER_REQUEST

    def refusal(self, *, makes_room: bool) -> str | None:
        """Why no more may wait. One that lets others end has a reserve of the same size."""
        if self.limit and self.requests >= self.limit * (1 + makes_room):
            return f"{self.limit:,} requests are waiting. Wait for some replies."
        if self.size > _WAITING_BYTES and not makes_room:
            return f"{_WAITING_BYTES:,} bytes of requests are waiting. Wait for some replies."
        return None


class Connection(ABC):
    def __init__(self, bridge: Bridge, outbox: Outbox, waiting: Waiting) -> None:
        self.bridge = bridge
        self.manager = manager_of(bridge)
        self.outbox = outbox
        self.waiting = waiting
        self.questions = Questions(outbox)
        self._waits: set[anyio.CancelScope] = set()
        self._is_leaving = False

    @abstractmethod
    async def call(self, method: str, run: Run, given: Params, request_id: Any) -> Any:
        """Carry out a request. Calls reach the scheduler in the order in which they began."""

    @abstractmethod
    def with_callbacks(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A request's arguments, with its hooks as Python takes them."""

    @abstractmethod
    def add(self, session: Session) -> None:
        """The client has made or opened this session."""

    @abstractmethod
    def stop(self) -> None:
        """The client is gone, or will not be waited for."""

    @contextmanager
    def until_leaving(self) -> Iterator[anyio.CancelScope]:
        """Round a wait that might never end, and serves only this client."""
        with anyio.CancelScope() as scope:
            self._waits.add(scope)
            if self._is_leaving:
                scope.cancel()
            try:
                yield scope
            finally:
                self._waits.remove(scope)

    def end_waits(self) -> None:
        self._is_leaving = True
        for scope in self._waits:
            scope.cancel()


class SoleConnection(Connection):
    """The only client, whose sessions are closed when it goes."""

    def __init__(self, bridge: Bridge, outbox: Outbox, tasks: TaskGroup) -> None:
        super().__init__(bridge, outbox, Waiting())
        self._tasks = tasks
        self._sessions: WeakSet[Session] = WeakSet()
        self._stopping = False
        self._answering = anyio.Lock(fast_acquire=True)
        self._input_ended = False

    async def call(self, method: str, run: Run, given: Params, request_id: Any) -> Any:
        sink = partial(EventSink, self.outbox, request_id=request_id)
        async with self._answering if method == "answer" else nullcontext():
            return await run(Call(self, self._use, sink), given)

    async def on_end_of_input(self) -> None:
        """Refuse the questions, once the answers that were already written are in."""
        self.questions.on_end_of_input()
        await anyio.lowlevel.checkpoint()  # the last requests begin
        async with self._answering:
            self._input_ended = True
        self.end_waits()
        for session in self._sessions:
            state_of(session).questions.refuse_all()

    async def wait_for_submitted_turns(self) -> None:
        for session in list(self._sessions):
            while turn := state_of(session).turns.running:
                await turn.request.done.wait()

    def with_callbacks(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.questions.with_callbacks(arguments)

    def add(self, session: Session) -> None:
        if session not in self._sessions:
            self._sessions.add(session)
            self._tasks.start_soon(self._forward_between_turns, session)
            if self._input_ended:
                state_of(session).questions.refuse_all()
            if self._stopping:
                self._tasks.start_soon(session.close)

    def stop(self) -> None:
        """Close every session, which fails the running requests. Refuse the waiting ones."""
        self._stopping = True
        self.end_waits()
        for session in self._sessions:
            self._tasks.start_soon(session.close)

    def _use(self, session: Session) -> None:
        self.add(session)
        if self._stopping:
            raise BridgeError("session_closed", "The server is stopping. Start it again.")

    async def _forward_between_turns(self, session: Session) -> None:
        sink = EventSink(self.outbox, session.id, request_id=None)
        while True:
            try:
                async for event in session.events():
                    sink.put(event)
                    await sink.wait_for_reader()
                return
            except BridgeError:
                text = "Events were dropped, because too many were waiting to be read."
                sink.put(Notice(severity="warning", text=text))
