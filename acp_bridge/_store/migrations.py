"""Bringing a store of an earlier format up to this one.

Format 1 had sessions and messages, and only on SQLite. Format 2 added a table of chunks, in which
all else about a session was a named stream:

    log              the log's pages
    turn/ID          a submitted turn: its length was 1 if accepted, 2 if sent and 3 if ended
    usage, served    the total, and what HTTP clients had said, as JSON in the last chunk
    files, file/NAME the index of the provider's files in the same way, and their parts

Its other streams were calls between hosts and an index of turns, which are not needed.

The caller's transaction holds all of a migration, so one that is cut short leaves the old store
whole. A table that each of an older host's writes needs is dropped, so it can write nothing more.
What is damaged is copied as it is, and is refused when it is read.
"""

import json
import math
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from acp_bridge._store import schema
from acp_bridge._store.dialect import Db
from acp_bridge._store.rows import Access, PolicyName


class _Old(NamedTuple):
    """The SQL that differs between the two databases' tables of format 2."""

    sessions: str
    messages: str
    chunks: str
    number: str
    """A session's place in the order of creation."""
    lease: str
    """Its `holder_id` and `expires`."""
    chars: str
    """The length of a message."""
    blob: str


_SQLITE = _Old(
    sessions="sessions",
    messages="messages",
    chunks="chunks",
    number="rowid",
    lease="'', NULL",
    # `length` would stop at a NUL. This finds the end by a byte that UTF-8 never has.
    chars="instr(text || x'ff', CAST(x'ff' AS TEXT)) - 1",
    blob=schema.SQLITE.blob,
)
_POSTGRES = _Old(
    sessions="acp_bridge_old_sessions",
    messages="acp_bridge_old_messages",
    chunks="acp_bridge_chunks",
    number="number",
    lease="coalesce(holder_id, ''), expires",
    chars="chars",
    blob=schema.POSTGRES.blob,
)
_POSTGRES_SESSIONS_AT_ONCE = 200

_SQLITE_1_TO_2 = """
ALTER TABLE sessions ADD fence INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD holder TEXT;
CREATE TABLE chunks (session_id, stream, start, length, size, data)
"""

# An older host's write begins with its receipt, so the first statement waits for all that are
# under way. The rest frees the names that the new tables and their constraints take.
_POSTGRES_SET_ASIDE = """
DROP TABLE acp_bridge_receipts;
LOCK TABLE acp_bridge_sessions, acp_bridge_messages, acp_bridge_chunks;
ALTER TABLE acp_bridge_messages DROP CONSTRAINT IF EXISTS acp_bridge_messages_session_id_fkey;
ALTER TABLE acp_bridge_sessions RENAME TO acp_bridge_old_sessions;
ALTER TABLE acp_bridge_messages RENAME TO acp_bridge_old_messages;
ALTER INDEX IF EXISTS acp_bridge_sessions_pkey RENAME TO acp_bridge_old_sessions_pkey;
ALTER INDEX IF EXISTS acp_bridge_sessions_name_key RENAME TO acp_bridge_old_sessions_name_key;
ALTER INDEX IF EXISTS acp_bridge_messages_pkey RENAME TO acp_bridge_old_messages_pkey
"""

_VALUES_OF_SESSIONS = """
SELECT {number}, ({last} 'usage' {only}), ({last} 'files' {only}), ({last} 'served' {only})
FROM {sessions} WHERE {number} > :after AND id IS NOT NULL ORDER BY {number} LIMIT :count
"""

_COPY_SESSIONS = """
INSERT INTO acp_bridge_sessions (
    id, name, incarnation, version, transcript_is_whole, record, offered,
    fence, holder, holder_id, expires,
    usage, file_index, permissions, policy_number, asks_forms, closed
)
WITH streams (place, usage, file_index, permissions, policy_number, asks_forms, closed) AS (VALUES)
SELECT
    id, CAST(name AS {blob}), id, id, transcript_is_whole, record, offered,
    fence, coalesce(holder, ''), {lease},
    usage, file_index, permissions, policy_number, asks_forms, closed
FROM streams JOIN {sessions} ON {sessions}.{number} = place ORDER BY place
"""

# A sent turn's entries are looked for from the start of the log, which finds the same ones as the
# number in its chunk would, and cannot be damaged.
_COPY_CONTENTS = """
INSERT INTO acp_bridge_messages (session_id, position, role, chars, model, text)
SELECT session_id, position, role, {chars}, CAST(model AS {blob}), CAST(text AS {blob})
FROM {messages} WHERE {these};

INSERT INTO acp_bridge_history (session_id, position, id, first_message, end_message)
SELECT
    session_id,
    row_number() OVER turns - 1,
    'message-' || (position + 1),
    coalesce(lag(position) OVER turns + 1, 0),
    position + 1
FROM {messages} AS message WHERE {these} AND (role = 'assistant' OR position =
    (SELECT max(position) FROM {messages} WHERE session_id = message.session_id))
WINDOW turns AS (PARTITION BY session_id ORDER BY position);

INSERT INTO acp_bridge_log (session_id, after_seq, last_seq, size, data)
SELECT session_id, start, length, size, CAST(data AS {blob})
FROM {chunks} WHERE {these} AND stream = 'log' AND length > start;

INSERT INTO acp_bridge_files (session_id, name, start, data)
SELECT session_id, substr(stream, 6), start, CAST(data AS {blob})
FROM {chunks} WHERE {these} AND substr(stream, 1, 5) = 'file/' ON CONFLICT DO NOTHING;

INSERT INTO acp_bridge_turns (session_id, id, status, log_after, outcome)
SELECT
    session_id,
    substr(stream, 6),
    CASE length WHEN 1 THEN 'accepted' WHEN 2 THEN 'sent' ELSE 'ended' END,
    CASE length WHEN 2 THEN 0 END,
    CASE WHEN length NOT IN (1, 2) THEN CAST(data AS {blob}) END
FROM {chunks} AS chunk WHERE {these} AND substr(stream, 1, 5) = 'turn/' AND length =
    (SELECT max(length) FROM {chunks} WHERE session_id = chunk.session_id AND stream = chunk.stream)
"""


class _Served(BaseModel, defer_build=True):
    permissions: PolicyName | None
    asks_forms: bool = False
    closed: bool = False


def migrate_sqlite(db: Db, version: int) -> None:
    """Call it in a transaction, with foreign keys on. `version` is 0 for an empty file."""
    schema.create_tables(db, schema.SQLITE)
    if version == 0:
        return
    if version == 1:
        _run_all(db, _SQLITE_1_TO_2)
        _move_costs_into_records(db)
    # Each session is deleted once it is copied. The next takes its pages, so the file hardly grows.
    last = _copy_sessions(db, _SQLITE, after=0, count=1)
    while last is not None:
        db.run("DELETE FROM sessions WHERE rowid = :last", last=last)
        last = _copy_sessions(db, _SQLITE, after=last, count=1)
    _run_all(db, "DROP TABLE chunks; DROP TABLE messages; DROP TABLE sessions")


def migrate_postgres(db: Db) -> None:
    """From format 2. Call it in a transaction."""
    _run_all(db, _POSTGRES_SET_ASIDE)
    schema.create_tables(db, schema.POSTGRES)
    last: int | None = 0
    while last is not None:
        last = _copy_sessions(db, _POSTGRES, after=last, count=_POSTGRES_SESSIONS_AT_ONCE)
    db.run("DROP TABLE acp_bridge_chunks, acp_bridge_old_messages, acp_bridge_old_sessions")
    db.run("DROP SEQUENCE acp_bridge_numbers")


def _copy_sessions(db: Db, old: _Old, *, after: int, count: int) -> int | None:
    """Copy the next few, with all that they have. Returns the last one's number, if any is left."""
    names = old._asdict()
    last_chunk = f"SELECT CAST(data AS {old.blob}) FROM {old.chunks} WHERE session_id = id"
    query = _VALUES_OF_SESSIONS.format(
        last=f"{last_chunk} AND stream =", only="ORDER BY length DESC LIMIT 1", **names
    )
    rows = [
        (number, _as_text(usage), _as_text(index), *_access_from(served))
        for number, usage, index, served in db.rows(query, after=after, count=count)
    ]
    if not rows:
        return None
    last: int = rows[-1][0]
    db.insert(_COPY_SESSIONS.format(**names), rows)
    ids = f"SELECT id FROM {old.sessions} WHERE {old.number} > :after AND {old.number} <= :last"
    statements = _COPY_CONTENTS.format(these=f"session_id IN ({ids})", **names)
    _run_all(db, statements, after=after, last=last)
    return last


def _as_text(data: bytes | None) -> str | None:
    """Damaged JSON may have bytes that PostgreSQL's text cannot hold."""
    return None if data is None else data.decode(errors="replace").replace("\0", "\ufffd")


def _access_from(data: bytes | None) -> Access:
    if data is None:
        return Access()
    try:
        served = _Served.model_validate_json(data)
    except ValidationError:  # Any other policy might be wider than the one that was stored.
        served = _Served(permissions="deny")
    policy_number = 1 if served.permissions else 0
    return Access(served.permissions, policy_number, served.asks_forms, served.closed)


def _move_costs_into_records(db: Db) -> None:
    with_cost = "SELECT rowid, cost FROM sessions WHERE typeof(cost) = 'real' AND cost >= 0"
    for number, cost in db.rows(with_cost):
        [(text,)] = db.rows("SELECT record FROM sessions WHERE rowid = :number", number=number)
        with suppress(ValueError, TypeError, KeyError, RecursionError):  # The record is damaged.
            record = json.loads(text)
            if record["format_version"] == 1 and math.isfinite(cost):
                text = json.dumps(record | {"format_version": 2, "cost_total": cost})
                statement = "UPDATE sessions SET record = :text WHERE rowid = :number"
                db.run(statement, text=text, number=number)


def _run_all(db: Db, statements: str, /, **values: object) -> None:
    for statement in statements.split(";"):
        db.run(statement, **values)
