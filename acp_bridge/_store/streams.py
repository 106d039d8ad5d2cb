"""What a write does to streams, worked out with no I/O, and who is waiting for one."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._store.protocol import Batch, Drop, Written

Key = tuple[str, str]
"""A session's id and a stream's name."""

PREFIX_END = "\U0010ffff"
"""Sorts after whatever follows a prefix."""


class Tail(NamedTuple):
    """Where a stream ends."""

    length: int = 0
    size: int = 0
    """The bytes ever added, trimmed ones included."""


class Plan(NamedTuple):
    """To be carried out in this order."""

    drops: set[Key]
    chunks: list[tuple[str, str, int, int, int, bytes]]
    """Session, stream, the length before and after, the size after, and the data."""
    trims: dict[Key, int]
    """Chunks go if their stream's size after them is no more than this."""
    lengths: dict[Key, int]
    """Of each stream that changes."""
    results: list[Written]


def keys_of(batches: Sequence[Batch]) -> set[Key]:
    return {(batch.session_id, change.stream) for batch in batches for change in batch.changes}


def plan_write(
    batches: Sequence[Batch],
    tails: Mapping[Key, Tail],
    refusal: Callable[[Batch], BridgeError | None],
) -> Plan:
    plan, tails = Plan(set(), [], {}, {}, []), dict(tails)
    for batch in batches:
        if error := refusal(batch):
            plan.results.append(error)
        elif _fits(batch, tails):
            plan.results.append(_add(batch, tails, plan))
        else:
            plan.results.append(None)
    return plan


def _fits(batch: Batch, tails: Mapping[Key, Tail]) -> bool:
    lengths = {stream: tails.get((id_, stream), Tail()).length for id_, stream in keys_of([batch])}
    for change in batch.changes:
        if isinstance(change, Drop):
            lengths[change.stream] = 0
        elif change.at in (None, lengths[change.stream]):
            lengths[change.stream] += change.units
        else:
            return False
    return True


def _add(batch: Batch, tails: dict[Key, Tail], plan: Plan) -> dict[str, int]:
    lengths = {}
    for change in batch.changes:
        key = batch.session_id, change.stream
        old = tails.get(key, Tail())
        if isinstance(change, Drop):
            new = Tail()
            plan.drops.add(key)
            plan.trims.pop(key, None)
            plan.chunks[:] = [chunk for chunk in plan.chunks if chunk[:2] != key]
        elif change.units > 0:
            new = Tail(old.length + change.units, old.size + len(change.data))
            plan.chunks.append((*key, old.length, new.length, new.size, change.data))
            if change.keep is not None and new.size > change.keep:
                plan.trims[key] = new.size - change.keep
        else:
            new = old
        tails[key] = new
        lengths[change.stream] = plan.lengths[key] = new.length
    return lengths


class Watchers:
    """The tasks that wait for streams to change. Their store tells it the lengths that it sees."""

    def __init__(self) -> None:
        self._waiting: dict[Key, dict[anyio.Event, int]] = {}
        self._anyone = anyio.Event()

    def keys(self) -> list[Key]:
        return list(self._waiting)

    async def wait_for_any(self) -> None:
        while not self._waiting:
            self._anyone = anyio.Event()
            await self._anyone.wait()

    async def wait(
        self, key: Key, length: int, look: Callable[[list[Key]], Awaitable[None]]
    ) -> None:
        """`look` reads the length now, in case it changed before the wait began."""
        waiting = self._waiting.setdefault(key, {})
        waiting[changed := anyio.Event()] = length
        self._anyone.set()
        try:
            await look([key])
            await changed.wait()
        finally:
            del waiting[changed]
            if not waiting:
                del self._waiting[key]

    def saw(self, lengths: Mapping[Key, int]) -> None:
        for key, length in lengths.items():
            for changed, known in self._waiting.get(key, {}).items():
                if length != known:
                    changed.set()

    def saw_deleted(self, session_id: str) -> None:
        self.saw({key: 0 for key in self._waiting if key[0] == session_id})
