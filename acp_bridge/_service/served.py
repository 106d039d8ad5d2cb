"""What a server would keep in memory about a session, in the store, so that replicas agree.

That is the permission policy that its clients gave it, and whether they have closed it.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from secrets import randbelow
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio

from acp_bridge._api.session import ByKey
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import new_id
from acp_bridge._model.values import Value
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.policy import Ask, Cap
from acp_bridge._session.state import OpenSession
from acp_bridge._store.protocol import Append, Batch, Store, write_one

if TYPE_CHECKING:
    from acp_bridge._service.manager import Manager

_STREAM = "served"
_REMEMBERED = 20_000


class _Saved(Value):
    permissions: Cap | None = None
    asks_forms: bool = False
    closed: bool = False
    opening: str = ""
    """Changes when the session is closed or replaced, which ends every object made for it."""
    writer: str = ""
    version: str = ""

    @property
    def hooks(self) -> Callbacks:
        return Callbacks(self.permissions, on_elicitation=Ask() if self.asks_forms else None)


class Served:
    """Owns which of the other replicas' changes this one has taken in."""

    def __init__(self, manager: "Manager", store: Store) -> None:
        self._manager = manager
        self._store = store
        self._id = new_id()
        self._versions: OrderedDict[str, str] = OrderedDict()  # the last taken in or written
        self._openings: WeakKeyDictionary[OpenSession, str] = WeakKeyDictionary()
        self._taking_in: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._saving = anyio.Lock()

    async def catch_up(self, key: str) -> OpenSession | None:
        """The session as the store has it. If it cannot be opened, the call itself will say why."""
        session = self._manager.opened(key)
        found = session.keys if session and session.record.held else await self._store.find(key)
        keys = [each for each in found or () if each]
        if session and session.record.id not in keys[:1]:
            await session.begin_close().finish()
        if not keys:
            self._manager.set_closed([key], False)
            return None
        try:
            async with self._latest(keys[0]) as saved:
                session = await self._take_in(key, keys, saved)
            if not session:  # it was deleted, and another has its name
                return await self.catch_up(key)
            if not session.record.held:
                await session.record.refresh()
                await session.totals.load()
        except BridgeError as error:
            if error.kind not in ("session_closed", "session_not_found", "owner_mismatch"):
                raise
            return None
        return session

    async def save_opened(
        self, session: OpenSession, permissions: Cap | None, asks_forms: bool, *, is_new: bool
    ) -> None:
        """A hook that is not given stays as it was."""
        session_id = session.record.id
        async with self._saving:
            if is_new:
                saved = _Saved(permissions=permissions, asks_forms=asks_forms, opening=new_id())
                await self._write(session_id, saved)
                self._openings[session] = saved.opening
            else:
                await self._amend(session, permissions, asks_forms)
        # Another replica's policy may have replaced the caller's meanwhile.
        if (current := self._manager.opened(session_id)) and current.policy_is_from_store:
            async with self._latest(session_id) as saved:
                if current.policy_is_from_store:
                    current.attach(saved.hooks, from_store=True)

    async def save_closed(self, key: str) -> None:
        async with self._saving:
            if found := await self._store.find(key):
                await self._write(found[0], _Saved(closed=True, opening=new_id()))

    async def _amend(self, session: OpenSession, permissions: Cap | None, asks_forms: bool) -> None:
        session_id = session.record.id
        while True:  # until no other replica writes between our read and our write
            was, length = await self._read(session_id)
            if was.closed and session.closing:  # the close came after this opening
                return
            if not permissions and self._is_news(session_id, was):
                # Take it in first: as part of our own write it would be no news any more.
                if await self.catch_up(session_id):
                    continue
                return
            now = _Saved(
                permissions=permissions or was.permissions,
                asks_forms=asks_forms or was.asks_forms,
                opening=was.opening,
            )
            is_same = now == was.model_copy(update={"writer": "", "version": ""})
            if is_same or await self._write(session_id, now, at=length):
                self._openings[session] = now.opening
                return

    @asynccontextmanager
    async def _latest(self, session_id: str) -> AsyncIterator[_Saved]:
        """A read that another version has overtaken is repeated, as it may hold an older policy."""
        while True:
            before = self._versions.get(session_id)
            saved, _ = await self._read(session_id)  # outside the lock, so it delays no cancel
            async with self._taking_in.setdefault(session_id, anyio.Lock(fast_acquire=True)):
                if self._versions.get(session_id) in (before, saved.version):
                    yield saved
                    return

    async def _take_in(self, key: str, keys: list[str], saved: _Saved) -> OpenSession | None:
        manager, session_id = self._manager, keys[0]
        if is_news := self._is_news(session_id, saved):
            self._remember(session_id, saved)
            session = manager.opened(session_id)
            is_ended = session and self._openings.get(session, saved.opening) != saved.opening
            if session and is_ended and not session.record.held:
                await session.begin_close().finish()
            manager.set_closed(keys, saved.closed)
        session = await manager.find(ByKey(key))
        if session.record.id != session_id:
            return None
        self._openings[session] = saved.opening
        if is_news:
            session.attach(saved.hooks, from_store=True)
        elif (filled := session.callbacks.over(saved.hooks)) != session.callbacks:
            had_none = session.callbacks.permissions is None
            session.attach(filled, from_store=had_none or session.policy_is_from_store)
        return session

    def _is_news(self, session_id: str, saved: _Saved) -> bool:
        """Our own changes are not: they took effect in their order, before they were saved."""
        return saved.writer != self._id and self._versions.get(session_id) != saved.version

    def _remember(self, session_id: str, saved: _Saved) -> None:
        self._versions[session_id] = saved.version
        self._versions.move_to_end(session_id)
        if len(self._versions) > _REMEMBERED:
            self._versions.popitem(last=False)

    async def _read(self, session_id: str) -> tuple[_Saved, int]:
        """With the stream's length."""
        if not (chunks := await self._store.read(session_id, _STREAM)):
            return _Saved(), 0
        return _Saved.model_validate_json(chunks[-1].data), chunks[-1].end

    async def _write(self, session_id: str, saved: _Saved, *, at: int | None = None) -> bool:
        """False if the stream's length is no longer `at`."""
        saved = saved.model_copy(update={"writer": self._id, "version": new_id()})
        # A restore begins the stream anew, and with even steps it would reach `at` again.
        step = 1 + randbelow(2**32)
        change = Append(_STREAM, saved.model_dump_json().encode(), step, at=at, keep=0)
        try:
            if await write_one(self._store, Batch(session_id, [change], None)) is None:
                return False
            self._remember(session_id, saved)
        except BridgeError as error:
            if error.kind != "session_not_found":
                raise
        return True
