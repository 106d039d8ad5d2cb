"""Reading a session's log from a number on, and then live."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from acp_bridge._model.errors import BridgeError
from acp_bridge._session.log.lines import read_entry
from acp_bridge._session.log.log import Lines
from acp_bridge._session.record import Closed, Ended
from acp_bridge._session.state import OpenSession
from acp_bridge.entries import Entry


class Follower:
    """Owns one reader's cursor. It gives entries in batches, and ends when the session closes."""

    def __init__(self, find: Callable[[], Awaitable[OpenSession]], after: int) -> None:
        if type(after) is not int or after < 0:
            raise BridgeError("invalid_argument", "after must be 0, or the seq of an entry.")
        self._find = find
        self._after = after
        self._session: OpenSession | None = None

    async def open(self) -> OpenSession:
        """Raises what is wrong with the session or the number. Reading does it too."""
        if not self._session:
            session = await self._find()
            await session.start_job(session.log.refresh).result()
            self._after = self._after or session.log.start
            length = session.log.length
            if self._after > length:
                message = f"after is {self._after}, and the log has {length} entries. Give less."
                raise BridgeError("invalid_argument", message)
            self._session = session
        return self._session

    async def saved(self) -> Lines:
        """The next batch, or nothing if that would mean waiting for it."""
        session = await self.open()
        return await anext(self) if self._after < session.log.length else []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Lines:
        session = self._session or await self.open()
        log, after = session.log, self._after
        while after >= log.length:
            if session.closed:
                raise StopAsyncIteration
            try:
                await session.turns.wait_for_entries()
            except Closed:
                if after >= log.length:
                    raise StopAsyncIteration from None
            except BridgeError as error:
                # If it is this host that closes the session, the last entries may still come.
                if isinstance(error, Ended) or error.kind != "session_closed":
                    raise
        lines = log.recent(after) or await session.start_job(partial(log.read, after)).result()
        self._after = lines[-1][0]
        return lines


class Entries:
    """The same, one at a time and as objects."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._lines: deque[tuple[int, bytes]] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry:
        if not self._lines:
            self._lines += await anext(self._follower)
        return read_entry(self._lines.popleft()[1])
