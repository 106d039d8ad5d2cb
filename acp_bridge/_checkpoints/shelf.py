"""Where checkpoints are kept: one SQLite file that all of a machine's hosts share.

A *set* is some paths with their versions. Each session has one for its folder as last seen, one for
what each turn changed, and one for each restore. Contents are kept once, whoever has them, and go
with the last set that does.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from acp_bridge._checkpoints.folder import Version

Kind = Literal["folder", "turn", "journal", "restore"]
"""A `journal` is a restore that may yet be undone. It is never pruned."""

_RUNNING_SECONDS = 24 * 3600  # A turn that began longer ago has lost its host.
_BUSY_SECONDS = 300  # Another host may be copying a large folder for the first time.
_TABLES = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS sets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    session TEXT NOT NULL,
    kind TEXT NOT NULL,
    turn TEXT NOT NULL,
    folder BLOB NOT NULL,
    began REAL NOT NULL DEFAULT 0,  -- of a folder: when its running turn did
    pending TEXT,  -- of a folder: what to say of that turn if its host dies
    is_late INTEGER NOT NULL DEFAULT 0,  -- of a turn: whether its end was seen only after that
    used INTEGER NOT NULL DEFAULT 0,  -- larger for one that was written later
    copied_bytes INTEGER NOT NULL DEFAULT 0  -- of a restore's directory of overwritten files
);
CREATE INDEX IF NOT EXISTS sets_by_name ON sets (session, kind, turn);
CREATE INDEX IF NOT EXISTS sets_by_use ON sets (used);
CREATE INDEX IF NOT EXISTS sets_with_copies ON sets (copied_bytes) WHERE copied_bytes > 0;
CREATE TABLE IF NOT EXISTS paths (
    set_id INTEGER NOT NULL,
    path BLOB NOT NULL,
    stamp INTEGER NOT NULL,
    inode INTEGER NOT NULL,
    old_mode INTEGER,
    old_digest BLOB,
    mode INTEGER,
    digest BLOB,
    PRIMARY KEY (set_id, path)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS paths_by_digest ON paths (digest);
CREATE INDEX IF NOT EXISTS paths_by_old_digest ON paths (old_digest) WHERE old_digest IS NOT NULL;
CREATE TABLE IF NOT EXISTS contents (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
PRAGMA user_version = 1;
"""
_SETS = "SELECT id, turn, folder, began, pending, is_late FROM sets"
_VERSIONS = "old_mode, old_digest, mode, digest"


class Change(NamedTuple):
    old: Version | None
    new: Version | None


class Set(NamedTuple):
    id: int
    turn: str
    folder: bytes
    began: float = 0
    pending: str | None = None
    is_late: bool = False


class Shelf:
    """Owns a connection. Whatever writes must be inside `transaction`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        if directory.stat().st_uid != os.getuid():
            raise PermissionError(f"{directory} is another user's")
        path = directory / "shelf.sqlite"
        self._db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        self._maybe_unused: set[bytes] = set()
        self._db.execute("PRAGMA secure_delete = ON")
        if not self._number("PRAGMA user_version"):
            self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield
            self._drop_unused_contents()

    def find(self, session: str, kind: Kind, turn: str | None = None) -> Set | None:
        query = f"{_SETS} WHERE session = ? AND kind = ?"
        values = [session, kind] if turn is None else [session, kind, turn]
        found = self._db.execute(query + " AND turn = ?" * (turn is not None), values).fetchone()
        return Set(*found) if found else None

    def add(self, session: str, kind: Kind, turn: str, folder: bytes) -> Set:
        statement = "INSERT INTO sets (session, kind, turn, folder) VALUES (?, ?, ?, ?)"
        new_id = self._db.execute(statement, (session, kind, turn, folder)).lastrowid
        added = Set(new_id or 0, turn, folder)
        self.touch(added)
        return added

    def touch(self, which: Set) -> None:
        """Make it the last to be pruned."""
        statement = "UPDATE sets SET used = (SELECT max(used) + 1 FROM sets) WHERE id = ?"
        self._db.execute(statement, [which.id])

    def note_turn(self, which: Set, began: float, pending: str | None) -> None:
        statement = "UPDATE sets SET began = ?, pending = ? WHERE id = ?"
        self._db.execute(statement, (began, pending, which.id))

    def note_lateness(self, turn: Set) -> None:
        self._db.execute("UPDATE sets SET is_late = 1 WHERE id = ?", [turn.id])

    def inode(self, which: Set, path: bytes) -> int:
        query = "SELECT coalesce(max(inode), 0) FROM paths WHERE set_id = ? AND path = ?"
        return int(self._db.execute(query, (which.id, path)).fetchone()[0])

    def stamps(self, which: Set) -> dict[bytes, int]:
        return dict(self._db.execute("SELECT path, stamp FROM paths WHERE set_id = ?", [which.id]))

    def change(self, which: Set, path: bytes) -> Change | None:
        query = f"SELECT {_VERSIONS} FROM paths WHERE set_id = ? AND path = ?"
        found = self._db.execute(query, (which.id, path)).fetchone()
        return _change_from(*found) if found else None

    def changes(self, which: Set) -> dict[bytes, Change]:
        query = f"SELECT path, {_VERSIONS} FROM paths WHERE set_id = ? ORDER BY path"
        return {path: _change_from(*rest) for path, *rest in self._db.execute(query, [which.id])}

    def write(
        self, which: Set, path: bytes, change: Change | None, stamp: int = 0, inode: int = 0
    ) -> None:
        """With None, the path leaves the set."""
        self._maybe_unused.update(v.digest for v in self.change(which, path) or () if v)
        self._db.execute("DELETE FROM paths WHERE set_id = ? AND path = ?", (which.id, path))
        if change:
            old, new = (version or (None, None) for version in change)
            row = (which.id, path, stamp, inode, *old, *new)
            self._db.execute("INSERT INTO paths VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def write_all(self, which: Set, changes: Mapping[bytes, Change]) -> None:
        for path, change in changes.items():
            self.write(which, path, change)

    def keep(self, version: Version | None, data: bytes) -> None:
        if version and version.digest:
            self._db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?)", (version.digest, data))

    def contents(self, digest: bytes) -> bytes:
        [(data,)] = self._db.execute("SELECT data FROM contents WHERE digest = ?", [digest])
        return bytes(data)

    def copies_of(self, restore: Set) -> Path:
        """The directory for what a restore overwrites."""
        return self.directory / "overwritten" / str(restore.id)

    def count_copies(self, restore: Set, size: int) -> None:
        self._db.execute("UPDATE sets SET copied_bytes = ? WHERE id = ?", (size, restore.id))

    def end_journal(self, journal: Set) -> None:
        """The restore stands. Only its copies are kept."""
        self._empty(journal)
        self._db.execute("UPDATE sets SET kind = 'restore' WHERE id = ?", [journal.id])

    def remove(self, which: Set) -> None:
        self._empty(which)
        self._db.execute("DELETE FROM sets WHERE id = ?", [which.id])
        if self.copies_of(which).exists():
            shutil.rmtree(self.copies_of(which))

    def remove_all(self, session: str, kinds: Iterable[Kind]) -> None:
        query = f"{_SETS} WHERE session = ? AND kind = ?"
        for kind in kinds:
            for found in self._db.execute(query, (session, kind)).fetchall():
                self.remove(Set(*found))

    def prune(self, limit: int, spared: int) -> None:
        """Remove the oldest sets until all fit.

        The `spared` that were used last always stay, and so does the folder of a running turn.
        """
        query = (
            f"{_SETS} WHERE kind != 'journal' AND began < ? AND id NOT IN"
            " (SELECT id FROM sets ORDER BY used DESC LIMIT ?) ORDER BY used LIMIT 1"
        )
        values = (time.time() - _RUNNING_SECONDS, spared)
        while self._size() > limit and (oldest := self._db.execute(query, values).fetchone()):
            self.remove(Set(*oldest))

    def _size(self) -> int:
        self._drop_unused_contents()
        pages = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        copies = self._number("SELECT total(copied_bytes) FROM sets WHERE copied_bytes > 0")
        return pages * self._number("PRAGMA page_size") + copies

    def _number(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    def _empty(self, which: Set) -> None:
        for change in self.changes(which).values():
            self._maybe_unused.update(version.digest for version in change if version)
        self._db.execute("DELETE FROM paths WHERE set_id = ?", [which.id])

    def _drop_unused_contents(self) -> None:
        self._db.executemany(
            "DELETE FROM contents WHERE digest = :digest"
            " AND NOT EXISTS (SELECT 1 FROM paths WHERE digest = :digest)"
            " AND NOT EXISTS (SELECT 1 FROM paths WHERE old_digest = :digest)",
            [{"digest": digest} for digest in self._maybe_unused],
        )
        self._maybe_unused.clear()


def _change_from(
    old_mode: int | None, old_digest: bytes, mode: int | None, digest: bytes
) -> Change:
    old = None if old_mode is None else Version(old_mode, old_digest)
    return Change(old, None if mode is None else Version(mode, digest))
