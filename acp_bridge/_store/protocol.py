"""What a session needs of a store.

Each call is one transaction and takes data, never a callback. Each is safe to cancel: it either
raises having written nothing, or returns. So a caller always knows what was written, and a call
that is only waiting for another host stops at once. The exception is asyncio's `Task.cancel`,
which no shield holds back: the call runs to its end and then raises, so write from a task that
only a cancel scope can cancel.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from acp_bridge._store.record import Snapshot
from acp_bridge._types import Message, Offered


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


class Store(Protocol):
    """A write without the lease is `session_busy` while another host has it."""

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

    async def release(self, lease: Lease) -> None:
        """Never raises, and never waits for another host."""

    async def check_unleased(self, session_id: str) -> None:
        """Raise `session_busy`, naming the holder, if another host has the lease."""

    async def close(self) -> None: ...
