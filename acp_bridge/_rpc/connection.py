"""One client: the sessions that it has used, whose events it is sent."""

from functools import partial
from typing import Any
from weakref import WeakSet

from anyio.abc import TaskGroup

from acp_bridge._bridge import Bridge, manager_of
from acp_bridge._errors import BridgeError
from acp_bridge._rpc.outbox import EventSink, Outbox
from acp_bridge._rpc.questions import Questions
from acp_bridge._session.session import ByKey, Session
from acp_bridge.events import Notice


class Connection:
    def __init__(self, bridge: Bridge, outbox: Outbox, tasks: TaskGroup) -> None:
        self.bridge = bridge
        self.manager = manager_of(bridge)
        self.outbox = outbox
        self.questions = Questions(outbox)
        self._tasks = tasks
        self._sessions: WeakSet[Session] = WeakSet()
        self._stopping = False

    def target(self, key: str, request_id: Any) -> ByKey:
        sink = partial(EventSink, self.outbox, request_id=request_id)
        return ByKey(key, self._use, sink)

    def add(self, session: Session) -> None:
        if session not in self._sessions:
            self._sessions.add(session)
            self._tasks.start_soon(self._forward_between_turns, session)
            if self._stopping:
                self._tasks.start_soon(session.close)

    def stop(self) -> None:
        """Close every session, which fails the running requests. Refuse the waiting ones."""
        self._stopping = True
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
