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

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._model.errors import BridgeError
from acp_bridge._rpc.outbox import EventSink, Outbox
from acp_bridge._rpc.params import Params
from acp_bridge._rpc.questions import Questions
from acp_bridge._service.call import Call, Caller
from acp_bridge._service.lifecycle import Hooks, replaced_id
from acp_bridge._service.methods import call_to
from acp_bridge._service.sessions import server_stopped
from acp_bridge._session.arguments import check_key
from acp_bridge._session.state import OpenSession
from acp_bridge.events import Notice

_WAITING_BYTES = 256 * 1024 * 1024
_BYTES_PER_REQUEST = 4096  # counted for each, besides its line, for the task that carries it out


class Request(NamedTuple):
    """A client's request, as a call to the bridge."""

    connection: "Connection"
    call: Call


Run = Callable[[Request, Any], Awaitable[Any]]


def key_in(params: dict[str, Any]) -> str:
    """The id or name of the session that a request is for. Empty if it is for none."""
    if "id_or_name" in params:
        return check_key(params["id_or_name"])
    return str(params.get("session_id") or replaced_id(params))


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
        self.sessions = sessions_of(bridge)
        self.arrivals = anyio.Lock(fast_acquire=True)
        """Held while a request's session is looked up, so that requests keep their order."""
        self.outbox = outbox
        self.waiting = waiting
        self.questions = Questions(outbox)
        self._waits: set[anyio.CancelScope] = set()
        self._is_leaving = False

    @abstractmethod
    async def call(self, method: str, run: Run, given: Params, request_id: Any) -> Any:
        """Carry out a request. Calls reach the scheduler in the order in which they began."""

    @abstractmethod
    def hooks(self, permissions: Any, on_change: bool, on_elicitation: bool) -> Hooks:
        """What a request's parameters of these names mean on this connection."""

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
        self._used: WeakSet[OpenSession] = WeakSet()
        self._stopping = False
        self._answering = anyio.Lock(fast_acquire=True)
        self._input_ended = False

    async def call(self, method: str, run: Run, given: Params, request_id: Any) -> Any:
        sink = partial(EventSink, self.outbox, request_id=request_id)
        key = key_in(dict(given))
        async with self._answering if method == "answer" else nullcontext():
            async with self.arrivals:
                queue_key = await self.sessions.look_up_queue_key(key) if key else None
            caller = Caller(check=self._refuse_if_stopping, sink=sink, on_use=self._use)
            call = call_to(self.sessions, method, key, caller, queue_key)
            return await run(Request(self, call), given)

    async def on_end_of_input(self) -> None:
        """Refuse the questions, once the answers that were already written are in."""
        self.questions.requests.on_end_of_input()
        await anyio.lowlevel.checkpoint()  # the last requests begin
        async with self._answering:
            self._input_ended = True
        self.end_waits()
        for session in self._used:
            session.questions.refuse_all()

    async def wait_for_submitted_turns(self) -> None:
        for session in list(self._used):
            while turn := session.turns.running:
                await turn.request.done.wait()

    def hooks(self, permissions: Any, on_change: bool, on_elicitation: bool) -> Hooks:
        return Hooks(self.questions.callbacks(permissions, on_change, on_elicitation))

    def stop(self) -> None:
        """Close every session, which fails the running requests. Refuse the waiting ones."""
        self._stopping = True
        self.end_waits()
        for session in list(self._used):
            session.begin_close(why=server_stopped)

    def _use(self, session: OpenSession) -> None:
        if session not in self._used:
            self._used.add(session)
            self._tasks.start_soon(self._forward_between_turns, session)
            if self._input_ended:
                session.questions.refuse_all()
        if self._stopping:
            session.begin_close(why=server_stopped)

    def _refuse_if_stopping(self, session: OpenSession) -> None:
        if self._stopping:
            raise server_stopped()

    async def _forward_between_turns(self, session: OpenSession) -> None:
        sink = EventSink(self.outbox, session.record.id, request_id=None)
        while True:
            try:
                async for event in session.feed:
                    sink.put(event)
                    await sink.wait_for_reader()
                return
            except BridgeError:
                text = "Events were dropped, because too many were waiting to be read."
                sink.put(Notice(severity="warning", text=text))
