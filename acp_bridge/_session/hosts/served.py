"""What a server would keep in memory about a session, in the store, so that replicas agree.

That is the permission policy that its clients gave it, and whether they have closed it.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.policy import Ask, Cap
from acp_bridge._session.session import ByKey
from acp_bridge._session.state import OpenSession
from acp_bridge._store.protocol import Append, Batch, Store, write_one
from acp_bridge._store.record import new_id
from acp_bridge._values import Value

if TYPE_CHECKING:
    from acp_bridge._session.manager import Manager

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


class Served:
    """Owns which of the other replicas' changes this one has taken in."""

    def __init__(self, manager: "Manager", store: Store) -> None:
        self._manager = manager
        self._store = store
        self._id = new_id()
        self._taken_in: OrderedDict[str, str] = OrderedDict()
        self._openings: WeakKeyDictionary[OpenSession, str] = WeakKeyDictionary()
        self._saving = anyio.Lock()
        self._catching_up: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def catch_up(self, key: str) -> OpenSession | None:
        """The session as the store has it. If it cannot be opened, the call itself will say why."""
        session = self._manager.opened(key)
        found = session.keys if session and session.record.held else await self._store.find(key)
        keys = [each for each in found or () if each]
        try:
            # One at a time, or a slow call would put back the policy that it had read.
            async with self._catching_up.setdefault(keys[0] if keys else key, anyio.Lock()):
                session = await self._take_in(key, keys, session)
            if session and not session.record.held:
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
        async with self._saving:
            was = _Saved(opening=new_id()) if is_new else await self._read(session.record.id)
            now = _Saved(
                permissions=permissions or was.permissions,
                asks_forms=asks_forms or was.asks_forms,
                opening=was.opening,
            )
            self._openings[session] = now.opening
            if is_new or now != was.model_copy(update={"writer": "", "version": ""}):
                await self._write(session.record.id, now)

    async def save_closed(self, key: str) -> None:
        async with self._saving:
            if found := await self._store.find(key):
                await self._write(found[0], _Saved(closed=True, opening=new_id()))

    async def _take_in(
        self, key: str, keys: list[str], session: OpenSession | None
    ) -> OpenSession | None:
        """`keys` are what the store has for `key`. `session` was open before it was asked."""
        manager = self._manager
        saved = await self._read(keys[0]) if keys else _Saved()
        is_news = bool(keys) and self._is_news(keys[0], saved)
        if session and not session.record.held:
            is_ended = is_news and self._openings.get(session, saved.opening) != saved.opening
            if is_ended or session.record.id not in keys:
                await session.begin_close().finish()
        if is_news or not keys:
            manager.set_closed(keys or [key], saved.closed)
        if not keys:
            return None
        session = await manager.find(ByKey(key))
        self._openings[session] = saved.opening
        hooks = Callbacks(saved.permissions, on_elicitation=Ask() if saved.asks_forms else None)
        session.attach(hooks if is_news else session.callbacks.over(hooks))
        return session

    def _is_news(self, session_id: str, saved: _Saved) -> bool:
        """Our own changes are none: they took effect in their order, before they were saved."""
        if saved.writer == self._id or self._taken_in.get(session_id) == saved.version:
            return False
        self._taken_in[session_id] = saved.version
        self._taken_in.move_to_end(session_id)
        if len(self._taken_in) > _REMEMBERED:
            self._taken_in.popitem(last=False)
        return True

    async def _read(self, session_id: str) -> _Saved:
        chunks = await self._store.read(session_id, _STREAM)
        return _Saved.model_validate_json(chunks[-1].data) if chunks else _Saved()

    async def _write(self, session_id: str, saved: _Saved) -> None:
        saved = saved.model_copy(update={"writer": self._id, "version": new_id()})
        change = Append(_STREAM, saved.model_dump_json().encode(), keep=0)
        try:
            await write_one(self._store, Batch(session_id, [change], None))
        except BridgeError as error:
            if error.kind != "session_not_found":
                raise
