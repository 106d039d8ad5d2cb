"""Opening the SQLite file, and telling ours from any other."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from acp_bridge._errors import BridgeError
from acp_bridge._locks import lock, open_lock

FILE_NAME = "sessions.db"
_APPLICATION_ID = 0x41435042  # "ACPB"
_SCHEMA_VERSION = 1
_BUSY_SECONDS = 30
_SCHEMA = f"""
BEGIN;
CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    name TEXT UNIQUE,
    record TEXT NOT NULL,
    offered TEXT,
    cost REAL,
    transcript_is_whole INTEGER NOT NULL DEFAULT 1
);
CREATE TABLE messages (
    session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    position INTEGER NOT NULL,
    role TEXT NOT NULL,
    text TEXT NOT NULL,
    model TEXT,
    PRIMARY KEY (session_id, position)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""


def connect(directory: Path | None) -> sqlite3.Connection:
    """The store in `directory`, made if need be, or one in memory."""
    if directory is None:
        connection = _open(":memory:")
        connection.executescript(f"PRAGMA temp_store = MEMORY; {_SCHEMA}")
    else:
        path = directory / FILE_NAME
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite does not wait for other processes while it switches a file to WAL.
        with open_lock(directory / "sessions.lock") as file:
            lock(file, wait=True)
            if not path.exists():  # closing a descriptor would drop this process's SQLite locks
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            with closing(_open(f"{path.as_uri()}?mode=ro")) as reader:
                empty = _is_empty(reader, path)
            connection = _open(path.as_uri())
            if empty:
                connection.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
        (directory / "leases").mkdir(mode=0o700, exist_ok=True)
    connection.executescript(
        "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
    )
    return connection


def _open(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def _is_empty(reader: sqlite3.Connection, path: Path) -> bool:
    """Raises for a file that is not ours to write."""
    application, version, tables = reader.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application == _APPLICATION_ID and version > _SCHEMA_VERSION:
        raise BridgeError(
            "unsupported",
            f"{path} has format {version}, and this release reads up to {_SCHEMA_VERSION}. "
            "Upgrade acp-bridge.",
        )
    if (application, version) != (_APPLICATION_ID, _SCHEMA_VERSION):
        raise damaged(path, "it is another program's database")
    return False


def damaged(path: Path | str, cause: object) -> BridgeError:
    return BridgeError(
        "record_damaged",
        f"{path} cannot be read: {cause}. It was left as it is. "
        "Restore it from a backup, move it away, or use another state directory.",
    )


def explain_failure(error: sqlite3.Error | OSError, directory: Path | None) -> BridgeError:
    path = directory / FILE_NAME if directory else "The store"
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        return damaged(path, error)
    return BridgeError(
        "store_failed",
        f"{path} cannot be used: {error}. Nothing was saved. "
        "Check the directory's permissions and free space.",
        retryable=True,
    )
