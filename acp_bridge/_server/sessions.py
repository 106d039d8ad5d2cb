"""The sessions that the client has open, and the line of requests for each."""

from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from acp_bridge._bridge import Bridge
from acp_bridge._errors import BridgeError, quote
from acp_bridge._server.line import Line, Order, Place
from acp_bridge._server.outbox import Outbox
from acp_bridge._session.session import Session
from acp_bridge.events import Event, Notice

_CLOSED_KEYS = 20_000  # an id and a name for each of 10,000 sessions


class Sessions:
    """A key is a session's id or its name.

    Which keys mean the same session is not known until it is open. So requests for an unknown
    key pass a door one by one, and the first holds it for the moment that opening takes.
    """

    def __init__(self, bridge: Bridge, outbox: Outbox, tasks: TaskGroup) -> None:
        self._bridge = bridge
        self._outbox = outbox
        self._tasks = tasks
        self._open: dict[str, Session] = {}
        self._closed: OrderedDict[str, list[str]] = OrderedDict()
        self._speaking: WeakKeyDictionary[Session, anyio.Lock] = WeakKeyDictionary()
        self._lines: dict[str, Line] = {}
        self._door = anyio.Lock(fast_acquire=True)
        self._at_door: Counter[str] = Counter()
        self._stopping = False

    @asynccontextmanager
    async def using(
        self, key: str, order: Order, *, claim: str | None = None
    ) -> AsyncIterator[Session]:
        """The session, opened if need be, once it is this request's turn."""
        async with self.in_order(order, key, claim=claim) as begin:
            if key not in self._open and key in self._closed:
                message = f"Session {quote(key)} is closed. Open it again with open_session."
                raise BridgeError("session_closed", message)
            session = self._open.get(key) or self.add(await self._bridge.open_session(key))
            begin()
            yield session

    @asynccontextmanager
    async def in_order(
        self, order: Order, *keys: str | None, claim: str | None = None
    ) -> AsyncIterator[Callable[[], None]]:
        """Wait in the line of the session with these keys. Call what it yields once that is open.

        `claim` is the name of a further session, which the request will make.
        """
        own = [key for key in keys if key is not None]
        with ExitStack() as places, ExitStack() as door:
            await self._pass_door(own if claim is None else [*own, claim], door)
            if any(self._knows(key) or key in self._lines for key in own):
                door.close()
            line, place = self._join(self._line(own), order, places)
            claimed = place
            if claim is not None and (other := self._line([claim])) is not line:
                _, claimed = self._join(other, Order.CLAIM, places)
            if not (place.called.is_set() and claimed.called.is_set()):
                door.close()
                await place.wait()
                await claimed.wait()
            if self._stopping:
                raise BridgeError("session_closed", "The server is stopping. Start it again.")

            def begin() -> None:
                door.close()
                if order is Order.ALONGSIDE:
                    line.step_aside(place)

            yield begin

    async def wait_for_changes(self) -> None:
        """Wait for the earlier changes to every session, except those that wait for a turn."""

        async def pass_through(line: Line, place: Place) -> None:
            try:
                await place.wait()
            finally:
                self._leave(line, place)

        def pass_unclaimed(lines: set[Line], waits: TaskGroup) -> None:
            for line in [line for line in lines if not line.claimed]:
                lines.remove(line)
                waits.start_soon(pass_through, line, line.join(Order.URGENT))

        async with anyio.create_task_group() as waits, self._door:
            pass_unclaimed(lines := set(self._lines.values()), waits)
        async with anyio.create_task_group() as waits:  # the forks that were made meanwhile
            pass_unclaimed(lines, waits)

    def speaking(self, session: Session) -> anyio.Lock:
        """Held while passing events on, so that a turn's last come before the next one's first."""
        return self._speaking[session]

    def add(self, session: Session) -> Session:
        if session not in self._speaking:
            self.forget(session.id)
            self._speaking[session] = anyio.Lock(fast_acquire=True)
            self._tasks.start_soon(self._forward_between_turns, session)
            for key in _keys(session):
                self._open[key] = session
                self._closed.pop(key, None)
            if self._stopping:
                self._tasks.start_soon(session.close)
        return session

    def forget(self, key: str) -> None:
        for alias in self._aliases(key):
            self._open.pop(alias, None)
            self._closed.pop(alias, None)

    def mark_closed(self, session: Session) -> None:
        for key in (keys := _keys(session)):
            if self._open.get(key) is session:
                del self._open[key]
                self._closed[key] = keys
        while len(self._closed) > _CLOSED_KEYS:
            self._closed.popitem(last=False)

    def stop(self) -> None:
        """Close every session, which fails the running requests. Refuse the waiting ones."""
        self._stopping = True
        for session in set(self._open.values()):
            self._tasks.start_soon(session.close)

    async def _pass_door(self, keys: list[str], door: ExitStack) -> None:
        aliases = [alias for key in keys for alias in self._aliases(key)]
        if keys and all(map(self._knows, keys)) and not any(map(self._at_door.get, aliases)):
            return
        self._at_door.update(keys)
        try:
            await self._door.acquire()
            door.callback(self._door.release)
        finally:
            for key in keys:
                self._at_door[key] -= 1
                if not self._at_door[key]:
                    del self._at_door[key]

    def _knows(self, key: str) -> bool:
        return key in self._open or key in self._closed

    def _aliases(self, key: str) -> list[str]:
        session = self._open.get(key)
        return [key, *(_keys(session) if session else self._closed.get(key, ()))]

    def _line(self, keys: list[str]) -> Line:
        aliases = [alias for key in keys for alias in self._aliases(key)]
        line = next((self._lines[key] for key in aliases if key in self._lines), None) or Line()
        line.keys.update(key for key in aliases if self._lines.setdefault(key, line) is line)
        return line

    def _join(self, line: Line, order: Order, places: ExitStack) -> tuple[Line, Place]:
        places.callback(self._leave, line, place := line.join(order))
        return line, place

    def _leave(self, line: Line, place: Place) -> None:
        line.leave(place)
        while line.idle and line.keys:
            del self._lines[line.keys.pop()]

    async def _forward_between_turns(self, session: Session) -> None:
        await self._outbox.forward(self._between_turns(session), session.id, None)
        self.mark_closed(session)

    async def _between_turns(self, session: Session) -> AsyncIterator[Event]:
        while True:
            try:
                event = await anext(session.events())
            except StopAsyncIteration:
                return
            except BridgeError:
                text = "Events were dropped, because too many were waiting to be read."
                event = Notice(severity="warning", text=text)
            async with self.speaking(session):
                pass
            yield event


def _keys(session: Session) -> list[str]:
    return [session.id] if session.name is None else [session.id, session.name]
