"""The order in which one session's requests reach it.

In Python a caller awaits one call before making the next. A client may write them all at once,
so they wait here in a line. Only the first one proceeds, with one exception: while it is waiting
for a turn to end, the urgent ones behind it go by.
"""

import enum
from collections import OrderedDict

import anyio


class Order(enum.Enum):
    ALONGSIDE = enum.auto()
    """Leaves the line as it begins, like a prompt, which `Session` queues itself."""
    CHANGE = enum.auto()
    """Holds the line until it is done."""
    AFTER_TURNS = enum.auto()
    """A change that first waits for all that runs alongside."""
    URGENT = enum.auto()
    """Holds the line too, but never waits for a turn."""
    CLAIM = enum.auto()
    """Holds the line of a name that a session is about to get, while it waits in another."""


class Place:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.called = anyio.Event()

    async def wait(self) -> None:
        if not self.called.is_set():
            await self.called.wait()


class Line:
    def __init__(self) -> None:
        self.keys: set[str] = set()
        """The ids and names under which it is found."""
        self._waiting: OrderedDict[Place, None] = OrderedDict()
        self._urgent: OrderedDict[Place, None] = OrderedDict()
        self._alongside: set[Place] = set()

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._alongside

    @property
    def claimed(self) -> bool:
        return any(place.order is Order.CLAIM for place in self._waiting)

    def join(self, order: Order) -> Place:
        self._waiting[place := Place(order)] = None
        if order is Order.URGENT:
            self._urgent[place] = None
        self._call_next()
        return place

    def step_aside(self, place: Place) -> None:
        """The next in line runs only once the caller awaits something."""
        self._alongside.add(place)
        del self._waiting[place]
        self._call_next()

    def leave(self, place: Place) -> None:
        self._waiting.pop(place, None)
        self._urgent.pop(place, None)
        self._alongside.discard(place)
        self._call_next()

    def _call_next(self) -> None:
        if not self._waiting:
            return
        first = next(iter(self._waiting))
        if first.order is not Order.AFTER_TURNS or not self._alongside:
            first.called.set()
        if first.order in (Order.AFTER_TURNS, Order.CLAIM) and self._alongside and self._urgent:
            next(iter(self._urgent)).called.set()
