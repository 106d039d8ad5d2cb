"""The statements for a session's past turns. `SqlStore` runs them.

A turn's row names its part of the transcript, so that a long answer is stored once.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import Message
from acp_bridge._store import columns
from acp_bridge._store.dialect import Db
from acp_bridge._store.rows import HistoryRow

_COLUMNS = "id, first_message, end_message, entry, point, end_point"
_NEXT = "SELECT coalesce(max(position) + 1, 0) FROM {table} WHERE session_id = :session_id"
_NEXT_TURN = _NEXT.format(table="acp_bridge_history")
_NEXT_MESSAGE = _NEXT.format(table="acp_bridge_messages")
_INSERT = f"INSERT INTO acp_bridge_history (session_id, position, {_COLUMNS}) VALUES"


def rows_for(messages: Sequence[Message]) -> list[HistoryRow]:
    """The turns of a transcript that came without any: each ends with an answer.

    The migration from format 2 follows the same rule.
    """
    rows, first = [], 0
    for end, message in enumerate(messages, 1):
        if message.role == "assistant" or end == len(messages):
            rows.append(HistoryRow(f"message-{end}", first, end))
            first = end
    return rows


def add_all(db: Db, session_id: str, rows: Sequence[HistoryRow]) -> None:
    db.insert(_INSERT, [(session_id, position, *row) for position, row in enumerate(rows)])


def add(db: Db, session_id: str, row: HistoryRow) -> None:
    """A turn that is saved again, as after a repair, keeps its place."""
    db.run(
        f"{_INSERT} (:session_id, ({_NEXT_TURN}), :id, :first_message, :end_message, :entry,"
        " :point, :end_point) ON CONFLICT (session_id, id) DO UPDATE SET entry = :entry,"
        " first_message = :first_message, end_message = :end_message, point = :point,"
        " end_point = :end_point",
        session_id=session_id,
        **row._asdict(),
    )


def add_lost(db: Db, session_id: str, turn_id: str, entry: bytes, point: str | None) -> None:
    """One that is there already keeps its entry, which may know more."""
    db.run(
        f"{_INSERT} (:session_id, ({_NEXT_TURN}), :id, ({_NEXT_MESSAGE}), ({_NEXT_MESSAGE}),"
        " :entry, :point, NULL) ON CONFLICT (session_id, id)"
        " DO UPDATE SET point = coalesce(acp_bridge_history.point, :point)",
        point=point,
        session_id=session_id,
        id=turn_id,
        entry=entry,
    )


def undo(db: Db, session_id: str, first: HistoryRow) -> None:
    """Remove this turn and all later ones, with their messages."""
    later = "WHERE session_id = :id AND position >= :position"
    position = position_of(db, session_id, first.id)
    db.run(f"DELETE FROM acp_bridge_history {later}", id=session_id, position=position)
    db.run(f"DELETE FROM acp_bridge_messages {later}", id=session_id, position=first.first_message)


def position_of(db: Db, session_id: str, turn_id: str) -> int:
    position: int = _columns_of(db, session_id, turn_id, "position")[0]
    return position


def row_of(db: Db, session_id: str, turn_id: str) -> HistoryRow:
    return HistoryRow(*_columns_of(db, session_id, turn_id, _COLUMNS))


def _columns_of(db: Db, session_id: str, turn_id: str, names: str) -> tuple[Any, ...]:
    found = db.rows(
        f"SELECT {names} FROM acp_bridge_history WHERE session_id = :session_id AND id = :id",
        session_id=session_id,
        **columns.of_key(turn_id),
    )
    if not found:
        message = f"The session's history has no turn {quote(turn_id)}. Give an id that it lists."
        raise BridgeError("invalid_argument", message)
    return found[0]


def rows_after(db: Db, session_id: str, position: int, first_message: int) -> list[HistoryRow]:
    found = db.rows(
        f"SELECT {_COLUMNS} FROM acp_bridge_history WHERE session_id = :id"
        " AND position > :position AND end_message >= :first_message ORDER BY position",
        id=session_id,
        position=position,
        first_message=first_message,
    )
    return [HistoryRow(*row) for row in found]


def page(db: Db, session_id: str, after: int, size: int) -> list[tuple[HistoryRow, list[Message]]]:
    """Each turn comes with its answer, or with all of its messages if it has no entry."""
    found = db.rows(
        f"SELECT {_COLUMNS}, role, text, model FROM acp_bridge_history AS turn"
        " LEFT JOIN acp_bridge_messages AS message ON message.session_id = turn.session_id"
        " AND message.position >= first_message AND message.position < end_message"
        " AND (entry IS NULL OR message.position = end_message - 1)"
        " WHERE turn.session_id = :id AND turn.position > :after AND turn.position <= :last"
        " ORDER BY turn.position, message.position",
        id=session_id,
        after=after,
        last=after + size,
    )
    return [
        (HistoryRow(*turn), [columns.message_from(session_id, *row[6:]) for row in rows if row[6]])
        for turn, rows in groupby(found, itemgetter(slice(6)))
    ]
