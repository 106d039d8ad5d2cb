"""Between a database's rows and our values. What is read is checked: it may be damaged."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import Snapshot, read_record
from acp_bridge._model.types import Message, Offered
from acp_bridge._store.protocol import Stored
from acp_bridge._util.threads import off_loop

logger = logging.getLogger("acp_bridge")

_PAGE = 200  # records read at a time, so that a long listing holds up no other call
_Listed = tuple[int, str, object]
"""A session's number in the order of creation, its id and its record."""


def columns_of(stored: Stored) -> dict[str, str | None]:
    record, offered = stored
    return {
        "id": record.id,
        "name": record.name,
        "record": record.model_dump_json(),
        "offered": offered.model_dump_json() if offered else None,
    }


def stored_from(session_id: str, record: object, offered: str | None) -> Stored:
    offer = None
    with suppress(ValidationError):  # only a cache: the next start fills it again
        offer = Offered.model_validate_json(offered) if offered else None
    return Stored(_record_from(session_id, record), offer)


async def read_records(
    read_page: Callable[[int, int], Awaitable[list[_Listed]]], last: int, limit: int | None
) -> list[Snapshot]:
    """`read_page(last, size)` gives up to `size` rows whose numbers are above `last`."""
    records: list[Snapshot] = []
    while size := _PAGE if limit is None else min(_PAGE, limit - len(records)):
        page = await read_page(last, size)
        records += await off_loop(partial(_records_from, page))
        if len(page) < size:
            break
        last = page[-1][0]
    return records


def _records_from(page: list[_Listed]) -> list[Snapshot]:
    """One damaged record hides no other."""
    records = []
    for _, session_id, text in page:
        try:
            records.append(_record_from(session_id, text))
        except BridgeError as error:
            logger.warning("%s", error)
    return records


def messages_from(
    session_id: str, newest_first: Iterable[tuple[object, object, object]], chars: int | None
) -> list[Message]:
    """Oldest first. Reads no further back than it takes to exceed `chars`."""
    messages, size = [], 0
    for role, text, model in newest_first:
        try:
            messages.append(Message.model_validate({"role": role, "text": text, "model": model}))
        except ValidationError:
            problem = f"The transcript of session {session_id} is damaged. Delete the session."
            raise BridgeError("record_damaged", problem) from None
        size += len(messages[-1].text)
        if chars is not None and size > chars:
            break
    return messages[::-1]


def _record_from(session_id: str, text: object) -> Snapshot:
    what = f"The record of session {quote(session_id)}"
    record = read_record(text if isinstance(text, str | bytes) else "", what)
    if record.id != session_id:
        raise BridgeError("record_damaged", f"{what} is another session's. Delete the session.")
    return record
