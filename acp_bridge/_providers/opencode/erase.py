"""Deleting one OpenCode session's text, while other processes may be using the same home."""

import logging
import os
import re
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from acp_bridge._providers.files import files_in
from acp_bridge._providers.opencode.database import connect, family_of, quoted, tables_of
from acp_bridge._providers.opencode.settings import ID

logger = logging.getLogger("acp_bridge")

# A running OpenCode fails its turn once it has waited 5 seconds to write. These keep well within.
_VACUUM_BYTES = 128 * 2**20
_READERS_MILLISECONDS = 2000
_OUTPUT = re.compile(f"tool_{ID}")
_SESSION = re.compile(f"ses_{ID}".encode())
_RUN = re.compile(rb" run=(\w+) ")


def erase_session(path: Path, root: Path, session_id: str) -> None:
    """The rows go after the files that only they name, so that a failed call can be repeated."""
    with connect(path, "rw") as database:
        tables = tables_of(database)
        if not {"session", "part"} <= tables.keys():
            raise OSError(f"{path} is not laid out as expected")
        family = family_of(database, session_id)
        paths = [root / "tool-output" / name for name in _own_outputs(database, family)]
        paths += [root / "storage" / "session_diff" / f"{id_}.json" for id_ in family]
        for file in files_in(root, paths).values():
            file.path.unlink(missing_ok=True)
        for log in files_in(root, root.glob("log/*.log")).values():
            _blank_lines(log.path, {id_.encode() for id_ in family})
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA foreign_keys = ON")
        database.execute("BEGIN IMMEDIATE")
        owned = [(t, c) for t in tables for c in tables[t] & {"session_id", "aggregate_id"}]
        for table, column in (*owned, ("session", "id")):
            query = f"DELETE FROM {quoted(table)} WHERE {column} = ?"
            database.executemany(query, [[id_] for id_ in family])
        database.execute("COMMIT")
        _clear_unused_space(database, path)


def _own_outputs(database: sqlite3.Connection, family: Collection[str]) -> set[str]:
    """The files with its tools' long outputs, but for those that a fork or a copy also names."""
    names = set()
    for id_ in family:
        for row in database.execute("SELECT data FROM part WHERE session_id = ?", [id_]):
            names.update(_OUTPUT.findall(str(row["data"])))
    if names:
        for row in database.execute("SELECT * FROM part WHERE instr(data, 'tool-output')"):
            if row["session_id"] not in family:
                names.difference_update(_OUTPUT.findall(str(row["data"])))
    return names


def _blank_lines(path: Path, family: set[bytes]) -> None:
    """Overwrite its lines in a log. The length stays, since other processes are adding to it.

    A line with a command names only its process, so those of a process with no other session go.
    """
    with suppress(FileNotFoundError), _opened(path) as log:  # It deletes old logs itself.
        served: dict[bytes, set[bytes]] = {}
        for line in log:
            if run := _RUN.search(line):
                served.setdefault(run[1], set()).update(_SESSION.findall(line))
        own = {run for run, sessions in served.items() if sessions and sessions <= family}
        log.seek(0)
        while (line := log.readline()).endswith(b"\n"):
            run = _RUN.search(line)
            if (run and run[1] in own) or family.intersection(_SESSION.findall(line)):
                log.seek(-len(line), os.SEEK_CUR)
                log.write(b" " * (len(line) - 1) + b"\n")


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """An agent that is running could have made the file or its directory a link just now."""
    with path.open("r+b") as file:
        is_plain = not (path.parent.is_symlink() or path.is_symlink())
        if not (is_plain and os.path.samestat(os.fstat(file.fileno()), path.lstat())):
            raise PermissionError(f"{path} is a link")
        yield file


def _clear_unused_space(database: sqlite3.Connection, path: Path) -> None:
    """OpenCode rewrites a row many times, and the earlier bytes stay in the file and its WAL."""
    size = database.execute(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    )
    if size.fetchall()[0][0] <= _VACUUM_BYTES:
        database.execute("VACUUM")
    else:
        logger.warning(
            "Pieces of a deleted conversation may stay in the unused space of %s, which is too "
            "large to rewrite while opencode may be running. To clear them, run VACUUM on it.",
            path,
        )
    database.execute(f"PRAGMA busy_timeout = {_READERS_MILLISECONDS}")
    if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise OSError(f"{path} is being read, so its write-ahead log still has the text")
