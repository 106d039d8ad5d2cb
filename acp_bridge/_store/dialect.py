"""What `SqlStore` needs of a database: running statements, leases, and news of other hosts."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

from acp_bridge._store.rows import Holder, Lease
from acp_bridge._store.watchers import Watchers

T = TypeVar("T")


class Db(Protocol):
    """A connection, in the thread that runs a call. Statements name their values as `:name`."""

    in_ids: str
    """The SQL that tests a column against the list `:ids`."""

    def rows(self, statement: str, /, **values: object) -> list[tuple[Any, ...]]: ...

    def run(self, statement: str, /, **values: object) -> int:
        """Returns how many rows it changed."""

    def insert(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Run it with any number of rows in the place of the word `VALUES`."""


class Dialect(Protocol):
    """Owns the connections, and knows which of this host's leases still stand."""

    host_id: str
    """Tells this bridge from every other that uses the store."""
    lease_seconds: float | None
    """How long a lease lasts unless it is renewed. None: for as long as its host lives."""
    in_memory: bool
    """Whether the store is this host's alone, and ends with it."""

    async def read(self, work: Callable[[Db], T]) -> T:
        """`work` is one statement, and may be run again."""

    async def write(self, work: Callable[[Db], T]) -> T:
        """`work` is a transaction's body. It may be run again, and takes effect once.

        It must fetch nothing large: while that crosses a slow link, PostgreSQL sees the
        transaction as idle, and ends it.
        """

    async def holder(self, session_id: str) -> Holder | None: ...

    async def renew(self, leases: Sequence[Lease]) -> dict[Lease, bool]:
        """Give each another `lease_seconds`. The result is as that of `lock_leased`."""

    async def release(self, leases: Sequence[Lease]) -> None:
        """Never raises, and never waits long."""

    async def erase_deleted(self) -> None:
        """Leave no trace of deleted rows on the disk, as far as the database allows."""

    async def watch(self, watchers: Watchers) -> None:
        """Have them look at the sessions that other hosts may have changed, until cancelled."""

    async def close(self) -> None: ...

    # The rest is for the body of a transaction.

    def lock(self, db: Db, session_id: str) -> Holder | None:
        """Keep other hosts from the session until the commit, and say who has its lease."""

    def lock_leased(self, db: Db, leases: Sequence[Lease], *, wait: bool) -> dict[Lease, bool]:
        """As `lock`, and say whether each lease stands.

        Without `wait`, one whose row another transaction has locked is left out.
        """

    def lock_keys(self, db: Db, keys: Sequence[str]) -> None:
        """Keep other hosts from making a session with one of these as its id or name."""

    def begin_lease(self, db: Db, lease: Lease) -> None: ...

    def forget(self, session_id: str) -> None:
        """The session is being deleted, and its lease with it."""

    def notify(self, db: Db, session_ids: Collection[str]) -> None:
        """Tell other hosts, at the commit, that these sessions' `Progress` has changed."""
