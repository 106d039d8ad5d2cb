"""Many clients of one bridge. The sessions are the server's, so a client's going ends none."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio

from acp_bridge._api.bridge import Bridge, http_server_of, sessions_of
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._rpc.connection import Connection, Request, Run, Waiting, key_in
from acp_bridge._rpc.discover import ALL_METHODS
from acp_bridge._rpc.guard import Guard, Roots
from acp_bridge._rpc.outbox import EventSink, Outbox, Write
from acp_bridge._rpc.params import Params
from acp_bridge._rpc.server import Server
from acp_bridge._runner.output import Sink
from acp_bridge._service.call import Caller, Effect
from acp_bridge._service.lifecycle import Hooks
from acp_bridge._service.methods import call_to, dispatch
from acp_bridge._service.sessions import server_stopping
from acp_bridge._session.arguments import check_key
from acp_bridge._session.follow import Follower
from acp_bridge._session.read_only import read_only


@dataclass
class Service:
    """What the clients share. It holds nothing about a session, so any replica can serve one."""

    bridge: Bridge
    roots: Roots
    allow_writes: bool
    waiting: Waiting
    _under_way: set[anyio.Event] = field(default_factory=set)
    _replicas: "_SharedConnection | None" = None

    def __post_init__(self) -> None:
        server = http_server_of(self.bridge)
        server.run_request, server.allows_writes = self._for_other_replica, self.allow_writes

    @property
    def draining(self) -> bool:
        return http_server_of(self.bridge).is_draining

    @asynccontextmanager
    async def open_server(self, write: Write, *, with_events: bool) -> AsyncIterator[Server]:
        """For one client. Leaving the block waits for its requests to be answered.

        `with_events` is whether a `prompt` sends its events to it.
        """
        outbox = Outbox()
        connection = _SharedConnection(self, outbox, with_events=with_events)
        async with anyio.create_task_group() as writer:
            writer.start_soon(outbox.run, write)
            async with anyio.create_task_group() as requests:
                yield Server(connection, requests)
            outbox.close()

    async def follow(self, key: str, after: int) -> Follower:
        sessions, named = sessions_of(self.bridge), {"session_id": check_key(key)}
        guard = Guard(sessions, self.roots, "follow", named)
        await guard.admit()
        call = call_to(sessions, "follow", key, Caller(named), guard.queue_key)
        follower: Follower = await dispatch(call, after=after)
        return follower

    async def _for_other_replica(self, name: str, named: dict[str, Any]) -> Any:
        """It passes this server's checks too. One connection takes them all, to keep the order."""
        if not self._replicas or self._replicas.sessions is not sessions_of(self.bridge):
            self._replicas = _SharedConnection(self, Outbox(), with_events=False, is_replica=True)
        method = ALL_METHODS[name]
        return await self._replicas.call(name, method.run, method.params(**named), None)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """For a drain to wait for. A side question or a turn that is passed on is in no queue."""
        done = anyio.Event()
        self._under_way.add(done)
        try:
            yield
        finally:
            self._under_way.remove(done)
            done.set()

    async def drain(self, seconds: float) -> bool:
        """Refuse new turns and wait for the rest. Returns whether they ended in time."""
        sessions = sessions_of(self.bridge)
        sessions.drain()
        with anyio.move_on_after(seconds) as timer:
            for done in list(self._under_way):
                await done.wait()
            await sessions.scheduler.until_idle()
        return not timer.cancelled_caught


class _SharedConnection(Connection):
    def __init__(
        self, service: Service, outbox: Outbox, *, with_events: bool, is_replica: bool = False
    ) -> None:
        super().__init__(service.bridge, outbox, service.waiting)
        self._service = service
        self._with_events = with_events
        self._is_replica = is_replica
        if is_replica:
            self.arrivals = self.sessions.passed_on_arrivals

    async def call(self, method: str, run: Run, given: Params, request_id: Any) -> Any:
        service = self._service
        # Each request has a task, and so a context. Another replica's may be read-only already.
        read_only.set(read_only.get() or not service.allow_writes)
        named = {name: getattr(given, name) for name in given.model_fields_set}
        guard = Guard(self.sessions, service.roots, method, named)
        async with self.arrivals:
            named = await guard.admit()

        def sink(session_id: str) -> Sink:
            return EventSink(self.outbox, session_id, request_id) if self._with_events else Sink()

        caller = Caller(named, self._is_replica, guard.check_session, sink)
        call = call_to(self.sessions, method, key_in(named), caller, guard.queue_key)
        request, given = Request(self, call), given.model_copy(update=named)
        if call.method.effect is Effect.STARTS:
            if service.draining:
                raise server_stopping()
            with service.at_work():
                result = await run(request, given)
            if method == "provider_sessions":
                return await service.roots.only_inside(result)
            return result
        if call.method.effect is Effect.WAITS:
            with self.until_leaving():
                return await run(request, given)
            raise server_stopping()
        if method == "list_sessions":
            return await self._list_inside(run, request, given)
        return await run(request, given)

    def hooks(self, permissions: Any, on_change: bool, on_elicitation: bool) -> Hooks:
        """The guard has refused `on_change`."""
        return Hooks(client_policy=permissions, client_answers_forms=bool(on_elicitation))

    def stop(self) -> None:
        self.end_waits()

    async def _list_inside(self, run: Run, request: Request, given: Params) -> list[Snapshot]:
        """A page is filled up, as a short one would look like the last."""
        limit, found = dict(given)["limit"], list[Snapshot]()
        while True:
            page = await run(request, given)
            found += await self._service.roots.only_inside(page)
            if limit is None or len(page) < limit or len(found) >= limit:
                return found[:limit]
            given = given.model_copy(update={"after": page[-1].id})
