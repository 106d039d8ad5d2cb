"""A session's numbered log: what waits to be saved, and what its readers are given.

An entry is a line of JSON, and its number is its place in the store's stream. Only the host that
has the lease writes, and a reader is given nothing that the store has not taken. Readers keep their
own cursor, so a slow one costs the others nothing.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._session.record import Record
from acp_bridge._store.errors import lease_lost, not_found
from acp_bridge._store.protocol import Append, Batch, Chunk, Drop, Lease, Store, Written
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")

Lines = list[tuple[int, bytes]]
"""Entries, each as its number and its JSON."""

_STREAM = "log"
_BATCH_SECONDS = 0.025
_LONGEST_BATCH_SECONDS = 0.15
_SECONDS_PER_LOG = 0.001  # a batch costs each of its readers a write, so a busy host makes fewer
_RETRY_SECONDS = 0.25
_GIVE_UP_SECONDS = 60
_UNSAVED_BYTES = 1024 * 1024
_RECENT_BYTES = 32 * 1024
_LIVE_PAGES = 3


class _Page(NamedTuple):
    """One saved batch."""

    start: int
    lines: Lines
    size: int

    @classmethod
    def of(cls, start: int, data: bytes) -> "_Page":
        numbered = enumerate(data.splitlines(), start + 1)
        return cls(start, [(n, b'{"seq":%d,%b' % (n, line[1:])) for n, line in numbered], len(data))


class Saving:
    """What goes into one batch, and what became of it."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.changes: list[Append | Drop] = []
        self.size = 0
        self.saved = anyio.Event()
        self.error: BridgeError | None = None

    async def wait(self) -> None:
        await self.saved.wait()
        if self.error:
            raise self.error


class Writer:
    """Saves every log of a bridge in one commit, which costs the same whatever is in it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._due: dict[Log, None] = {}
        self._added = Signal()
        self._urgent = anyio.Event()

    def add(self, log: "Log", *, urgent: bool) -> None:
        self._due[log] = None
        self._added.wake()
        if urgent:
            self._urgent.set()

    async def run(self) -> None:
        logs: list[Log] = []
        while True:
            while not self._due:
                await self._added.wait()
            seconds = min(len(logs) * _SECONDS_PER_LOG, _LONGEST_BATCH_SECONDS)
            with anyio.move_on_after(max(seconds, _BATCH_SECONDS)):
                await self._urgent.wait()
            logs, self._due, self._urgent = list(self._due), {}, anyio.Event()
            taken = [log.take() for log in logs]
            results = await self._write([batch for batch, _ in taken])
            for (_, on_written), written in zip(taken, results, strict=True):
                on_written(written)

    async def _write(self, batches: list[Batch]) -> Sequence[Written]:
        """Outlasts a restart of the database. Each batch names its place, so it lands once."""
        deadline = anyio.current_time() + _GIVE_UP_SECONDS
        while True:
            try:
                return await self._store.write(batches)
            except BridgeError as error:
                if not error.retryable or anyio.current_time() > deadline:
                    return [error] * len(batches)
                logger.debug("Saving log entries failed, and is tried again: %s", error)
            await anyio.sleep(_RETRY_SECONDS)


class Log:
    """Owns one session's unsaved entries, and the latest saved ones.

    With `keep_transcript=False` the store only counts the entries, and they stay in memory.
    """

    def __init__(self, store: Store, writer: Writer, record: Record, limit: int) -> None:
        self.length = 0
        """The number of the last entry that is known to be saved."""
        self.changed = Signal()
        self.error: BridgeError | None = None
        """Why entries were lost. No more are taken until all who were writing have stopped."""
        self._store = store
        self._writer = writer
        self._record = record
        self._limit = limit
        self._private = not record.snapshot.keep_transcript
        self._lease: Lease | None = None
        self._writers = 0
        self._unsaved: Saving | None = None
        self._recent: deque[_Page] = deque()
        self._recent_bytes = 0

    @property
    def is_ours(self) -> bool:
        """Whether this host is writing it, so that no other can be."""
        return self._writers > 0

    @property
    def is_full(self) -> bool:
        return self._unsaved is not None and self._unsaved.size > _UNSAVED_BYTES

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[Lease]:
        """Entries may be added inside the block. End it with `save`."""
        async with self._record.lease():
            if not (lease := self._record.held):
                raise lease_lost(self._record.id)
            if lease != self._lease or (self.error and not self._writers):
                await self.refresh()
                self._lease, self.error = lease, None
            self._writers += 1
            try:
                yield lease
            finally:
                self._writers -= 1
                self._forget_old()
                self.changed.wake()

    def add(self, lines: Sequence[bytes], *, urgent: bool = False) -> None:
        if not self.error:
            unsaved = self._batch(urgent)
            unsaved.lines += lines
            unsaved.size += sum(map(len, lines))

    def save(self, *changes: Append | Drop) -> Saving:
        """Save what was added, and `changes` in the same commit. It begins before it is awaited."""
        if self.error:
            (unsaved := Saving()).error = self.error
            unsaved.saved.set()
        else:
            (unsaved := self._batch(urgent=True)).changes += changes
        return unsaved

    def take(self) -> tuple[Batch, Callable[[Written], None]]:
        """For the writer: the next batch, and where to say what became of it."""
        unsaved, self._unsaved = self._unsaved or Saving(), None
        if self._record.held != self._lease:
            self.error = self.error or lease_lost(self._record.id)
        start, data, count = self.length, b"\n".join(unsaved.lines), len(unsaved.lines)
        stored, keep = (b"", 0) if self._private else (data, self._limit)
        changes = [Append(_STREAM, stored, count, start, keep), *unsaved.changes]

        def on_written(written: Written) -> None:
            # None means that an earlier attempt landed, and only its reply was lost.
            if isinstance(written, BridgeError):
                self.error = self.error or written
            unsaved.error = self.error
            if count and not self.error:
                self._remember(Chunk(start, start + count, data))
            unsaved.saved.set()
            self.changed.wake()

        return Batch(self._record.id, [] if self.error else changes, self._lease), on_written

    def recent(self, after: int) -> Lines:
        """The entries after this one, if they are still in memory."""
        if not self._recent or self._recent[0].start > after:
            return []
        lines: Lines = []
        for page in self._recent:
            if page.start + len(page.lines) > after:
                lines += page.lines[max(0, after - page.start) :]
        return lines

    async def read(self, after: int) -> Lines:
        """Some of the saved entries after this one, of which there must be one."""
        if lines := self.recent(after):
            return lines
        chunks = [] if self._private else await self._store.read(*self._key, after=after)
        if not chunks or chunks[0].start > after:
            raise self._behind(after, chunks)
        lines = [line for chunk in chunks for line in _Page.of(chunk.start, chunk.data).lines]
        return lines[after - chunks[0].start :]

    async def refresh(self) -> None:
        """Learn how long other hosts have made it."""
        known = self.length
        length = (await self._store.lengths(*self._key)).get(_STREAM, 0)
        if length < known:
            raise not_found(self._record.id)
        if length > self.length and not self.is_ours:
            self._remember(Chunk(length, length, b""))

    async def watch(self, seconds: float) -> None:
        """Wait this long at most for another host's entries, and fetch them for all readers."""
        with anyio.move_on_after(seconds):
            await self._store.watch(*self._key, self.length)
        if not (chunks := await self._store.read(*self._key, after=self.length)):
            await self.refresh()
        for chunk in () if self.is_ours else chunks:
            self._remember(chunk)

    @property
    def _key(self) -> tuple[str, str]:
        return self._record.id, _STREAM

    def _batch(self, urgent: bool) -> Saving:
        self._unsaved = self._unsaved or Saving()
        self._writer.add(self, urgent=urgent)
        return self._unsaved

    def _remember(self, chunk: Chunk) -> None:
        last = self._recent[-1] if self._recent else None
        end = last.start + len(last.lines) if last else chunk.start
        if chunk.data and chunk.start >= end:
            if chunk.start > end:
                self._recent.clear()
                self._recent_bytes = 0
            self._recent.append(_Page.of(chunk.start, chunk.data))
            self._recent_bytes += len(chunk.data)
        self._forget_old()
        self.length = max(self.length, chunk.end)
        self.changed.wake()

    def _forget_old(self) -> None:
        # A busy host saves large batches. Readers that each had to fetch them would hold up the
        # next commit, and so make it larger still.
        least = _LIVE_PAGES if self.is_ours else 0
        limit, least = (self._limit, 1) if self._private else (_RECENT_BYTES, least)
        while self._recent_bytes > limit and len(self._recent) > least:
            self._recent_bytes -= self._recent.popleft().size

    def _behind(self, after: int, chunks: list[Chunk]) -> BridgeError:
        first = self._recent[0].start if self._recent else self.length
        first = chunks[0].start if chunks else first if first > after else self.length
        why = f"The log keeps its latest {self._limit:,} bytes (Limits.log_bytes)"
        if self._private:
            why += ", and with keep_transcript=False only in the memory of the host that wrote them"
        return BridgeError(
            "limit_exceeded",
            f"Entries {after + 1} to {first} are gone. {why}. Follow with after={first}.",
            data={"after": first},
        )
