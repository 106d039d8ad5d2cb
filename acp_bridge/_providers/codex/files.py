"""Codex's rollout of a conversation, with those of a fork's ancestors and of its sub-agents."""

import json
import logging
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.codex.config import codex_home
from acp_bridge._providers.files import ConversationFiles, Found, files_in

logger = logging.getLogger("acp_bridge")

_DAY_SECONDS = 24 * 60 * 60
_ID_LENGTH = 36
_ELSEWHERE = "SELECT rollout_path FROM threads WHERE instr(rollout_path, ?) != 1"
_MOVE = "UPDATE threads SET rollout_path = ? WHERE rollout_path = ?"
_WAIT_SECONDS = 1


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
        ends = dict(self._ancestors()) | dict.fromkeys(self._family())
        found = files_in(self.root, ends)
        return {name: file._replace(end=ends[file.path]) for name, file in found.items()}

    def _family(self) -> list[Path]:
        """Ids are in the order of their making, so a sub-agent's comes after its parent's."""
        family = [self.id]
        for id_ in sorted(id_ for id_ in self._rollouts if id_ > self.id):
            if self._head(self._rollouts[id_]).parent in family:
                family.append(id_)
        return [self._rollouts[id_] for id_ in family]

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
