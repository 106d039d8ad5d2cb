"""The database that all of a user's OpenCode processes share."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers.opencode.settings import data_directory


def database_path(env: Mapping[str, str]) -> Path:
    return data_directory(env) / (env.get("OPENCODE_DB") or "opencode.db")


def has_triggers(database: sqlite3.Connection) -> bool:
    """It makes none itself, and with one a write could do anything."""
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE type = 'trigger'").fetchone())


def family_of(database: sqlite3.Connection, session_id: str) -> list[str]:
    """The session and those of its sub-agents, at any depth."""
    query = """
        WITH RECURSIVE family(id) AS (
            SELECT ? UNION SELECT session.id FROM session JOIN family ON parent_id = family.id
        ) SELECT id FROM family
    """
    return [row["id"] for row in database.execute(query, [session_id])]
