"""Talking to PostgreSQL: a pool of connections, retries and notifications.

psycopg's async side does not run on trio, so its blocking side runs in threads. Nothing is kept on
a connection between transactions, so it may be one of PgBouncer's.

A host can be frozen anywhere, also while it has rows locked. The server ends a transaction that
has been idle for a moment, and each statement goes as one message, so that it is idle until the
whole of it has come. So a large statement is given the time that a slow link needs to carry it.
A large answer cannot be allowed for in that way, and is fetched outside any transaction.

A commit whose answer is lost may or may not have happened. So each write leaves a receipt, which
a second attempt looks for before it does anything.
"""

import itertools
import math
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, Generic, TypeVar, cast

import anyio
import psycopg
from psycopg.abc import PQGen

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
_WAITING_CONNECTIONS = 4  # the most that are given to calls that have found a row locked
_AWAY_SECONDS = 5  # how long a call waits for a database that it has reached before
_BUSY_SECONDS = 30
_ANSWER_SECONDS = 15
_MIGRATION_SECONDS = 3600  # for one statement, which may copy gigabytes
_ATTEMPT_SECONDS = 0.1  # a wait for a lock is made of these, so that other calls go between
_CANCEL_SECONDS = 0.25
_STATEMENT_BYTES = 1024 * 1024
_ROW_BYTES = 1024  # counted for each row, so that a statement has at most a thousand
_SLOWEST_BYTES_A_SECOND = 64 * 1024  # 1 Mbit/s, since bytes are sent in hexadecimal
_BUSY = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)
# The last is a primary that has become a standby: the address may lead to the new one by now.
_AWAY = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
)
# libpq gives no code for a connection that is refused, so only the words can tell.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|no such (database|user)"
    r'|(database|role) ".*" does not exist|permission denied for database|not permitted to log in'
)
_TIMERS = (
    "set_config('idle_in_transaction_session_timeout', %s, true) AS idle,"
    " set_config('lock_timeout', %s, true) AS locks"
)
_COMMITS = (
    "CREATE TABLE acp_bridge_commits (writer text PRIMARY KEY, serial bigint NOT NULL,"
    " written timestamptz NOT NULL DEFAULT now()) WITH (fillfactor = 50)"
)


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """See `Db`."""

    in_ids = "= ANY (:ids)"
    answered_at = 0.0
    """When the server last took or sent any bytes."""
    extra_seconds = 0.0
    """How much longer than usual the server may be silent in this transaction."""
    _idle_seconds = math.inf
    """How long the server lets this transaction be idle."""

    def rows(self, statement: str, /, **values: object) -> list[tuple[Any, ...]]:
        self._allow_for(values.values())
        return self.execute(_for_psycopg(statement), values).fetchall()

    def run(self, statement: str, /, **values: object) -> int:
        self._allow_for(values.values())
        return self.execute(_for_psycopg(statement), values).rowcount

    def insert(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Run it with the rows in the place of `VALUES`, a megabyte or one row at a time."""
        part: list[tuple[object, ...]] = []
        size = 0
        for row in rows:
            part.append(row)
            size += _ROW_BYTES + _size_of(row)
            if size >= _STATEMENT_BYTES:
                self._insert(statement, part)
                part, size = [], 0
        if part:
            self._insert(statement, part)

    @contextmanager
    def timed_transaction(
        self, idle_seconds: float, first: str, values: Sequence[object] = ()
    ) -> Iterator[int]:
        """Yields the count of rows of `first`, which goes in one round trip with the `BEGIN`.

        That statement must select from `_TIMERS`, whose values follow its own.
        """
        timers = [f"{seconds * 1000:.0f}" for seconds in (idle_seconds, _ATTEMPT_SECONDS)]
        self._idle_seconds = idle_seconds
        try:
            begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
            cursor = self.execute(f"{begin}; {first}", [*values, *timers])
            cursor.nextset()
            yield cursor.rowcount
            self.execute("COMMIT")
        except Exception:
            with suppress(psycopg.Error):  # the connection is lost, which ends it too
                self.rollback()
            raise
        finally:
            self._idle_seconds, self.extra_seconds = math.inf, 0

    def allow_idle(self, seconds: float) -> None:
        """For the rest of the transaction."""
        if seconds > self._idle_seconds:
            self.execute(f"SET LOCAL idle_in_transaction_session_timeout = {seconds * 1000:.0f}")
            self._idle_seconds = seconds
            self.extra_seconds = max(self.extra_seconds, seconds)

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        """psycopg does all its waiting for the socket here, so a slow answer is not silence."""

        def noting_progress() -> PQGen[T]:
            try:
                waits_for = next(gen)
                while True:
                    ready = yield waits_for
                    if ready:
                        self.answered_at = time.monotonic()
                    waits_for = gen.send(ready)
            except StopIteration as stop:
                self.answered_at = time.monotonic()
                return cast(T, stop.value)

        return super().wait(noting_progress(), *arguments, **options)

    def _insert(self, statement: str, rows: list[tuple[object, ...]]) -> None:
        values = [*itertools.chain(*rows)]
        self._allow_for(values)
        places = ", ".join([f"({', '.join(['%s'] * len(rows[0]))})"] * len(rows))
        self.execute(statement.replace("VALUES", f"VALUES {places}"), values)

    def _allow_for(self, values: Iterable[object]) -> None:
        self.allow_idle(_size_of(values) / _SLOWEST_BYTES_A_SECOND)


def _size_of(values: Iterable[object]) -> int:
    return sum(len(value) for value in values if isinstance(value, bytes | str))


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
        if not self._db:  # Connecting has a time limit of its own, which the user may set.
            return _ANSWER_SECONDS
        since = max(began, self._db.answered_at) + self._db.extra_seconds
        return since + _ANSWER_SECONDS - time.monotonic()

    def _connect(self) -> Connection:
        if not self._db:
            db = Connection.connect(
                **self._settings,
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.ClientCursor,
            )
            db.answered_at = time.monotonic()
            self._db = db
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

    def __init__(
        self, work: Callable[[Connection], T], idle_seconds: float, writer: str, serial: int
    ):
        self._work = work
        self._idle_seconds = idle_seconds
        self._receipt = writer, serial
        self.in_doubt = False
        self.committed = False

    def attempt(self, db: Connection) -> None:
        # This also waits for an earlier attempt that the server is still committing.
        receipt = (
            f"INSERT INTO acp_bridge_commits AS old SELECT %s, %s FROM {_TIMERS}"
            " ON CONFLICT (writer) DO UPDATE SET serial = excluded.serial, written = now()"
            " WHERE old.serial < excluded.serial"
        )
        with db.timed_transaction(self._idle_seconds, receipt, self._receipt) as is_new:
            if is_new:
                self.in_doubt = False
                self.result = self._work(db)
                self.in_doubt = True
        self.in_doubt, self.committed = False, True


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
    db.run("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '2 s'")
    db.allow_idle(15)
    db.extra_seconds = _MIGRATION_SECONDS
    migrate_postgres(db)
    db.run(_COMMITS)
    db.run("UPDATE acp_bridge_format SET version = :version", version=schema.VERSION)


class Database:
    """Owns the connections, which are made as calls need them."""

    def __init__(self, address: Address, lease_seconds: float) -> None:
        self._address = address
        # Short enough that a frozen host's locks cost nobody else a lease.
        self._idle_seconds = min(2, lease_seconds / 4)
        self._idle: list[_Link] = []
        self._queue = anyio.CapacityLimiter(_CONNECTIONS)
        self._waiting = anyio.CapacityLimiter(_WAITING_CONNECTIONS)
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
        write = _Write(work, self._idle_seconds, writer, next(self._serials))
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
        was_busy = False
        while True:
            try:
                async with self._waiting if was_busy else nullcontext(), queue:
                    return await self._attempt(work)
            except (psycopg.Error, OSError) as error:
                was_busy = isinstance(error, _BUSY)
                patience = _BUSY_SECONDS if was_busy else 0
                if not was_busy and isinstance(error, _AWAY) and not _is_refusal(error):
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
                with db.timed_transaction(self._idle_seconds, f"SELECT FROM {_TIMERS}"):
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
        retryable = isinstance(error, _AWAY)
        if _is_refusal(error):
            fix, retryable = "Check the user, the password and the database's name.", False
        elif isinstance(error, _BUSY):
            fix = f"Another program has had it locked for {_BUSY_SECONDS} s."
        elif retryable:
            fix = "Check that it is running, and the URL."
        else:
            fix = "Check its log, and that the user may create and write tables."
        said = error.diag.message_primary if isinstance(error, psycopg.Error) else None
        lines = self._address.mask(said or str(error)).split("\n")
        # With several hosts, psycopg gives the last one's error first, and then a list of all.
        causes = [line.removeprefix("- ") for line in lines if line.startswith("- ")] or lines[:1]
        message = f"{self._address} cannot be used: {'; '.join(causes).rstrip('.')}. {fix}"
        return BridgeError("store_failed", message, retryable=retryable)


def _is_refusal(error: Exception) -> bool:
    """Whether a server has turned down the user, the password or the database."""
    return isinstance(error, psycopg.OperationalError) and bool(_REFUSED.search(str(error)))
