"""The SQLite file: telling ours from any other, migrating it, and running calls on it."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._store import schema
from acp_bridge._store.migrations import migrate_sqlite
from acp_bridge._util.descriptors import limit_reached, probe_limit
from acp_bridge._util.locks import lock, open_lock
from acp_bridge._util.threads import off_loop

T = TypeVar("T")

FILE_NAME = "sessions.db"
_APPLICATION_ID = 0x41435042  # "ACPB"
_DESCRIPTORS = 5  # the lock, the file, its log and index, and the directory while it is synced
_BUSY_SECONDS = 30
_ATTEMPT_SECONDS = 0.05  # a wait for another host is made of these, so that it can be cancelled

_ROWS_AT_ONCE = 128  # SQLite before 3.32 takes 999 parameters.


class Connection(sqlite3.Connection):
    """See `Db`."""

    in_ids = "IN (SELECT value FROM json_each(:ids))"

    def rows(self, statement: str, /, **values: object) -> list[tuple[Any, ...]]:
        if "ids" in values:
            values["ids"] = json.dumps(values["ids"])
        return self.execute(statement, values).fetchall()

    def run(self, statement: str, /, **values: object) -> int:
        return self.execute(statement, values).rowcount

    def insert(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        # Not `executemany`, which gives up the GIL at each row to an event loop that is slow to
        # give it back.
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            one_row = f"({', '.join('?' * len(some[0]))})"
            places = ", ".join([one_row] * len(some))
            self.execute(statement.replace("VALUES", f"VALUES {places}"), [*chain(*some)])


class Database:
    """Owns the one connection, which is opened at the first call and used by one call at a time."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._connection: Connection | None = None
        self._queue = anyio.CapacityLimiter(1)
        self._in_use = threading.Lock()  # held by the thread itself, whatever befalls its task
        if directory:
            with _forking:
                _on_disk.add(self)

    async def run(self, work: Callable[[Connection], T]) -> T:
        """`work` is run again while another host has the file locked. Other calls go between."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                if self._directory is None:
                    return self._run(work)  # memory does not block
                return await off_loop(partial(self._run, work), self._queue)
            except (sqlite3.Error, OSError) as error:
                if not _is_busy(error) or time.monotonic() > deadline:
                    raise _explain(error, self._directory) from error
            await anyio.sleep(0.002)

    async def close(self) -> None:
        if self._connection:
            with anyio.CancelScope(shield=True):
                await off_loop(lambda: self.disconnect().release(), self._queue)

    def disconnect(self) -> threading.Lock:
        """Blocks. No call can connect again until the lock that it returns is released."""
        self._in_use.acquire()
        if connection := self._connection:
            self._connection = None
            connection.close()
        return self._in_use

    def _run(self, work: Callable[[Connection], T]) -> T:
        with self._in_use:
            self._connection = self._connection or _connect(self._directory)
            return work(self._connection)


# A forked child inherits SQLite's belief that it has the file locked, but not the locks. Its
# writes would go to a log that the parent deletes. So no connection is open across a fork.
_on_disk: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking = threading.Lock()
_after_fork = ExitStack()


def _before_fork() -> None:
    _forking.acquire()
    _after_fork.callback(_forking.release)
    for database in _on_disk:
        _after_fork.callback(database.disconnect().release)


def _resume() -> None:
    _after_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_resume, after_in_child=_resume)


def _connect(directory: Path | None) -> Connection:
    if directory is None:
        return _prepare(":memory:", "temp_store = MEMORY", 0)
    path = directory / FILE_NAME
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # One host at a time looks at the version and migrates. SQLite's own lock would not do: it is
    # not waited for while a file is switched to WAL.
    with open_lock(directory / "sessions.lock") as file:
        if not lock(file, wait=False):
            raise BlockingIOError("another host is opening it")
        if not path.exists():  # closing a descriptor would drop this process's SQLite locks
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        with closing(_open(f"{path.as_uri()}?mode=ro")) as reader:
            version = _version_of(reader, path)
        (directory / "leases").mkdir(mode=0o700, exist_ok=True)
        return _prepare(path.as_uri(), "journal_mode = WAL", version)


def _open(uri: str) -> Connection:
    connection = sqlite3.connect(
        uri,
        timeout=_ATTEMPT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
        factory=Connection,
    )
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def _prepare(uri: str, pragma: str, version: int) -> Connection:
    connection = _open(uri)
    try:
        for setting in (pragma, "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {setting}")
        if version < schema.VERSION:
            _migrate(connection, version)
    except BaseException:
        connection.close()
        raise
    return connection


def _version_of(reader: Connection, path: Path) -> int:
    """0 for an empty file. Raises for one that is not ours to write."""
    application, version, tables = reader.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return 0
    if application != _APPLICATION_ID or version < 1:
        raise _damaged(path, "it is another program's database")
    if version > schema.VERSION:
        raise BridgeError(
            "unsupported",
            f"{path} has format {version}, and this release reads up to {schema.VERSION}. "
            "Upgrade acp-bridge.",
        )
    return int(version)


def _migrate(db: Connection, version: int) -> None:
    """One transaction, so a host that dies in it leaves the old format whole."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        migrate_sqlite(db, version)
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {schema.VERSION}")
    if version:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log is as large as the store by now.


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_busy(error: Exception) -> bool:
    return isinstance(error, BlockingIOError) or _code_of(error) == sqlite3.SQLITE_BUSY


def _damaged(path: Path | str, cause: object) -> BridgeError:
    return BridgeError(
        "record_damaged",
        f"{path} cannot be read: {cause}. It was left as it is. "
        "Restore it from a backup, move it away, or use another state directory.",
    )


def _explain(error: Exception, directory: Path | None) -> BridgeError:
    path = directory / FILE_NAME if directory else "The store"
    if _code_of(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        return _damaged(path, error)
    if isinstance(error, OSError) and (limit := limit_reached(error)):
        return limit
    if _code_of(error) == sqlite3.SQLITE_CANTOPEN and (limit := probe_limit(_DESCRIPTORS)):
        return limit
    fix = "Check the directory's permissions and free space."
    if _is_busy(error):
        fix = f"Another program has had it locked for {_BUSY_SECONDS} s."
    return BridgeError(
        "store_failed", f"{path} cannot be used: {error}. Nothing was saved. {fix}", retryable=True
    )
