"""Codex's rollout of a conversation, with those of a fork's ancestors and of its sub-agents."""

import hashlib
import json
import logging
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.codex.config import codex_home
from acp_bridge._providers.databases import (
    clear_unused_space,
    connect,
    delete_rows,
)
from acp_bridge._providers.files import ConversationFiles, Found, files_in, is_id
from acp_bridge._providers.homes import (
    blank_lines,
    editing,
    plain_files,
    record_of,
    remove,
    remove_set_aside,
)

logger = logging.getLogger("acp_bridge")

_DAY_SECONDS = 24 * 60 * 60
_ID_LENGTH = 36
_ELSEWHERE = "SELECT rollout_path FROM threads WHERE instr(rollout_path, ?) != 1"
_MOVE = "UPDATE threads SET rollout_path = ? WHERE rollout_path = ?"
_WAIT_SECONDS = 1
_NAMING_A_THREAD = ("thread_id", "child_thread_id", "rollout", "job_key")
_ERASED = ".erased"
"""An empty file with this ending says that the rollout beside it is kept only for its forks."""
_ERASING = threading.Lock()  # Of a fork and its source, neither may leave the other to go last.


class _Head(NamedTuple):
    """What a rollout's first line says."""

    parent: Any
    base: Any
    base_end: Any


class CodexFiles(ConversationFiles):
    def __init__(self, launch: Launch, conversation_id: str) -> None:
        super().__init__(launch, conversation_id)
        self._rollouts: dict[str, Path] = {}
        self._heads: dict[Path, _Head] = {}

    @property
    def root(self) -> Path:
        return codex_home(self.launch.env) / "sessions"

    def pattern(self) -> str:
        return r"\d{4}/\d\d/\d\d/rollout-[\w-]+\.jsonl"

    def search(self, since: float) -> Mapping[str, Found]:
        # A day's folder goes by local time.
        first_day = f"{datetime.fromtimestamp(max(0, since - _DAY_SECONDS), UTC):%Y/%m/%d}"
        for day in self.root.glob("*/*/*"):
            if day.relative_to(self.root).as_posix() >= first_day:
                self._rollouts |= {p.stem[-_ID_LENGTH:]: p for p in day.glob("rollout-*.jsonl")}
        if self.id not in self._rollouts:
            return {}
        family = (self._rollouts[id_] for id_ in self._family())
        ends = dict(self._ancestors()) | dict.fromkeys(family)
        found = files_in(self.root, ends)
        return {name: file._replace(end=ends[file.path]) for name, file in found.items()}

    def log_among(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if _id_in(name) == self.id), None)

    def begins_turn(self, line: bytes) -> bool:
        record = record_of(line)
        kinds = dig(record, "type"), dig(record, "payload", "type")
        return kinds[0] in ("turn_context", "compacted", None) or kinds[1] == "task_started"

    def cited_as(self, name: str) -> str | None:
        """A fork's first line names its source, and the call that starts a sub-agent names that."""
        return None if _id_in(name) == self.id else _id_in(name)

    def new_ids(self, copy: Mapping[str, bytes]) -> dict[str, str]:
        """The copy of a fork's ancestor is no session's, so its id shows whose it is."""
        new_id = self.new_id(self.id)
        return {old: _id_within(new_id, old) for old in super().new_ids(copy)} | {self.id: new_id}

    def erase(self) -> None:
        """The bytes that a fork points into stay, until the last such fork is erased."""
        if not is_id(self.id):
            return
        home = self.root.parent
        with _ERASING, ExitStack() as at_end:
            places = [(self.root, "*/*/*/"), (home, "archived_sessions/")]
            found = {
                file.path: top
                for top, folders in places
                for file in files_in(top, top.glob(f"{folders}rollout-*.jsonl")).values()
            }
            self._rollouts = {_id_in(path.name): path for path in found}
            unwanted = self._unwanted()
            # First, since only the rollouts tell a second try which.
            _forget(home, unwanted, at_end)
            ends = self._needed(unwanted)
            for id_ in sorted(unwanted & self._rollouts.keys(), key=self.id.__eq__):
                path = self._rollouts[id_]
                if id_ in ends:
                    _keep_for_forks(found[path], path, ends[id_])
                else:
                    remove(found[path], path)
                    remove(found[path], _marker(path))
            for id_ in unwanted:
                type(self)(self.launch, id_).remove_named(home, "shell_snapshots/{}.*")

    def _unwanted(self) -> set[str]:
        """With its sub-agents, and those of its ancestors that are kept only for their forks."""
        ancestors = [path for path, _ in self._ancestors()] if self.id in self._rollouts else []
        erased = {self.id, *(_id_in(path.name) for path in ancestors if _marker(path).exists())}
        copies = [_id_in(path.name) for path in ancestors]
        owned = {id_ for id_ in copies for owner in erased if id_ == _id_within(owner, id_)}
        return erased | owned | set(self._family())

    def _needed(self, unwanted: set[str]) -> dict[str, int | None]:
        """How much of each of these rollouts the other conversations need. None is all of it."""
        ends: dict[str, int | None] = {}
        living = [id_ for id_ in self._rollouts if id_ not in unwanted]
        for id_ in living:  # It grows, since a rollout that stays needs its own source.
            head = self._head(self._rollouts[id_])
            base = str(head.base)
            if base in unwanted and base in self._rollouts:
                living += [] if base in ends else [base]
                end = ends.get(base, 0)
                is_known = end is not None and isinstance(head.base_end, int)
                ends[base] = max(end or 0, head.base_end) if is_known else None
        return ends

    def _family(self) -> list[str]:
        """Ids are in the order of their making, so a sub-agent's comes after its parent's."""
        family = [self.id]
        for id_ in sorted(id_ for id_ in self._rollouts if id_ > self.id):
            if self._head(self._rollouts[id_]).parent in family:
                family.append(id_)
        return family

    def _ancestors(self) -> Iterator[tuple[Path, int | None]]:
        """A fork of 2.13 holds no history, but an offset into its source's rollout."""
        seen, head = [self.id], self._head(self._rollouts[self.id])
        while head.base not in seen and str(head.base) in self._rollouts:
            path = self._rollouts[str(head.base)]
            yield path, head.base_end if isinstance(head.base_end, int) else None
            seen.append(head.base)
            head = self._head(path)

    def _head(self, path: Path) -> _Head:
        if path not in self._heads:
            try:
                with path.open("rb") as file:
                    meta = dig(json.loads(file.readline()), "payload")
            except (FileNotFoundError, ValueError):  # gone, or still being written
                return _Head(None, None, None)
            spawn = dig(meta, "source", "subagent", "thread_spawn")
            self._heads[path] = _Head(
                dig(meta, "parent_thread_id") or dig(spawn, "parent_thread_id"),
                dig(meta, "history_base", "thread_id"),
                dig(meta, "history_base", "end_byte_offset"),
            )
        return self._heads[path]


def _forget(home: Path, ids: set[str], at_end: ExitStack) -> None:
    """Take them out of the shared indexes. Codex makes its rows again, if a fork needs them.

    Clearing a database's unused space comes last, since any reader can make that fail.
    """
    blank_lines(home, home / "session_index.jsonl", "id", ids)
    blank_lines(home, home / "history.jsonl", "session_id", ids)
    for path in plain_files(home, "*.sqlite"):
        database = at_end.enter_context(connect(path, "rw"))
        delete_rows(database, ids, "threads", _NAMING_A_THREAD)
        at_end.callback(clear_unused_space, database, path)


def _id_in(name: str) -> str:
    return name.removesuffix(".jsonl")[-_ID_LENGTH:]


def _id_within(owner: str, old: str) -> str:
    return old[:-12] + hashlib.sha256(f"{owner}{old[:-12]}".encode()).hexdigest()[:12]


def _marker(rollout: Path) -> Path:
    return rollout.with_name(rollout.name + _ERASED)


def _keep_for_forks(top: Path, rollout: Path, end: int | None) -> None:
    with suppress(FileExistsError):
        _marker(rollout).touch(mode=0o600, exist_ok=False)  # So it follows no link.
    remove_set_aside(top, rollout)
    with editing(top, rollout) as file:
        if file and end is not None and 0 < end < file.seek(0, os.SEEK_END):
            file.truncate(end)


def follow_move(home: Path) -> None:
    """Point codex's index of its conversations at this home's own files.

    2.13 records each conversation's file by its absolute path. In a home that has moved it finds
    none of them, and in a copy it writes to the original's. The index is neither settings nor a
    login, and is not written unless the home has moved.
    """
    home = home.resolve()
    for index in home.glob("state_*.sqlite"):
        try:
            with closing(sqlite3.connect(index, timeout=_WAIT_SECONDS)) as database, database:
                for (old,) in database.execute(_ELSEWHERE, [f"{home}{os.sep}"]).fetchall():
                    new = home / "sessions" / old.rpartition(f"{os.sep}sessions{os.sep}")[2]
                    if new.is_file() and new.resolve() != Path(old).resolve():
                        database.execute(_MOVE, [str(new), old])
        except (sqlite3.Error, OSError) as error:  # a failed resume then names the cause
            logger.debug("Could not check codex's index %s: %s", index, error)
