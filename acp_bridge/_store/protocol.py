"""What a session needs of a store.

Each call is one transaction and takes data, never a callback. Each is safe to cancel: it either
raises having written nothing, or returns. So a caller always knows what was written, and a call
that is only waiting for another host stops at once. The exception is asyncio's `Task.cancel`,
which no shield holds back: the call runs to its end and then raises, so write from a task that
only a cancel scope can cancel. And a database that goes away during a commit, and stays away,
leaves it in doubt: that `store_failed` says so.

Besides its record and transcript a session has streams, each a name and a row of numbered chunks
of bytes. One that was never written has length 0. They go when the session is deleted or replaced.

    a log          a chunk is a batch of entries, `units` counts them, and `keep` bounds the log
    a file         a chunk is its new bytes, and `units` counts them; `Drop` first to rewrite it
    a mailbox      any host appends, with no lease, and the holder watches
    a value        `keep=0` leaves only the newest chunk
    a turn         one stream for each key: of hosts that append `at=0`, exactly one succeeds
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message, Offered


class Stored(NamedTuple):
    record: Snapshot
    offered: Offered | None = None
    """The provider's last offer, so that it can be shown without a process."""


class Row(NamedTuple):
    stored: Stored
    version: int
    """Changes with each write of `stored`."""
    messages: int
    """The length of the transcript."""


class Transcript(NamedTuple):
    messages: list[Message]
    whole: bool
    """False if the conversation began before the transcript did, as an adopted one does."""


class Lease(NamedTuple):
    """The right to run a session's process and to write its record."""

    session_id: str
    fence: int
    """Larger than that of any earlier lease on the session."""


class Append(NamedTuple):
    stream: str
    data: bytes
    units: int = 1
    """How much longer it makes the stream. With 0, nothing is added and `at` is only tested."""
    at: int | None = None
    """The length that the stream must have, which makes it safe to repeat the write."""
    keep: int | None = None
    """Trim the oldest chunks, as long as this many bytes and the newest chunk remain."""


class Drop(NamedTuple):
    """Remove a stream, so that its length is 0 again."""

    stream: str


class Batch(NamedTuple):
    """Changes to one session's streams, made in order: all of them or none."""

    session_id: str
    changes: Sequence[Append | Drop]
    lease: Lease | None
    """None writes whoever has the lease."""


Written = dict[str, int] | BridgeError | None
"""The new length of each of a batch's streams; or why it was refused; or None if an `at` is old."""


class Chunk(NamedTuple):
    start: int
    """The stream's length before it."""
    end: int
    data: bytes


class Store(Protocol):
    """A record or transcript written without the lease is `session_busy` if another host has it.

    So is any write with a lease that has been lost or released.
    """

    lease_seconds: float | None
    """How long a lease lasts unless it is renewed. None: for as long as its host lives."""

    in_memory: bool
    """Whether it is this host's alone, and ends with it."""

    async def create(self, stored: Stored, transcript: Transcript, *, replace: bool = False) -> Row:
        """`session_exists` if the name is taken, or the id is and `replace` is false."""

    async def check_free(self, record: Snapshot, *, replace: bool = False) -> None:
        """Raise `session_exists` if `create` would."""

    async def find(self, id_or_name: str) -> tuple[str, str | None] | None:
        """A session's id and name, even if its record is damaged."""

    async def get(self, id_or_name: str) -> Row:
        """`session_not_found`, `record_damaged` or `unsupported` if it cannot be read."""

    async def records(
        self, *, after: str | None = None, limit: int | None = None
    ) -> list[Snapshot]:
        """Oldest first, from the one after session `after`. Damaged ones are logged and skipped."""

    async def commit(
        self,
        session_id: str,
        stored: Stored,
        *,
        version: int,
        lease: Lease | None,
        messages: Sequence[Message] = (),
    ) -> Row | None:
        """Save the record and add to the transcript. None, and no write, if `version` is old."""

    async def append(self, lease: Lease, messages: Sequence[Message]) -> None:
        """Add to the transcript alone, as most turns do."""

    async def transcript(
        self, session_id: str, *, start: int = 0, chars: int | None = None
    ) -> Transcript:
        """From message `start` on, or as little of its end as exceeds `chars`. Empty if unknown."""

    async def delete(self, session_id: str) -> None: ...

    async def acquire(self, session_id: str) -> tuple[Lease, Row]:
        """Take the lease, and read the record that it protects."""

    async def renew(self, leases: Sequence[Lease]) -> list[Lease]:
        """Give each another `lease_seconds`. Returns those that were lost."""

    async def release(self, lease: Lease) -> None:
        """Never raises, and never waits for another host."""

    async def check_unleased(self, session_id: str) -> None:
        """Raise `session_busy`, naming the holder, if another host has the lease."""

    async def write(self, batches: Sequence[Batch]) -> list[Written]:
        """One commit, for any number of sessions. A batch that is refused stops no other."""

    async def read(
        self, session_id: str, stream: str, *, after: int = 0, size: int = 1024 * 1024
    ) -> list[Chunk]:
        """The chunks that end past `after`, up to the one that reaches `size` bytes.

        If the first starts past `after`, what lay between was trimmed.
        """

    async def lengths(self, session_id: str, prefix: str = "") -> dict[str, int]:
        """Of the session's streams whose names start with `prefix`."""

    async def watch(self, session_id: str, stream: str, length: int) -> None:
        """Wait until the stream's length is not `length`. It may return early, so read again.

        It outlasts a database that is away. Other hosts' writes are seen only while `run` runs.
        """

    async def run(self) -> None:
        """Look out for other hosts' writes, until cancelled. Does nothing before a `watch`."""

    async def close(self) -> None: ...


async def write_one(store: Store, batch: Batch) -> dict[str, int] | None:
    """As `Store.write` for one batch, whose refusal is raised."""
    [written] = await store.write([batch])
    if isinstance(written, BridgeError):
        raise written
    return written
