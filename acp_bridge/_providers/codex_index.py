"""Codex's index of its conversations, which is neither settings nor a login.

2.13 records where each conversation's file is by its absolute path. In a home that has moved it
finds none of them, and in a copy it writes to the original's.
"""

import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

logger = logging.getLogger("acp_bridge")

_ELSEWHERE = "SELECT rollout_path FROM threads WHERE instr(rollout_path, ?) != 1"
_MOVE = "UPDATE threads SET rollout_path = ? WHERE rollout_path = ?"
_WAIT_SECONDS = 1


def follow_move(home: Path) -> None:
    """Point the index at this home's own files. It is not written unless the home has moved."""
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
