"""An OpenCode conversation, which is rows in a database and so has no files that could travel."""

import json
import math
import os
import re
import secrets
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acp_bridge._model.values import dig
from acp_bridge._providers.databases import (
    connect,
    quoted,
    tables_of,
)
from acp_bridge._providers.files import ConversationFiles, Found
from acp_bridge._providers.opencode.database import database_path, family_of, has_triggers
from acp_bridge._providers.opencode.erase import erase_session
from acp_bridge._providers.opencode.settings import ID, at_home, data_directory

Row = dict[str, Any]

# A copy has spent nothing, is not shared, and is in the middle of nothing.
_FRESH = {
    **dict.fromkeys(("cost", "tokens_input", "tokens_output", "tokens_reasoning"), 0),
    **dict.fromkeys(("tokens_cache_read", "tokens_cache_write"), 0),
    **dict.fromkeys(("summary_additions", "summary_deletions", "summary_files", "summary_diffs")),
    **dict.fromkeys(("share_url", "revert", "time_compacting", "time_archived")),
}
_COMMON = {"id", "time_created", "time_updated"}
_SCHEMA = {
    "session": {
        *(*_COMMON, *_FRESH, "project_id", "workspace_id", "parent_id", "slug", "directory"),
        *("path", "title", "version", "metadata", "permission", "agent", "model"),
    },
    "message": {*_COMMON, "session_id", "data"},
    "part": {*_COMMON, "session_id", "message_id", "data"},
}
_LEFT_OUT_OF_FORKS = ("todo", "session_share")
_LAST = """
    SELECT time_created, count(*) FROM message WHERE session_id = :id
    AND time_created = (SELECT max(time_created) FROM message WHERE session_id = :id)
"""


class OpenCodeFiles(ConversationFiles):
    @property
    def root(self) -> Path:
        return data_directory(at_home(self.launch.env))

    def pattern(self) -> str:
        return "(?!)"

    def search(self, since: float) -> Mapping[str, Found]:
        return {}

    def mark(self) -> str | None:
        """The last message's time, and how many have it. Its own fork keeps times, but no id."""
        if not (path := self._database()):
            return None
        with connect(path, "ro") as database:
            if not self._is_understood(database):
                return None
            time, count = database.execute(_LAST, {"id": self.id}).fetchone()
        return f"{time}:{count}" if count else None

    def duplicate(self, mark: str | None) -> str | None:
        if not (path := self._database()):
            return None
        with connect(path, "rw") as database:
            # Reading holds up no other process, so all but the inserts comes first.
            database.execute("BEGIN")
            copy = self._read(database, mark) if self._is_understood(database) else None
            database.execute("COMMIT")
            if not copy:
                return None
            ids = {row["id"]: _new_id(row["id"]) for rows in copy.values() for row in rows}
            copy = {table: [_renamed(row, ids) for row in rows] for table, rows in copy.items()}
            database.execute("BEGIN IMMEDIATE")
            for table, rows in copy.items():
                columns = sorted(_SCHEMA[table])
                names, values = ", ".join(columns), ", ".join(f":{name}" for name in columns)
                database.executemany(f"INSERT INTO {table} ({names}) VALUES ({values})", rows)
            database.execute("COMMIT")
        return ids[self.id]

    def follow_move(self) -> None:
        """A resume runs its tools in the directory that the session's row names."""
        if not (path := self._database()):
            return
        cwd = os.path.realpath(self.launch.cwd)
        with connect(path, "rw") as database:
            query = "SELECT 1 FROM session WHERE id = ? AND directory NOT IN (?, ?)"
            if not database.execute(query, [self.id, cwd, self.launch.cwd]).fetchall():
                return
            if has_triggers(database):
                raise OSError(f"{path} is not laid out as expected")
            moved = [(cwd, id_) for id_ in family_of(database, self.id)]
            database.executemany("UPDATE session SET directory = ? WHERE id = ?", moved)

    def erase(self) -> None:
        if path := self._database():
            erase_session(path, self.root, self.id)

    def _database(self) -> Path | None:
        path = database_path(at_home(self.launch.env))
        return path if re.fullmatch(f"ses_{ID}", self.id) and path.exists() else None

    def _is_understood(self, database: sqlite3.Connection) -> bool:
        """Whether the tables that we copy are as we know them, and hold all of the conversation."""
        tables = tables_of(database)
        if has_triggers(database) or any(tables.get(name) != _SCHEMA[name] for name in _SCHEMA):
            return False
        others = tables.keys() - {*_SCHEMA, *_LEFT_OUT_OF_FORKS}
        return not any(
            database.execute(
                f"SELECT 1 FROM {quoted(t)} WHERE session_id = ?", [self.id]
            ).fetchone()
            for t in others
            if "session_id" in tables[t]
        )

    def _read(self, database: sqlite3.Connection, mark: str | None) -> dict[str, list[Row]] | None:
        """Each table's rows, as they were before the first turn after the mark."""
        own = _rows(database, "message", self.id)
        end = len(own) if mark is None else _end_of_turn(own, mark)
        if not end:
            return None
        until = own[end]["time_created"] if end < len(own) else math.inf
        copy: dict[str, list[Row]] = {table: [] for table in _SCHEMA}
        for id_ in family_of(database, self.id):
            session = database.execute("SELECT * FROM session WHERE id = ?", [id_]).fetchone()
            messages = own[:end]
            if id_ != self.id:  # A later turn may have given an old sub-agent more to do.
                messages = [m for m in _rows(database, "message", id_) if m["time_created"] < until]
            if session and messages:
                kept = {message["id"] for message in messages}
                copy["session"].append(dict(session) | _FRESH)
                copy["message"] += messages
                copy["part"] += [p for p in _rows(database, "part", id_) if p["message_id"] in kept]
        for row in (*copy["message"], *copy["part"]):
            _take_back(row["data"], until)
        return copy if any(row["id"] == self.id for row in copy["session"]) else None


def _rows(database: sqlite3.Connection, table: str, session_id: str) -> list[Row]:
    query = f"SELECT * FROM {table} WHERE session_id = ? ORDER BY time_created, id"
    try:
        rows = database.execute(query, [session_id])
        return [dict(row, data=dict(json.loads(row["data"]))) for row in rows]
    except (TypeError, ValueError) as error:
        raise OSError(f"a {table} of {session_id} is damaged") from error


def _end_of_turn(messages: list[Row], mark: str) -> int | None:
    """How many messages come before the next prompt. A cancelled turn may write its last late."""
    time, _, count = mark.partition(":")
    places = [n for n, message in enumerate(messages, 1) if str(message["time_created"]) == time]
    end = next((place for n, place in enumerate(places, 1) if str(n) == count), None)
    while end and end < len(messages) and messages[end]["data"].get("role") != "user":
        end += 1
    return end


def _take_back(data: Row, until: float) -> None:
    """Undo what later turns did to a message or a part, and leave its cost with the original."""
    pruned = dig(data, "state", "time", "compacted")
    if isinstance(pruned, int) and pruned >= until:  # The output itself is still there.
        del data["state"]["time"]["compacted"]
    if "cost" in data:
        data["cost"] = 0


def _new_id(old: str) -> str:
    """It keeps the start, which is a time by which it sorts a message's parts."""
    return old[:16] + secrets.token_hex(7)


def _renamed(row: Row, ids: Mapping[str, str]) -> Row:
    keys = row.keys() & {"id", "parent_id", "session_id", "message_id"}
    new = row | {key: ids.get(row[key], row[key]) for key in keys}
    if "data" in row:
        new["data"] = json.dumps(row["data"], separators=(",", ":"))
        if row["data"].get("type") != "reasoning":  # A model's thoughts are signed.
            new["data"] = re.sub(
                f"(?:ses|msg|prt)_{ID}", lambda m: ids.get(m[0], m[0]), new["data"]
            )
    return new
