"""Deleting one OpenCode session's text, while other processes may be using the same home."""

import os
import re
import sqlite3
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from acp_bridge._providers.databases import (
    clear_unused_space,
    connect,
    delete_rows,
    tables_of,
)
from acp_bridge._providers.homes import (
    editing,
    plain_files,
    remove,
)
from acp_bridge._providers.opencode.database import family_of, has_triggers
from acp_bridge._providers.opencode.settings import ID

_OUTPUT = re.compile(f"tool_{ID}")
_SESSION = re.compile(f"ses_{ID}".encode())
_RUN = re.compile(rb" run=(\w+) ")


def erase_session(path: Path, root: Path, session_id: str) -> None:
    """The rows go after the files that only they name, so that a failed call can be repeated."""
    with connect(path, "rw") as database:
        if has_triggers(database) or not {"session", "part"} <= tables_of(database).keys():
            raise OSError(f"{path} is not laid out as expected")
        family = family_of(database, session_id)
        paths = [root / "tool-output" / name for name in _own_outputs(database, family)]
        paths += [root / "storage" / "session_diff" / f"{id_}.json" for id_ in family]
        for file in paths:
            remove(root, file)
        for log in plain_files(root, "log/*.log"):
            _blank_lines(root, log, {id_.encode() for id_ in family})
        delete_rows(database, family, "session", ["session_id", "aggregate_id"])
        clear_unused_space(database, path)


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


def _blank_lines(root: Path, path: Path, family: set[bytes]) -> None:
    """Overwrite its lines in a log. The length stays, since other processes are adding to it.

    A line with a command names only its process, so those of a process with no other session go.
    """
    with suppress(FileNotFoundError), editing(root, path) as log:  # It deletes old logs itself.
        if not log:
            return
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
