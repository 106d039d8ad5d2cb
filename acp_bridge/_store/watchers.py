"""The tasks that wait for another host to change a session."""

import logging
from collections.abc import Awaitable, Callable, Collection

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._store.rows import Progress
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")

Condition = Callable[[Progress], bool]


class Watchers:
    """Looks at the store for all of them in one statement, however many they are."""

    def __init__(self, read: Callable[[list[str]], Awaitable[dict[str, Progress]]]) -> None:
        self._added = Signal()
        self._read = read
        self._waiting: dict[str, dict[anyio.Event, Condition]] = {}

    async def wait(self, session_id: str, until: Condition) -> None:
        met = anyio.Event()
        waiting = self._waiting.setdefault(session_id, {})
        waiting[met] = until
        self._added.wake()
        try:
            await self.look([session_id])  # The change may have come before the wait began.
            await met.wait()
        finally:
            del waiting[met]
            if not waiting:
                del self._waiting[session_id]

    async def wait_for_any(self) -> None:
        while not self._waiting:
            await self._added.wait()

    async def look(self, session_ids: Collection[str] | None) -> None:
        """Wake those whose condition is met, or whose session is gone. None means any session."""
        wanted = self._waiting if session_ids is None else session_ids
        ids = [session_id for session_id in wanted if session_id in self._waiting]
        if not ids:
            return
        try:
            found = await self._read(ids)
        except BridgeError as error:
            logger.debug("The store could not be watched, and is tried again: %s", error)
            return
        for session_id in ids:
            for met, until in self._waiting.get(session_id, {}).items():
                if session_id not in found or until(found[session_id]):
                    met.set()
