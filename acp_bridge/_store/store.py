"""The tables, off the event loop."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from acp_bridge._store.database import explain_failure
from acp_bridge._store.tables import Tables

T = TypeVar("T")


class Store:
    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._tables: Tables | None = None
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def run(self, work: Callable[[Tables], T]) -> T:
        """Not interrupted once begun, so the caller always learns what was written."""
        if self._directory is None:
            return self._run(work)  # memory does not block
        return await anyio.to_thread.run_sync(self._run, work, limiter=self._one_at_a_time)

    async def close(self) -> None:
        if self._tables:
            await self.run(Tables.close)

    def _run(self, work: Callable[[Tables], T]) -> T:
        try:
            self._tables = self._tables or Tables(self._directory)
            return work(self._tables)
        except (sqlite3.Error, OSError) as error:
            raise explain_failure(error, self._directory) from error
