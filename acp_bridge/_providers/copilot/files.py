"""Copilot's folder for a conversation: its events, sub-agents' too, and the model's own notes.

A copy has neither `workspace.yaml`, which copilot writes anew, nor `session.db`. That database
cannot be cut at a turn, and holds workflows that a resume may run.
"""

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from acp_bridge._providers.copilot.settings import config_file
from acp_bridge._providers.files import ConversationFiles, Found, files_in
from acp_bridge._providers.kimi.home import (
    Record,
    blanked,
    checked,
    is_inside,
    plain_files,
    record_of,
    remove,
)

_LATE = ("abort", "assistant.", "permission.", "session.usage_record", "subagent.", "tool.")
# A resume would restore these: grants, modes that do not ask, and prompts that run by themselves.
_STANDING = ("permission.", "session.permission", "session.schedule_")
_TABLES = """
    SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' AND (c.name = 'session_id' OR (t.name = 'sessions' AND c.name = 'id'))
    ORDER BY t.name = 'sessions'
"""
_WAIT_SECONDS = 5


class CopilotFiles(ConversationFiles):
    @property
    def home(self) -> Path:
        return config_file(self.launch.env).parent

    @property
    def root(self) -> Path:
        return self.home / "session-state"

    def pattern(self) -> str:
        return rf"{self.id}/(events\.jsonl|plan\.md|(checkpoints|files|research)/.+)"

    def search(self, since: float) -> Mapping[str, Found]:
        folder = self.root / self.id
        return files_in(self.root, folder.rglob("*")) if is_inside(self.home, folder) else {}

    def directory(self) -> Path:
        return checked(self.home, self.root)

    def log_among(self, names: Iterable[str]) -> str | None:
        log = f"{self.id}/events.jsonl"
        return log if log in names else None

    def begins_turn(self, line: bytes) -> bool:
        return not str(record_of(line).get("type")).startswith(_LATE)

    def cut(self, copy: Mapping[str, bytes], mark: str) -> dict[str, bytes] | None:
        """A checkpoint is a compaction's summary, which would tell of the later turns."""
        kept, log = super().cut(copy, mark), f"{self.id}/events.jsonl"
        if kept and b'"session.compaction_complete"' in copy[log][len(kept[log]) :]:
            return {n: data for n, data in kept.items() if n.split("/")[1] != "checkpoints"}
        return kept

    def renamed(self, copy: Mapping[str, bytes]) -> tuple[str, dict[str, bytes]]:
        """The notes keep their names and their text."""
        log, new_id = f"{self.id}/events.jsonl", self.new_id(self.id)
        files = dict(copy)
        if log in files:
            old, new = (f'"{id_}"'.encode() for id_ in (self.id, new_id))
            files[log] = blanked(files[log].replace(old, new), _stand_in)
        return new_id, {new_id + name.removeprefix(self.id): data for name, data in files.items()}

    def erase(self) -> None:
        if not self.allows(f"{self.id}/events.jsonl"):
            return
        lock = self.root / ".session-operation-locks" / f"{self.id}.lock"
        remove(self.home, [self.root / self.id, lock])
        for index in plain_files(self.home, "session-store.db"):
            try:
                _forget(index, self.id)
            except sqlite3.Error as error:
                raise OSError(f"{index}: {error}") from error


def _stand_in(record: Record) -> Record | None:
    if not str(record.get("type")).startswith(_STANDING):
        return None
    place = {key: record.get(key) for key in ("id", "timestamp", "parentId")}
    return {"type": "omitted", "data": {}, **place}


def _forget(index: Path, conversation: str) -> None:
    """Take a conversation out of the database by which copilot searches them all."""
    with closing(sqlite3.connect(index, timeout=_WAIT_SECONDS)) as database:
        with database:
            tables = database.execute(_TABLES).fetchall()
            for table, column in tables:
                name = table.replace('"', '""')
                database.execute(f'DELETE FROM "{name}" WHERE {column} = ?', [conversation])
            if not database.total_changes:
                return
            if ("search_index", "session_id") in tables:  # Its words stay until it is merged.
                database.execute("INSERT INTO search_index(search_index) VALUES ('optimize')")
        # Deleted rows stay in free pages and in the write-ahead log.
        database.execute("VACUUM")
        [is_busy, *_] = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise sqlite3.OperationalError("another copilot is reading it")
