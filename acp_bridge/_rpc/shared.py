"""Many clients of one bridge. The sessions are the server's, so a client's going ends none."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import anyio

from acp_bridge._api.bridge import Bridge, manager_of
from acp_bridge._api.session import ByKey, Session, state_of
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._rpc import replica
from acp_bridge._rpc.connection import Call, Connection, Run, Waiting
from acp_bridge._rpc.discover import ALL_METHODS
from acp_bridge._rpc.guard import Effect, Guard, Roots
from acp_bridge._rpc.outbox import EventSink, Outbox, Write
from acp_bridge._rpc.params import Params
from acp_bridge._rpc.server import Server
from acp_bridge._runner.output import Sink
from acp_bridge._session.arguments import check_key
from acp_bridge._session.log.follow import Follower
from acp_bridge._session.policy import Ask
from acp_bridge._session.read_only import read_only


@dataclass
class Service:
    """What the clients share. It holds nothing about a session, so any replica can serve one."""

    bridge: Bridge
    roots: Roots
    allow_writes: bool
    waiting: Waiting
    draining: bool = False
    _under_way: set[anyio.Event] = field(default_factory=set)

    @asynccontextmanager
    async def open_server(self, write: Write, *, with_events: bool) -> AsyncIterator[Server]:
        """For one client. Leaving the block waits for its requests to be answered.

        `with_events` is whether a `prompt` sends its events to it.
        """
        outbox = Outbox()
        connection = _SharedConnection(self, outbox, with_events)
        async with anyio.create_task_group() as writer:
            writer.start_soon(outbox.run, write)
            async with anyio.create_task_group() as requests:
                yield Server(connection, requests)
            outbox.close()

    async def follow(self, key: str, after: int) -> Follower:
        manager = manager_of(self.bridge)
        await Guard(manager, self.roots, "follow", {"session_id": check_key(key)}).admit()
        await manager.served.catch_up(key)
        return manager.follow(ByKey(key), after)

    async def for_other_replica(self, session_id: str, request: Any) -> Any:
        name, named = request
        method = ALL_METHODS[name]
        return await self._replicas.call(name, method.run, method.params(**named), None)

    @cached_property
    def _replicas(self) -> "_SharedConnection":
        """One for them all, so that their requests keep their order."""
        return _SharedConnection(self, Outbox(), with_events=False)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """For a drain to wait for. A side question or a turn that is passed on is in no queue."""
        self._under_way.add(done := anyio.Event())
        try:
            yield
        finally:
            self._under_way.remove(done)
            done.set()

    async def drain(self, seconds: float) -> bool:
        """Refuse new turns and wait for the rest. Returns whether they ended in time."""
        self.draining = True
        manager = manager_of(self.bridge)
        manager.mailbox.handle("submit", _refuse)
        scheduler = manager.scheduler
        with anyio.move_on_after(seconds) as timer:
            for done in list(self._under_way):
                await done.wait()
            while running := [r for keys in scheduler.sessions() for r in scheduler.running(keys)]:
                await running[0].done.wait()
        return not timer.cancelled_caught


class _SharedConnection(Connection):
    def __init__(self, service: Service, outbox: Outbox, with_events: bool) -> None:
        super().__init__(service.bridge, outbox, service.waiting)
        self._service = service
        self._with_events = with_events
        self._admission = anyio.Lock()
        self.manager.mailbox.handle("rpc", service.for_other_replica)

    async def call(self, method: str, run: Run, given: Params, request_id: Any) -> Any:
        service, manager = self._service, self.manager
        # Each request has a task, and so a context. Another replica's may be read-only already.
        read_only.set(read_only.get() or not service.allow_writes)
        named = {name: getattr(given, name) for name in given.model_fields_set}
        guard = Guard(manager, service.roots, method, named)

        def sink(session_id: str) -> Sink:
            return EventSink(self.outbox, session_id, request_id) if self._with_events else Sink()

        async def here() -> Any:
            result = await self._run(method, run, call, given.model_copy(update=named), guard)
            await replica.save(manager, method, named, result)
            return result

        call = Call(self, lambda session: guard.check_session(state_of(session)), sink)
        with ExitStack() as until_answered:
            with ExitStack() as in_line:  # the checks wait, so they take turns to keep the order
                await self._admission.acquire()
                in_line.callback(self._admission.release)
                named = await guard.admit()
                if guard.effect is Effect.STARTS:
                    if service.draining:
                        raise stopping()
                    until_answered.enter_context(service.at_work())
                session = await manager.served.catch_up(guard.key) if guard.key else None
                if session and method not in replica.FROM_THE_STORE:
                    return await replica.route(call, session, method, named, here, in_line.close)
            return await here()

    async def _run(self, method: str, run: Run, call: Call, given: Params, guard: Guard) -> Any:
        service = self._service
        if method == "list_sessions":
            return await self._list_inside(run, call, given)
        if method == "provider_sessions" and not dict(given)["cwd"]:
            return await service.roots.only_inside(await run(call, given))
        if guard.effect is not Effect.WAITS:
            return await run(call, given)
        with self.until_leaving():
            return await run(call, given)
        raise stopping()

    def with_callbacks(self, arguments: dict[str, Any]) -> dict[str, Any]:
        hooks = {"on_elicitation": Ask() if arguments.get("on_elicitation") else None}
        hooks["on_change"] = None  # the guard lets it be nothing else
        return arguments | {name: hooks[name] for name in hooks.keys() & arguments}

    def add(self, session: Session) -> None:
        pass

    def stop(self) -> None:
        self.end_waits()

    async def _list_inside(self, run: Run, call: Call, given: Params) -> list[Snapshot]:
        """A page is filled up, as a short one would look like the last."""
        limit, found = dict(given)["limit"], list[Snapshot]()
        while True:
            page = await run(call, given)
            found += await self._service.roots.only_inside(page)
            if limit is None or len(page) < limit or len(found) >= limit:
                return found[:limit]
            given = given.model_copy(update={"after": page[-1].id})


async def _refuse(session_id: str, params: Any) -> None:
    raise stopping()


def stopping() -> BridgeError:
    message = "The server is stopping. Try again, on another replica or once it is back."
    return BridgeError("session_busy", message, retryable=True)
