"""The SQLite databases in an agent's home, which its running processes share."""

import logging
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

logger = logging.getLogger("acp_bridge")

# A running agent fails its turn once it has waited five seconds to write. These keep well within.
_LARGEST_REWRITTEN = 128 * 2**20
_READERS_MILLISECONDS = 2000
_COLUMNS = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'
"""


@contextmanager
def connect(path: Path, mode: Literal["ro", "rw"]) -> Iterator[sqlite3.Connection]:
    """Every failure is an `OSError`. It never creates the file, and never follows a link to it.

    The user may have made its directory a link. A confined agent cannot.
    """
    path = path.parent.resolve() / path.name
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
            yield database
    except sqlite3.Error as error:
        raise OSError(f"{path}: {error}") from error


def tables_of(database: sqlite3.Connection) -> dict[str, set[str]]:
    """The columns of each."""
    tables: dict[str, set[str]] = {}
    for table, column in database.execute(_COLUMNS):
        tables.setdefault(table, set()).add(column)
    return tables


def delete_rows(
    database: sqlite3.Connection, ids: Collection[str], main_table: str, columns: Collection[str]
) -> None:
    """Delete some conversations from the table of them, and from each that has such a column.

    It goes by the columns' names, since each release of an agent adds tables.
    """
    tables = tables_of(database)
    owned = [(table, name) for table in tables for name in tables[table].intersection(columns)]
    database.execute("PRAGMA secure_delete = ON")
    database.execute("PRAGMA foreign_keys = ON")
    database.execute("BEGIN IMMEDIATE")
    for table, column in owned + [(main_table, "id")] * (main_table in tables):
        statement = f"DELETE FROM {quoted(table)} WHERE {column} = ?"
        database.executemany(statement, [[id_] for id_ in ids])
    database.execute("COMMIT")


def clear_unused_space(database: sqlite3.Connection, path: Path) -> None:
    """An agent rewrites a row many times, and the earlier bytes stay in the file and its WAL."""
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    is_small = database.execute(query).fetchall()[0][0] <= _LARGEST_REWRITTEN
    if database.total_changes and is_small:
        database.execute("VACUUM")
    elif database.total_changes:
        logger.warning(
            "Pieces of a deleted conversation may stay in the unused space of %s, which is too "
            "large to rewrite while its agent may be running. To clear them, run VACUUM on it.",
            path,
        )
    database.execute(f"PRAGMA busy_timeout = {_READERS_MILLISECONDS}")
    if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise OSError(f"{path} is being read, so its write-ahead log still has the text")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
