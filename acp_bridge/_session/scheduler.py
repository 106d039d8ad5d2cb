"""The order in which calls take effect, on every face. No I/O.

Every call is a request in its session's queue. It takes its place when it is submitted, before
anything is awaited, and starts once no earlier request of a kind that it waits for is unfinished.
`WAITS_FOR` is that rule. Four more complete it:

1. A change holds for every turn that has not sent its prompt, so such a turn also waits for the
   later changes that can run (`wait_for_changes`).
2. A status request passes whatever is held up by a turn or by the wait for a live slot. That is
   why `cancel` always gets through.
3. A call from a session's own callback or `stream` block cannot wait for the request that is
   waiting for it. It runs at once if that is safe, and is `session_busy` if it is not.
4. A call from a live session's callback or `stream` block to another session makes that session
   urgent: it borrows a slot beyond `max_live`, as its caller's slot cannot come free.

Why nothing deadlocks: apart from rule 1, a request waits only for earlier ones, so waits cannot
form a cycle; and the changes of rule 1 wait for no turn. What remains are waits on the caller's own
code. Rules 3 and 4 cover those that the bridge can see. For those that it cannot, such as a
JSON-RPC client's, the pool lends the slot of a process that has waited for its caller for a second,
and requests behind a stream that nobody reads fail after `Timeouts.unread`.

A session has one queue, under its name, or under its id if it has no name. The queue exists only
while it has requests. So it keeps the order across close, delete and create, and for a session that
is not open yet. A request that waits long for another host may `leave` its queue, since that host
then keeps the order.
"""

import enum
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, TypeVar
from weakref import ref

import anyio
from anyio.abc import TaskGroup

from acp_bridge._model.errors import BridgeError
from acp_bridge._util.jobs import Job

T = TypeVar("T")


class Kind(enum.IntEnum):
    TURN = enum.auto()
    """A prompt."""
    CHANGE = enum.auto()
    """Alters the choices."""
    READ = enum.auto()
    """Must see every earlier change."""
    BARRIER = enum.auto()
    """Needs the session to itself: switch, fork, start, suspend, close, delete, move."""
    STATUS = enum.auto()
    """Must answer during a turn: `has_live_session`, `cancel`, an interrupting close."""
    NESTED = enum.auto()
    """What rule 3 lets run at once."""


_SETTLED = (Kind.CHANGE, Kind.READ, Kind.BARRIER, Kind.STATUS, Kind.NESTED)
WAITS_FOR: dict[Kind, tuple[Kind, ...]] = {
    Kind.TURN: (Kind.TURN, *_SETTLED),
    Kind.BARRIER: (Kind.TURN, *_SETTLED),
    Kind.CHANGE: _SETTLED,
    Kind.READ: _SETTLED,
    Kind.STATUS: (Kind.CHANGE, Kind.READ, Kind.BARRIER, Kind.STATUS),
    Kind.NESTED: (),
}

_running: ContextVar[tuple["ref[Request[Any]]", ...]] = ContextVar("acp_bridge_running", default=())
"""The requests that the running code is part of or was called back by, innermost last.

Weakly held: asyncio keeps a cancelled timer with its context, which would keep a whole turn.
"""
thread: ContextVar[Hashable | None] = ContextVar("acp_bridge_thread", default=None)
"""Set by the blocking API, whose caller is a thread and not a task."""


class Request(Job[T]):
    """A job with a place in a queue; a fork has one in its source's and one in its own."""

    def __init__(
        self,
        kind: Kind,
        number: int,
        queues: list["Queue"],
        work: Callable[[], Awaitable[T]],
        on_end: Callable[["Request[Any]"], None],
        resets_choices: bool,
        blocks_submit: bool,
        detached: bool,
    ) -> None:
        super().__init__(work)
        me = ref(self)
        self.context.run(_running.set, (me,) if detached else (*_running.get(), me))
        self.kind = kind
        self.number = number
        self.queues = queues
        self.resets_choices = resets_choices
        self.blocks_submit = blocks_submit
        self.has_left = False
        self.started = False
        self.subject: object = None
        """The open session that it has begun to work on."""
        self._on_end = [on_end]
        self._on_cancel: Callable[[Exception | None], None] | None = None

    def run_in(self, tasks: TaskGroup) -> None:
        self.started = True
        self.start(tasks)

    def latest_in_queue(self) -> int:
        """The number of the last request that was made of its session."""
        return self.queues[0].latest

    def on_end(self, callback: Callable[["Request[Any]"], None]) -> None:
        self._on_end.append(callback)
        if self.done.is_set():
            callback(self)

    def on_cancel(self, handler: Callable[[Exception | None], None]) -> None:
        """From now on a cancel goes to `handler`, and does not interrupt the work."""
        self._on_cancel = handler

    def cancel(self, reason: Exception | None = None) -> None:
        if self.done.is_set():
            return
        if self._on_cancel:
            self._on_cancel(reason)
            return
        super().cancel(reason)
        if not self.started:
            self.end()

    def end(self, *outcome: T, error: Exception | None = None) -> None:
        super().end(*outcome, error=error)
        self._on_cancel = None
        for callback in reversed(self._on_end):  # the scheduler's last: it starts the next
            callback(self)


class Queue:
    """One session's unfinished requests: a lane for each kind, so that every step is O(1)."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.latest = 0
        self._lanes: dict[Kind, OrderedDict[Request[Any], None]] = {}

    def __iter__(self) -> Iterator[Request[Any]]:
        return itertools.chain(*self._lanes.values())

    def add(self, request: Request[Any]) -> None:
        self.latest = request.number
        self._lanes.setdefault(request.kind, OrderedDict())[request] = None

    def remove(self, request: Request[Any]) -> None:
        del self._lanes[request.kind][request]
        if not self._lanes[request.kind]:
            del self._lanes[request.kind]

    def lane(self, kind: Kind) -> Collection[Request[Any]]:
        return self._lanes.get(kind, ())

    def heads(self) -> list[Request[Any]]:
        """The oldest request of each kind. No other can be next to start."""
        return [next(iter(lane)) for lane in self._lanes.values()]

    def before(self, request: Request[Any], kinds: Collection[Kind]) -> list[Request[Any]]:
        return [r for r in self.heads() if r.number < request.number and r.kind in kinds]


class Scheduler:
    """Owns every queue of one bridge, and whether the bridge takes requests.

    Args:
        holds_slot: Whether the session with this key has a process.
        on_idle: Told the key of a session for which no request is running any more.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        holds_slot: Callable[[str], bool],
        on_idle: Callable[[str], None],
    ) -> None:
        self._tasks = tasks
        self._holds_slot = holds_slot
        self._on_idle = on_idle
        self._numbers = itertools.count()
        self._queues: dict[str, Queue] = {}
        self._unfinished: set[Request[Any]] = set()
        self._readers: dict[Hashable, list[Request[Any]]] = {}
        self._urgent: set[Request[Any]] = set()
        self._held_up: dict[Request[Any], Callable[[], None]] = {}
        self._closed: Callable[[], BridgeError] | None = None

    def submit(
        self,
        kind: Kind,
        work: Callable[[], Awaitable[T]],
        key: str,
        *,
        new_key: str | None = None,
        resets_choices: bool = False,
        blocks_submit: bool = False,
        detached: bool = False,
    ) -> Request[T]:
        """Queue `work` for the session with this key. `new_key` is that of its fork.

        A barrier that `blocks_submit` ends the session or takes it from another host, so a turn
        must not be handed over ahead of it.

        The caller does not wait for a `detached` request, so rules 3 and 4 are not for it.
        """
        if self._closed:
            raise self._closed()
        urgent = False
        keys = list(dict.fromkeys([key, new_key or key]))
        callers = [] if detached else self._callers()
        if callers:
            own = [caller for caller in callers if any(_is_for(caller, each) for each in keys)]
            kind = self._kind_from_inside(kind, own) if own else kind
            others = (queue for caller in callers if caller not in own for queue in caller.queues)
            urgent = any(self._holds_slot(queue.key) for queue in others)
        queues = [self._queues.setdefault(each, Queue(each)) for each in keys]
        number = next(self._numbers)
        request = Request(
            kind, number, queues, work, self._remove, resets_choices, blocks_submit, detached
        )
        self._unfinished.add(request)
        for queue in queues:
            queue.add(request)
        if urgent:
            self._urgent.add(request)
            self._lend_slots()
        if self._may_start(request):
            request.run_in(self._tasks)
        return request

    def busy_keys(self) -> list[str]:
        """Of the sessions that have requests."""
        return list(self._queues)

    def running(self, key: str) -> list[Request[Any]]:
        """This session's requests that have started."""
        return [request for request in self._queues.get(key, ()) if request.started]

    def submit_must_wait(self, key: str) -> bool:
        """Whether an unfinished barrier was submitted with `blocks_submit`."""
        queue = self._queues.get(key)
        return bool(queue and any(request.blocks_submit for request in queue.lane(Kind.BARRIER)))

    async def until_idle(self) -> None:
        while self._unfinished:
            await next(iter(self._unfinished)).done.wait()

    def is_called_back(self, key: str | None = None) -> bool:
        """Whether a request, of this session if `key` is given, is waiting for the caller."""
        return any(key is None or _is_for(request, key) for request in self._calling_back())

    def is_inside(self, key: str) -> bool:
        """Whether the caller is in this session's callback or `stream` block."""
        return any(_is_for(caller, key) for caller in self._callers())

    def reading(self, turn: Request[Any]) -> Callable[[], None]:
        """The caller reads this turn's events, until it calls the function returned."""
        reader = _caller()
        self._readers.setdefault(reader, []).append(turn)

        def stop() -> None:
            turns = self._readers.get(reader, [])
            if turn in turns:
                turns.remove(turn)
                if not turns:
                    del self._readers[reader]

        return stop

    def close(self, reason: Callable[[], BridgeError]) -> list[Request[Any]]:
        """Refuse new requests and cancel the rest. Returns those that have yet to end."""
        self._closed = reason
        for request in _newest_first(self._unfinished):
            request.cancel(reason())
        return list(self._unfinished)

    # The rest is for the work of a running request.

    def earlier_turn(self) -> Request[Any] | None:
        """The oldest unfinished turn that was asked for before this request."""
        request = current_request()
        return next(iter(request.queues[0].before(request, [Kind.TURN])), None)

    async def wait_for_changes(self) -> None:
        """Rule 1. A change behind a barrier waits for this turn, so it is not waited for."""
        queue = current_request().queues[0]
        while True:
            nested = next(iter(queue.lane(Kind.NESTED)), None)
            change = next(iter(queue.lane(Kind.CHANGE)), None)
            if nested:
                await nested.done.wait()
            elif change and not self._is_held_up(change):
                await change.done.wait()
            else:
                return

    @contextmanager
    def held_up(self, borrow: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Round a wait for a slot or a turn (rule 2). `borrow` is called if rule 4 applies."""
        request = current_request()
        outer = self._held_up.get(request)
        self._held_up[request] = borrow
        try:
            self._lend_slots()
            for queue in request.queues:
                self._advance(queue)
            yield
        finally:
            del self._held_up[request]
            if outer:
                self._held_up[request] = outer

    def leave(self) -> None:
        """Give up the place in the session's queue, since another host now keeps the order."""
        request = current_request()
        request.has_left = True
        queue = request.queues.pop(0)
        queue.remove(request)
        self._advance(queue)

    def fail_behind(self, turn: Request[Any], unread_seconds: float) -> None:
        """Nobody reads this turn's stream, perhaps because they wait for a request behind it."""
        queue = turn.queues[0]
        message = (
            f"This call waits for a turn whose stream has gone unread for {unread_seconds:g} s. "
            "Read the stream to its end first, or raise Timeouts.unread."
        )
        for request in _newest_first([*queue.lane(Kind.TURN), *queue.lane(Kind.BARRIER)]):
            if not request.started:
                request.cancel(BridgeError("session_busy", message, retryable=True))

    def _may_start(self, request: Request[Any]) -> bool:
        for queue in request.queues:
            for earlier in queue.before(request, WAITS_FOR[request.kind]):
                if request.kind is not Kind.STATUS or not self._is_held_up(earlier):
                    return False
        return True

    def _is_held_up(self, request: Request[Any]) -> bool:
        """Whether it waits for a turn or a slot, itself or through an earlier request."""
        if request.started:
            return request in self._held_up
        return request.kind is not Kind.STATUS and any(
            earlier.kind is Kind.TURN or self._is_held_up(earlier)
            for queue in request.queues
            for earlier in queue.before(request, WAITS_FOR[request.kind])
        )

    def _kind_from_inside(self, kind: Kind, callers: list[Request[Any]]) -> Kind:
        """Rule 3."""
        if kind in (Kind.TURN, Kind.BARRIER):
            raise waits_for_itself()
        callers = [caller for caller in callers if not caller.done.is_set()]
        if kind is Kind.CHANGE and callers:
            if any(caller.kind in (Kind.CHANGE, Kind.NESTED) for caller in callers):
                raise waits_for_itself()
            if any(barrier.resets_choices for barrier in callers[0].queues[0].lane(Kind.BARRIER)):
                raise BridgeError(
                    "session_busy",
                    "A switch of provider is waiting for this turn or callback to end, and would "
                    "undo the change. Make it after the switch.",
                )
        return Kind.NESTED if callers else kind

    def _callers(self) -> list[Request[Any]]:
        """The requests that may be waiting for the code that is running."""
        return self._calling_back() + self._readers.get(_caller(), [])

    def _calling_back(self) -> list[Request[Any]]:
        requests = [reference() for reference in _running.get()]
        return [request for request in requests if request and request in self._unfinished]

    def _lend_slots(self) -> None:
        urgent = {queue for request in self._urgent for queue in request.queues}
        for request, borrow in list(self._held_up.items()) if urgent else ():
            if not urgent.isdisjoint(request.queues):
                borrow()

    def _remove(self, request: Request[Any]) -> None:
        self._unfinished.discard(request)
        self._urgent.discard(request)
        for queue in request.queues:
            queue.remove(request)
        for queue in request.queues:
            self._advance(queue)

    def _advance(self, queue: Queue) -> None:
        is_busy = False
        heads = queue.heads()
        for request in heads:
            if not request.started and self._may_start(request):
                request.run_in(self._tasks)
            is_busy |= request.started and request.kind is not Kind.STATUS
        if not heads:
            del self._queues[queue.key]
        if not is_busy:
            self._on_idle(queue.key)


def current_request() -> Request[Any]:
    request = _running.get()[-1]()
    assert request, "only a request's own work asks"
    return request


def _newest_first(requests: Collection[Request[Any]]) -> list[Request[Any]]:
    """The order in which to cancel them, so that none starts because an earlier one has gone."""
    return sorted(requests, key=attrgetter("number"), reverse=True)


def _caller() -> Hashable:
    return thread.get() or anyio.get_current_task().id


def _is_for(request: Request[Any], key: str) -> bool:
    return any(queue.key == key for queue in request.queues)


def waits_for_itself() -> BridgeError:
    return BridgeError(
        "session_busy",
        "This call cannot be made from inside the session's own turn or callback: it would wait "
        "for itself. Make it afterwards.",
    )
