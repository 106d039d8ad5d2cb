"""Talking to PostgreSQL: a pool of connections, retries and notifications.

psycopg's async side does not run on trio, so its blocking side runs in threads. Nothing is kept on
a connection between transactions, so it may be one of PgBouncer's.

A host can be frozen anywhere, also while it has rows locked. The server ends a transaction that
has been idle for a moment, and each statement goes as one message, so that it is idle until the
whole of it has come.

A commit whose answer is lost may or may not have happened. So each write leaves a receipt, which
a second attempt looks for before it does anything.
"""

import itertools
import math
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Any, Generic, TypeVar

import anyio
import psycopg

from acp_bridge._model.errors import BridgeError
from acp_bridge._store import schema
from acp_bridge._store.migrations import migrate_postgres
from acp_bridge._store.postgres_address import Address
from acp_bridge._util.descriptors import probe_limit
from acp_bridge._util.threads import off_loop

T = TypeVar("T")

CHANNEL = "acp_bridge"
LOCK_SPACE = 0x41435042  # "ACPB": the first key of each of our advisory locks
_CONNECTIONS = 8
_AWAY_SECONDS = 5  # how long a call waits for a database that it has reached before
_BUSY_SECONDS = 30
_ANSWER_SECONDS = 15
_MIGRATION_SECONDS = 3600  # for one statement, which may copy gigabytes
_ATTEMPT_SECONDS = 0.5  # a wait for a lock is made of these, so that it can be cancelled
_CANCEL_SECONDS = 0.25
_STATEMENT_BYTES = 1024 * 1024
_ROW_BYTES = 1024  # counted for each row, so that a statement has at most a thousand
_SLOWEST_BYTES_A_SECOND = 4 * 1024 * 1024
_BUSY = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)
# The last is a primary that has become a standby: the address may lead to the new one by now.
_AWAY = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
)
_COMMITS = (
    "CREATE TABLE acp_bridge_commits (writer text PRIMARY KEY, serial bigint NOT NULL,"
    " written timestamptz NOT NULL DEFAULT now()) WITH (fillfactor = 50)"
)


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """See `Db`."""

    in_ids = "= ANY (:ids)"
    answered_at = 0.0
    """When the server last took a part of a long write."""
    extra_seconds = 0.0
    """How much longer than usual the server may be silent in this transaction."""

    def rows(self, statement: str, /, **values: object) -> list[tuple[Any, ...]]:
        return self.execute(_for_psycopg(statement), values).fetchall()

    def run(self, statement: str, /, **values: object) -> int:
        return self.execute(_for_psycopg(statement), values).rowcount

    def insert(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Run it with the rows in the place of `VALUES`, a megabyte or one row at a time.

        To the server a transaction is idle while a statement is being built and sent.
        """
        part: list[tuple[object, ...]] = []
        size = 0
        for row in rows:
            part.append(row)
            size += _ROW_BYTES + sum(len(value) for value in row if isinstance(value, bytes))
            if size >= _STATEMENT_BYTES:
                self._insert(statement, part, size)
                part, size = [], 0
        if part:
            self._insert(statement, part, size)

    def _insert(self, statement: str, rows: list[tuple[object, ...]], size: int) -> None:
        if seconds := size // _SLOWEST_BYTES_A_SECOND:
            self.answered_at = time.monotonic() + seconds
            self.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{seconds + 2} s'")
        places = ", ".join([f"({', '.join(['%s'] * len(rows[0]))})"] * len(rows))
        self.execute(statement.replace("VALUES", f"VALUES {places}"), [*itertools.chain(*rows)])
        self.answered_at = time.monotonic()


def _for_psycopg(statement: str) -> str:
    return re.sub(r"(?<!:):([a-z_]+)", r"%(\1)s", statement)


class _Link:
    """One connection, made at its first use, that the event loop can cut while a thread waits."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._db: Connection | None = None
        self._socket: socket.socket | None = None  # a duplicate: libpq may close its own any time
        self._is_cut = False

    @property
    def reusable(self) -> bool:
        idle = psycopg.pq.TransactionStatus.IDLE
        return bool(self._db and not self._is_cut and self._db.info.transaction_status == idle)

    async def run(self, work: Callable[[Connection], T]) -> T:
        """Cuts the connection if the server stays silent, or soon after the caller is cancelled."""
        outcome: Future[T] = Future()
        done = anyio.Event()

        async def in_thread() -> None:
            with anyio.CancelScope(shield=True):
                try:
                    one = anyio.CapacityLimiter(1)
                    outcome.set_result(await off_loop(lambda: work(self._connect()), one))
                except Exception as error:
                    outcome.set_exception(error)
                done.set()

        async with anyio.create_task_group() as group:
            group.start_soon(in_thread)
            try:
                began = time.monotonic()
                while not done.is_set() and (left := self._patience(began)) > 0:
                    with anyio.move_on_after(min(left, _ANSWER_SECONDS)):
                        await done.wait()
            finally:
                try:
                    with anyio.move_on_after(_CANCEL_SECONDS, shield=True):
                        await done.wait()
                finally:
                    if not done.is_set():
                        self._cut()
        if self._is_cut and isinstance(outcome.exception(), psycopg.OperationalError):
            raise psycopg.OperationalError(f"it gave no answer in {_ANSWER_SECONDS} s")
        return outcome.result()

    async def notifications(self) -> list[str]:
        """Waits for the socket, and so needs no thread."""
        assert self._db and self._socket
        while not (found := [each.payload for each in self._db.notifies(timeout=0)]):
            await anyio.wait_readable(self._socket)
        return found

    def close(self) -> None:
        for part in (self._db, self._socket):
            if part:
                part.close()

    def _patience(self, began: float) -> float:
        db = self._db
        since = max(began, db.answered_at) + db.extra_seconds if db else began
        return since + _ANSWER_SECONDS - time.monotonic()

    def _connect(self) -> Connection:
        if not self._db:
            self._db = Connection.connect(
                **self._settings,
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.ClientCursor,
            )
            self._socket = socket.socket(fileno=socket.dup(self._db.fileno()))
        if self._is_cut:
            raise psycopg.OperationalError
        return self._db

    def _cut(self) -> None:
        self._is_cut = True
        if self._socket:
            with suppress(OSError):  # it has ended by itself
                self._socket.shutdown(socket.SHUT_RDWR)


class _Write(Generic[T]):
    """A transaction that takes effect once, however often it is attempted."""

    result: T

    def __init__(self, work: Callable[[Connection], T], begin: str, writer: str, serial: int):
        self._work = work
        self._begin = begin
        self._receipt = writer, serial
        self.in_doubt = False
        self.committed = False

    def attempt(self, db: Connection) -> None:
        # This also waits for an earlier attempt that the server is still committing.
        receipt = (
            "INSERT INTO acp_bridge_commits AS old VALUES (%s, %s) ON CONFLICT (writer)"
            " DO UPDATE SET serial = excluded.serial, written = now()"
            " WHERE old.serial < excluded.serial"
        )
        with _transaction(db, f"{self._begin}; {receipt}", self._receipt) as is_new:
            if is_new:
                self.in_doubt = False
                self.result = self._work(db)
                self.in_doubt = True
        self.in_doubt, self.committed = False, True


@contextmanager
def _transaction(db: Connection, begin: str, values: Sequence[object] = ()) -> Iterator[int]:
    """`begin` is several statements, in one round trip. Yields the last one's count of rows."""
    try:
        cursor = db.execute(begin, values)
        while cursor.nextset():
            pass
        yield cursor.rowcount
        db.execute("COMMIT")
    except Exception:
        with suppress(psycopg.Error):  # the connection is lost, which ends it too
            db.rollback()
        raise
    finally:
        db.answered_at, db.extra_seconds = time.monotonic(), 0


def _prepare(db: Connection, where: str) -> None:
    """Make or migrate the tables, in the first schema of the user's `search_path`.

    Call it in a transaction. Hosts that start together take turns.
    """
    db.run("SELECT pg_advisory_xact_lock(:space, 0)", space=LOCK_SPACE)
    # Not `to_regclass`, whose cache may be from before the lock was granted.
    if not db.run(
        "SELECT FROM pg_tables"
        " WHERE tablename = 'acp_bridge_format' AND schemaname = ANY (current_schemas(false))"
    ):
        schema.create_tables(db, schema.POSTGRES)
        db.run(_COMMITS)
        db.run("CREATE TABLE acp_bridge_format (version integer NOT NULL)")
        db.run("INSERT INTO acp_bridge_format VALUES (:version)", version=schema.VERSION)
    [(version,)] = db.rows("SELECT coalesce(max(version), 0) FROM acp_bridge_format")
    if version > schema.VERSION:
        raise BridgeError(
            "unsupported",
            f"{where} has format {version}, and this release reads up to {schema.VERSION}. "
            "Upgrade acp-bridge.",
        )
    if version == 2:
        _migrate(db)
    elif version != schema.VERSION:
        problem = f"{where} has no valid version in acp_bridge_format. Restore it from a backup."
        raise BridgeError("record_damaged", problem)
    db.run("DELETE FROM acp_bridge_commits WHERE written < now() - interval '1 day'")


def _migrate(db: Connection) -> None:
    """The usual timers suit a small write. Here they would undo minutes of work, at every try."""
    db.run(
        "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '2 s';"
        " SET LOCAL idle_in_transaction_session_timeout = '15 s'"
    )
    db.extra_seconds = _MIGRATION_SECONDS
    migrate_postgres(db)
    db.run(_COMMITS)
    db.run("UPDATE acp_bridge_format SET version = :version", version=schema.VERSION)


class Database:
    """Owns the connections, which are made as calls need them."""

    def __init__(self, address: Address, lease_seconds: float) -> None:
        self._address = address
        # Short enough that a frozen host's locks cost nobody else a lease.
        idle_seconds = min(2, lease_seconds / 4)
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f" SET LOCAL idle_in_transaction_session_timeout = {int(idle_seconds * 1000)};"
            f" SET LOCAL lock_timeout = {int(_ATTEMPT_SECONDS * 1000)}"
        )
        self._idle: list[_Link] = []
        self._queue = anyio.CapacityLimiter(_CONNECTIONS)
        self._urgent = anyio.CapacityLimiter(1)
        self._free_writers: list[str] = []
        self._serials = itertools.count()
        self._migrated = False
        self._closed = False

    async def read(self, work: Callable[[Connection], T]) -> T:
        """`work` is one statement, and may be run again."""
        return await self._run(work, self._queue)

    async def write(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        """`work` is a transaction's body, and may be run again. If `urgent` it skips the queue."""
        writer = self._free_writers.pop() if self._free_writers else uuid.uuid4().hex
        write = _Write(work, self._begin, writer, next(self._serials))
        queue = self._urgent if urgent else self._queue
        try:
            try:
                await self._run(write.attempt, queue)
            except anyio.get_cancelled_exc_class():
                # A cancel scope strikes again at the next await. asyncio's own cancel does not.
                by_scope = anyio.current_effective_deadline() == -math.inf
                if not by_scope or not (write.committed or write.in_doubt):
                    raise
            if not write.committed:
                with anyio.CancelScope(shield=True):
                    await self._run(write.attempt, queue)
        except BridgeError as error:
            if write.in_doubt:
                message = f"{error} The last write may have been saved."
                raise BridgeError(error.kind, message, retryable=error.retryable) from None
            raise
        finally:
            self._free_writers.append(writer)
        return write.result

    async def listen(self, on_notice: Callable[[list[str] | None], None]) -> None:
        """Pass on payloads, after a None once listening begins. Returns only behind a pooler."""

        def subscribe(db: Connection) -> bool:
            # PgBouncer makes up a process id. In transaction mode it takes LISTEN, and is silent.
            [(pid,)] = db.execute("SELECT pg_backend_pid()")
            return pid == db.info.backend_pid and bool(db.execute(f"LISTEN {CHANNEL}"))

        try:
            with closing(_Link(self._address.listen_settings)) as link:
                if not await link.run(subscribe):
                    return
                on_notice(None)
                while True:
                    on_notice(await link.notifications())
                    await anyio.lowlevel.checkpoint()
        except (psycopg.Error, OSError) as error:
            failure = self._explain(error)
        raise failure

    def close(self) -> None:
        self._closed = True
        self._close_idle()

    async def _run(self, work: Callable[[Connection], T], queue: anyio.CapacityLimiter) -> T:
        began, pause = time.monotonic(), 0.01
        while True:
            try:
                async with queue:
                    return await self._attempt(work)
            except (psycopg.Error, OSError) as error:
                patience = _BUSY_SECONDS if isinstance(error, _BUSY) else 0
                if not patience and isinstance(error, _AWAY):
                    self._close_idle()  # they have most likely gone the same way
                    patience = _AWAY_SECONDS if self._migrated else 0
                if time.monotonic() - began >= patience:
                    failure = self._explain(error)
                    break
            await anyio.sleep(pause)
            pause = min(2 * pause, 0.25)
        raise failure  # out here, so as not to carry psycopg's error, which holds the password

    async def _attempt(self, work: Callable[[Connection], T]) -> T:
        def migrate_and_work(db: Connection) -> T:
            if not self._migrated:
                with _transaction(db, self._begin):
                    _prepare(db, str(self._address))
                self._migrated = True
            return work(db)

        link = self._idle.pop() if self._idle else _Link(self._address.settings)
        try:
            return await link.run(migrate_and_work)
        finally:
            if link.reusable and not self._closed:
                self._idle.append(link)
            else:
                link.close()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _explain(self, error: Exception) -> BridgeError:
        if limit := probe_limit(3):
            return limit
        said = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        cause = self._address.mask(said or str(error)).partition("\n")[0].rstrip(".")
        fix = "Check that it is running, and the URL."
        if isinstance(error, _BUSY):
            fix = f"Another program has had it locked for {_BUSY_SECONDS} s."
        elif not isinstance(error, _AWAY):
            fix = "Check its log, and that the user may create and write tables."
        message = f"{self._address} cannot be used: {cause}. {fix}"
        return BridgeError("store_failed", message, retryable=isinstance(error, _AWAY))
