"""Between a database's columns and our values. What is read is checked: it may be damaged."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import Snapshot, read_record
from acp_bridge._model.types import Message, Offered
from acp_bridge._model.usage import Usage
from acp_bridge._store.files import Entry, Index
from acp_bridge._store.rows import Access, Row, Stored

logger = logging.getLogger("acp_bridge")

OF_A_ROW = (
    "id, record, offered, usage, incarnation, version,"
    " (SELECT coalesce(max(position) + 1, 0) FROM acp_bridge_messages WHERE session_id = id),"
    " permissions, policy_number, asks_forms, closed"
)


def of_row(row: Row) -> dict[str, object]:
    record, offered = row.stored
    return {
        "id": record.id,
        "name": as_bytes(record.name),
        "record": record.model_dump_json(),
        "offered": offered.model_dump_json() if offered else None,
        "usage": row.usage.model_dump_json(),
        "incarnation": row.incarnation,
        "version": row.version,
        **row.access._asdict(),
    }


def row_from(found: Sequence[Any]) -> Row:
    """From the columns `OF_A_ROW`."""
    session_id, record, offered, usage, incarnation, version, messages = found[:7]
    permissions, policy_number, asks_forms, closed = found[7:]
    offer = None
    with suppress(ValidationError):  # It is only a cache, which the next start fills again.
        offer = Offered.model_validate_json(offered) if offered else None
    return Row(
        Stored(_record_from(session_id, record), offer),
        Access(permissions, policy_number, bool(asks_forms), bool(closed)),
        usage_from(session_id, usage),
        incarnation,
        version,
        messages,
    )


def records_from(found: Iterable[Sequence[Any]]) -> list[Snapshot]:
    """From ids and records. One that is damaged hides no other."""
    records = []
    for session_id, text, *_ in found:
        try:
            records.append(_record_from(session_id, text))
        except BridgeError as error:
            logger.warning("%s", error)
    return records


def usage_from(session_id: str, text: str | None) -> Usage:
    try:
        return Usage.model_validate_json(text) if text else Usage()
    except ValidationError:
        logger.warning("The usage of session %s is damaged, and starts anew.", session_id)
        return Usage()


def index_from(text: str) -> Index:
    try:
        return Index.model_validate_json(text)
    except ValidationError:  # It then stands for a copy that is not whole.
        return Index(conversation="", files={"": Entry(1)})


def message_from(session_id: str, role: object, text: object, model: object) -> Message:
    try:
        return Message.model_validate({"role": role, "text": text, "model": model})
    except ValidationError:
        problem = f"The transcript of session {session_id} is damaged. Delete the session."
        raise BridgeError("record_damaged", problem) from None


def of_key(id_or_name: str) -> dict[str, object]:
    """The values of `:id` and `:name`. No id has a NUL, and PostgreSQL's text could hold none."""
    return {"id": id_or_name if "\0" not in id_or_name else "", "name": id_or_name.encode()}


def as_bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode()


def _record_from(session_id: str, text: object) -> Snapshot:
    what = f"The record of session {quote(session_id)}"
    record = read_record(text if isinstance(text, str | bytes) else "", what)
    if record.id != session_id:
        raise BridgeError("record_damaged", f"{what} is another session's. Delete the session.")
    return record
