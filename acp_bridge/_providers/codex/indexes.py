"""Taking conversations out of the indexes that all of a codex home's conversations share."""

import sqlite3
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from acp_bridge._providers.files import blank_lines, files_in

_WAIT_SECONDS = 5
# A rebuild shuts other codex processes out, and they wait only five seconds.
_LARGEST_REBUILT = 64 * 2**20
# By the column's name and not the table's, since each release adds tables.
_OWNED = """
SELECT tables.name, columns.name
FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
WHERE tables.type = 'table' AND (
    columns.name IN ('thread_id', 'child_thread_id', 'rollout', 'job_key')
    OR (tables.name = 'threads' AND columns.name = 'id')
)
"""


def forget(home: Path, ids: Collection[str]) -> None:
    """Codex makes these rows again from a rollout, if a fork needs them."""
    blank_lines(home, home / "session_index.jsonl", "id", ids)
    blank_lines(home, home / "history.jsonl", "session_id", ids)
    for name, file in files_in(home, home.glob("*.sqlite")).items():
        try:
            _delete_rows(file.path, ids)
        except sqlite3.Error as error:
            raise OSError(f"{name}: {error}") from error


def _delete_rows(path: Path, ids: Collection[str]) -> None:
    with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)) as database:
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA foreign_keys = ON")
        with database:
            for table, column in database.execute(_OWNED).fetchall():
                query = f"DELETE FROM {_quoted(table)} WHERE {_quoted(column)} = ?"
                database.executemany(query, [[id_] for id_ in ids])
        # Codex's own updates leave old text in free pages, and in the gaps of those in use.
        if database.total_changes and path.stat().st_size <= _LARGEST_REBUILT:
            database.execute("VACUUM")
        elif database.total_changes:
            database.executescript("PRAGMA incremental_vacuum")
        if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise sqlite3.OperationalError("another process keeps its write-ahead log in use")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
