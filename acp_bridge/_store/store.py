"""The tables, off the event loop."""

import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import anyio

from acp_bridge._store.database import explain_failure
from acp_bridge._store.tables import Row, Tables
from acp_bridge._threads import off_loop

T = TypeVar("T")


class Store:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._tables: Tables | None = None
        self._unwritten: dict[str, list[Row]] = {}
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def run(self, work: Callable[[Tables], T]) -> T:
        """Not interrupted once begun, so the caller always learns what was written."""
        if self._directory is None:
            return self._run(work)  # memory does not block
        return await off_loop(lambda: self._run(work), self._one_at_a_time)

    async def append(self, session_id: str, messages: Sequence[Row]) -> None:
        """Add to a transcript. In memory that can wait for the next read, which speeds a turn."""
        if self._directory is None:
            self._unwritten.setdefault(session_id, []).extend(messages)
        else:
            await self.run(lambda tables: tables.append(session_id, messages))

    async def close(self) -> None:
        if self._tables:
            await self.run(Tables.close)

    def _run(self, work: Callable[[Tables], T]) -> T:
        try:
            self._tables = self._tables or Tables(self._directory)
            while self._unwritten:
                self._tables.append(*self._unwritten.popitem())
            return work(self._tables)
        except (sqlite3.Error, OSError) as error:
            raise explain_failure(error, self._directory) from error
