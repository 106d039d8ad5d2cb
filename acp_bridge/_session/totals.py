"""What a session has used in all."""

import logging
from functools import reduce

from pydantic import ValidationError

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.usage import Usage, added
from acp_bridge._session.record import Record
from acp_bridge._store.protocol import Append, Batch, Store, write_one
from acp_bridge._util.jobs import lazy_lock

logger = logging.getLogger("acp_bridge")

_STREAM = "usage"


class Totals:
    """Owns the sum. It lies beside the record, so that a turn does not change the snapshot."""

    _lock = lazy_lock()

    def __init__(self, store: Store, record: Record) -> None:
        self._store = store
        self._record = record
        self._session_id = record.id
        self._length = 0
        self._unsaved: list[Usage] = []
        self._saved: Usage | None = None
        self._sum: Usage | None = None
        self._in_doubt: tuple[bytes, int] | None = None
        """A write that may have landed unanswered, and how many of the unsaved it counted."""

    @property
    def usage(self) -> Usage:
        return self._sum or Usage()

    def add(self, usage: Usage) -> None:
        if usage.input_tokens or usage.output_tokens or usage.total_tokens or usage.cost:
            self._unsaved.append(usage)
            self._sum = added(self.usage, usage)

    def forget_unsaved(self) -> None:
        """A host that has lost its lease writes nothing more."""
        self._unsaved.clear()
        self._sum, self._in_doubt = self._saved, None

    async def load(self) -> None:
        """Take in what other hosts have added."""
        async with self._lock:
            await self._read()

    async def save(self) -> None:
        """A failure must not cost a turn its result, so what is unsaved waits for the next call."""
        if not self._unsaved:
            return
        async with self._lock:
            try:
                if self._in_doubt:
                    await self._read()
                while count := len(self._unsaved):
                    self._record.check_lease()
                    total = self.usage
                    data = total.model_dump_json().encode()
                    write = Append(_STREAM, data, at=self._length, keep=0)
                    batch = Batch(self._session_id, [write], self._record.held)
                    self._in_doubt = data, count
                    written = await write_one(self._store, batch)
                    self._in_doubt = None
                    if written is None:
                        await self._read()
                    else:
                        self._length, self._saved = written[_STREAM], total
                        del self._unsaved[:count]
            except BridgeError as error:
                logger.warning(
                    "The usage of session %s is not saved yet: %s", self._session_id, error
                )

    async def _read(self) -> None:
        chunks = await self._store.read(self._session_id, _STREAM)
        self._length = chunks[-1].end if chunks else 0
        doubted, self._in_doubt = self._in_doubt, None
        if doubted and chunks and chunks[-1].data == doubted[0]:
            del self._unsaved[: doubted[1]]
        try:
            total = Usage.model_validate_json(chunks[-1].data) if chunks else Usage()
        except ValidationError:
            logger.warning("The usage of session %s is damaged, and starts anew.", self._session_id)
            total = Usage()
        self._saved, self._sum = total, reduce(added, self._unsaved, total)
