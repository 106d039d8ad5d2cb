"""The tables in PostgreSQL. They are made in the first schema of the user's `search_path`."""

from typing import Any

from psycopg import Connection

from acp_bridge._model.errors import BridgeError

LOCK_SPACE = 0x41435042  # "ACPB": the first key of each of our advisory locks
_SCHEMA_VERSION = 2  # the same number as SQLite's

# Users' text is bytea, since text cannot hold NUL. A record is JSON, which escapes it.
_SCHEMA = f"""
CREATE TABLE acp_bridge_format (version integer NOT NULL);
INSERT INTO acp_bridge_format VALUES ({_SCHEMA_VERSION});
CREATE SEQUENCE acp_bridge_numbers;
CREATE TABLE acp_bridge_sessions (
    id text COLLATE "C" PRIMARY KEY,
    number bigint NOT NULL UNIQUE DEFAULT nextval('acp_bridge_numbers'),
    name bytea UNIQUE,
    record text NOT NULL,
    offered text,
    transcript_is_whole boolean NOT NULL,
    version bigint NOT NULL DEFAULT nextval('acp_bridge_numbers'),
    fence bigint NOT NULL DEFAULT 0,
    holder text,
    holder_id text,
    expires timestamptz NOT NULL DEFAULT '-infinity'
) WITH (fillfactor = 70);
CREATE TABLE acp_bridge_messages (
    session_id text COLLATE "C" REFERENCES acp_bridge_sessions ON DELETE CASCADE,
    position integer,
    role text NOT NULL,
    text bytea NOT NULL,
    chars integer NOT NULL,
    model bytea,
    PRIMARY KEY (session_id, position)
);
CREATE TABLE acp_bridge_chunks (
    session_id text COLLATE "C" REFERENCES acp_bridge_sessions ON DELETE CASCADE,
    stream text COLLATE "C",
    start bigint NOT NULL,
    length bigint,  -- of the stream, with this chunk
    size bigint NOT NULL,  -- the same in bytes
    data bytea NOT NULL,
    PRIMARY KEY (session_id, stream, length)
);
CREATE TABLE acp_bridge_receipts (
    writer text PRIMARY KEY,
    serial bigint NOT NULL,
    written timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 50);
"""


def migrate(db: Connection[Any], where: str) -> None:
    """Call it in a transaction. Hosts that start together take turns."""
    db.execute("SELECT pg_advisory_xact_lock(%s, 0)", (LOCK_SPACE,))
    # Not `to_regclass`, whose cache may be from before the lock was granted.
    if not db.execute(
        "SELECT FROM pg_tables"
        " WHERE tablename = 'acp_bridge_format' AND schemaname = ANY (current_schemas(false))"
    ).rowcount:
        db.execute(_SCHEMA)
    [(version,)] = db.execute("SELECT coalesce(max(version), 0) FROM acp_bridge_format")
    if version > _SCHEMA_VERSION:
        raise BridgeError(
            "unsupported",
            f"{where} has format {version}, and this release reads up to {_SCHEMA_VERSION}. "
            "Upgrade acp-bridge.",
        )
    if version != _SCHEMA_VERSION:
        problem = f"{where} has no valid version in acp_bridge_format. Restore it from a backup."
        raise BridgeError("record_damaged", problem)
    db.execute("DELETE FROM acp_bridge_receipts WHERE written < now() - interval '1 day'")
