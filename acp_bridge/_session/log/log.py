"""A session's numbered log: what waits to be saved, and what its readers are given.

An entry is a line of JSON, and its number is its place in the log. Only the host that
has the lease writes, and a reader is given nothing that the store has not taken. Readers keep their
own cursor, so a slow one costs the others nothing.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._session.record import Record
from acp_bridge._store.errors import lease_lost, not_found
from acp_bridge._store.rows import Lease, LogPage, LogWrite, Progress, Turn
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")

Lines = list[tuple[int, bytes]]
"""Entries, each as its number and its JSON."""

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
        self.turns: list[Turn] = []
        self.size = 0
        self.give_up_at = anyio.current_time() + _GIVE_UP_SECONDS
        self.saved = anyio.Event()
        self.error: BridgeError | None = None

    async def wait(self) -> None:
        await self.saved.wait()
        if self.error:
            raise self.error


class Writer:
    """Saves every log of a bridge in one commit, which costs the same whatever is in it."""

    def __init__(self, store: SqlStore) -> None:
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
        last_count = 0
        while True:
            while not self._due:
                await self._added.wait()
            seconds = min(last_count * _SECONDS_PER_LOG, _LONGEST_BATCH_SECONDS)
            with anyio.move_on_after(max(seconds, _BATCH_SECONDS)):
                await self._urgent.wait()
            last_count = len(self._due)
            await self._write(self._take_due())

    def _take_due(self) -> dict["Log", LogWrite]:
        """Apart from `run`, whose variables would keep the last batch's sessions in memory."""
        logs, self._due, self._urgent = self._due, {}, anyio.Event()
        writes = {log: log.next_write() for log in logs}
        return {log: write for log, write in writes.items() if write}

    async def _write(self, writes: dict["Log", LogWrite]) -> None:
        """What is not saved is tried again, so a log outlasts a restart of the database."""
        stands: dict[Lease, bool] = {}
        failure = None
        try:
            stands = await self._store.write_logs(list(writes.values())) if writes else {}
        except BridgeError as error:
            logger.debug("Saving log entries failed: %s", error)
            failure = error
        for log, write in writes.items():
            if write.lease not in stands:
                log.on_not_written(failure)
            elif stands[write.lease]:
                log.on_written(None)
            else:
                log.on_written(lease_lost(write.lease.session_id))
        if failure and failure.retryable:
            await anyio.sleep(_RETRY_SECONDS)


class Log:
    """Owns one session's unsaved entries, and the latest saved ones.

    With `keep_transcript=False` the store only counts the entries, and they stay in memory.
    """

    def __init__(self, store: SqlStore, writer: Writer, record: Record, limit: int) -> None:
        self.length = 0
        """The number of the last entry that is known to be saved."""
        self.start = 0
        """The number before its first entry."""
        self.changed = Signal()
        self.error: BridgeError | None = None
        """Why entries were lost. No more are taken until all who were writing have stopped."""
        self._store = store
        self._writer = writer
        self._record = record
        self._limit = limit
        self._lease: Lease | None = None
        self._writers = 0
        self._size = 0
        self._seen: Progress | None = None
        self._unsaved: Saving | None = None
        self._under_way: Saving | None = None
        """The batch that the writer has. It is tried again as it is, so that it lands once."""
        self._recent: deque[_Page] = deque()
        self._recent_bytes = 0

    @property
    def is_ours(self) -> bool:
        """Whether this host is writing it, so that no other can be."""
        return self._writers > 0

    @property
    def is_private(self) -> bool:
        """Whether its entries are kept out of the store."""
        return not self._record.snapshot.keep_transcript

    @property
    def is_full(self) -> bool:
        return self._unsaved is not None and self._unsaved.size > _UNSAVED_BYTES

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[Lease]:
        """Entries may be added inside the block. End it with `save`."""
        async with self._record.lease():
            lease = self._record.held
            if not lease:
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

    def save(self, *turns: Turn) -> Saving:
        """Save what was added, and these turns in the same commit. It begins without an await."""
        if self.error:
            refused = Saving()
            refused.error = self.error
            refused.saved.set()
            return refused
        unsaved = self._batch(urgent=True)
        unsaved.turns += turns
        return unsaved

    def next_write(self) -> LogWrite | None:
        """For the writer, which must then call `on_written` or `on_not_written`."""
        if not self._under_way:
            self._under_way, self._unsaved = self._unsaved or Saving(), None
        if self.error or not self._lease or self._record.held != self._lease:
            self.on_written(self.error or lease_lost(self._record.id))
            return None
        batch = self._under_way
        data = b"" if self.is_private else b"\n".join(batch.lines)
        page = LogPage(self.length, self.length + len(batch.lines), data)
        return LogWrite(self._lease, page, self._size + batch.size, self._limit, batch.turns)

    def on_written(self, error: BridgeError | None) -> None:
        batch, self._under_way = self._under_way, None
        assert batch
        batch.error = self.error = self.error or error
        if batch.lines and not self.error:
            self._size += batch.size
            last = self.length + len(batch.lines)
            self._remember(LogPage(self.length, last, b"\n".join(batch.lines)))
        batch.saved.set()
        self.changed.wake()
        if self._unsaved:
            self._writer.add(self, urgent=False)

    def on_not_written(self, failure: BridgeError | None) -> None:
        """With no failure, the session's row was locked."""
        assert self._under_way
        is_late = anyio.current_time() > self._under_way.give_up_at
        if failure and (is_late or not failure.retryable):
            self.on_written(failure)
        elif is_late:
            message = f"Another program has had session {self._record.id} locked for too long."
            self.on_written(BridgeError("store_failed", message, retryable=True))
        else:
            self._writer.add(self, urgent=False)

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
        lines = self.recent(after)
        if lines:
            return lines
        pages = [] if self.is_private else await self._store.read_log(self._record.id, after)
        if not pages or pages[0].after > after:
            raise self._behind(after, pages)
        lines = [line for page in pages for line in _Page.of(page.after, page.data).lines]
        return lines[after - pages[0].after :]

    async def refresh(self) -> None:
        """Learn how long other hosts have made it. Raises if one has replaced the session."""
        known = self.length
        progress = await self._store.progress(self._record.id)
        self._record.check_not_ended(progress.incarnation, closed=False)
        if progress.log_length < known:
            raise not_found(self._record.id)
        self._seen, self.start = progress, progress.log_start
        if progress.log_length >= self.length and not self.is_ours:
            self._size = progress.log_size
            self._remember(LogPage(progress.log_length, progress.log_length, b""))

    async def end_if_closed(self) -> None:
        """Raise if a client has closed the session, once the log's last length is known."""
        if self._seen and self._seen.closed:
            await self.refresh()
            self._record.check_not_ended(self._seen.incarnation, self._seen.closed)

    async def watch(self, seconds: float) -> None:
        """Wait this long at most for another host's entries, and fetch them for all readers."""

        def has_news(now: Progress) -> bool:
            seen = self._seen
            is_same = seen and (seen.incarnation, seen.closed) == (now.incarnation, now.closed)
            return now.log_length != self.length or not is_same

        with anyio.move_on_after(seconds):
            await self._store.watch(self._record.id, has_news)
        pages = await self._store.read_log(self._record.id, self.length)
        if not pages or pages[0].after != self.length:
            await self.refresh()
        elif not self.is_ours:
            for page in pages:
                self._remember(page)

    def _batch(self, urgent: bool) -> Saving:
        self._unsaved = self._unsaved or Saving()
        self._writer.add(self, urgent=urgent)
        return self._unsaved

    def _remember(self, page: LogPage) -> None:
        last = self._recent[-1] if self._recent else None
        end = last.start + len(last.lines) if last else page.after
        if page.data and page.after >= end:
            if page.after > end:
                self._recent.clear()
                self._recent_bytes = 0
            self._recent.append(_Page.of(page.after, page.data))
            self._recent_bytes += len(page.data)
        self._forget_old()
        self.length = max(self.length, page.last)
        self.changed.wake()

    def _forget_old(self) -> None:
        # A busy host saves large batches. Readers that each had to fetch them would hold up the
        # next commit, and so make it larger still.
        least = _LIVE_PAGES if self.is_ours else 0
        limit, least = (self._limit, 1) if self.is_private else (_RECENT_BYTES, least)
        while self._recent_bytes > limit and len(self._recent) > least:
            self._recent_bytes -= self._recent.popleft().size

    def _behind(self, after: int, pages: list[LogPage]) -> BridgeError:
        first = self.length
        if pages:
            first = pages[0].after
        elif self._recent and self._recent[0].start > after:
            first = self._recent[0].start
        why = f"The log keeps its latest {self._limit:,} bytes (Limits.log_bytes)"
        if self.is_private:
            why += ", and with keep_transcript=False only in the memory of the host that wrote them"
        if after < self.start:
            why = "The session was replaced by a restore or an import, and has a new log"
        return BridgeError(
            "limit_exceeded",
            f"Entries {after + 1} to {first} are gone. {why}. Follow with after={first}.",
            data={"after": first},
        )
