"""Waiting for entries that another host writes."""

import logging
from collections.abc import Awaitable, Callable

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._session.log.log import Log
from acp_bridge._session.log.submitted import CHECK_HOLDER_SECONDS, Turns
from acp_bridge._util.jobs import Job

logger = logging.getLogger("acp_bridge")

_IDLE_SECONDS = 10


class Watcher:
    """Owns the one job that looks at the store for all of a session's readers."""

    def __init__(
        self, log: Log, turns: Turns, start: Callable[[Callable[[], Awaitable[None]]], Job[None]]
    ) -> None:
        self._log = log
        self._turns = turns
        self._start = start
        self._job: Job[None] | None = None

    async def wait(self) -> None:
        """Until the log may have grown, or the session has closed."""
        if not self._log.is_ours and not self._job:
            self._job = self._start(self._look)
        job = self._job
        await self._log.changed.wait()
        error = job and job.error
        if error and not (isinstance(error, BridgeError) and error.kind == "session_closed"):
            raise error

    async def _look(self) -> None:
        try:
            is_running = await self._turns.end_lost()
            await self._log.watch(CHECK_HOLDER_SECONDS if is_running else _IDLE_SECONDS)
        except BridgeError as error:
            if error.kind != "store_failed" or not error.retryable:
                raise
            logger.debug("A log could not be read, and is tried again: %s", error)
            await anyio.sleep(CHECK_HOLDER_SECONDS)
        finally:
            self._job = None
            self._log.changed.wake()
