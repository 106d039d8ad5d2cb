"""Opening the database that all of a user's OpenCode processes share."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from acp_bridge._providers.opencode.settings import data_directory

_COLUMNS = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND t.sql NOT LIKE 'CREATE VIRTUAL%'
"""


def database_path(env: Mapping[str, str]) -> Path:
    """The user may have made its directory a link. A confined agent cannot."""
    path = data_directory(env) / (env.get("OPENCODE_DB") or "opencode.db")
    return path.parent.resolve() / path.name


@contextmanager
def connect(path: Path, mode: Literal["ro", "rw"]) -> Iterator[sqlite3.Connection]:
    """Every failure is an `OSError`. It never creates the file, and never follows a link."""
    for file in (path.with_name(path.name + end) for end in ("", "-wal", "-shm", "-journal")):
        if file.is_symlink() or file.is_fifo():
            raise PermissionError(f"{file} is a link or a pipe")
    try:
        uri = f"{path.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            # SQLite names the file that it has opened, so a link made just now shows here.
            if Path(database.execute("PRAGMA database_list").fetchone()["file"]) != path:
                raise PermissionError(f"{path} is a link")
            database.execute("PRAGMA trusted_schema = OFF")
            yield database
    except sqlite3.Error as error:
        raise OSError(f"{path}: {error}") from error


def tables_of(database: sqlite3.Connection) -> dict[str, set[str]]:
    """The columns of each. Empty if it has a trigger, with which a write could do anything."""
    tables: dict[str, set[str]] = {}
    if not database.execute("SELECT 1 FROM sqlite_master WHERE type = 'trigger'").fetchone():
        for table, column in database.execute(_COLUMNS):
            tables.setdefault(table, set()).add(column)
    return tables


def family_of(database: sqlite3.Connection, session_id: str) -> list[str]:
    """The session and those of its sub-agents, at any depth."""
    query = """
        WITH RECURSIVE family(id) AS (
            SELECT ? UNION SELECT session.id FROM session JOIN family ON parent_id = family.id
        ) SELECT id FROM family
    """
    return [row["id"] for row in database.execute(query, [session_id])]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
