"""The refusals that the store gives."""

import os
import socket
from collections.abc import Iterable

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import Snapshot


class LiveElsewhere(BridgeError):
    """The `session_busy` that the holder of the lease could do something about."""


def this_host() -> str:
    """How others are told who has a lease."""
    return f"{socket.gethostname()}, pid {os.getpid()}"


def busy(session_id: str, holder: str | None) -> BridgeError:
    named = f" ({quote(holder)[1:-1]})" if holder else ""
    return LiveElsewhere(
        "session_busy",
        f"Session {session_id} is live in another host{named}. "
        "Suspend or close it there, or fork it.",
        retryable=True,
    )


def lease_lost(session_id: str) -> BridgeError:
    return BridgeError(
        "session_busy",
        f"This host has lost its lease on session {session_id}, so another host may have it. "
        "Nothing more was saved. Try again.",
        retryable=True,
    )


def not_found(id_or_name: str) -> BridgeError:
    return BridgeError(
        "session_not_found",
        f"No session has the id or name {quote(id_or_name)}. "
        "List the sessions, and check the state directory.",
        remedy="list_sessions",
    )


def refuse_taken(record: Snapshot, taken_by: Iterable[str], replace: bool) -> None:
    """`taken_by` are the ids of the sessions that already answer to the record's id or name."""
    for session_id in taken_by:
        if session_id != record.id:
            fix = "Open it, or pick another name."
            raise BridgeError("session_exists", f"{quote(record.name)} names a session. {fix}")
        if not replace:
            fix = "Open it, or restore with replace=True or fork=True."
            raise BridgeError(
                "session_exists", f"Session {record.id} exists. {fix}", remedy="replace_session"
            )
