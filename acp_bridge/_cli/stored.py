"""Looking at stored sessions without opening them, which would need their providers."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import click

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._cli.options import Settings
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message
from acp_bridge._session.arguments import check_key
from acp_bridge._session.history import past_turn
from acp_bridge.entries import PastTurn

T = TypeVar("T")


def _read(settings: Settings, query: Callable[[Bridge], Awaitable[T]]) -> T:
    async def work() -> T:
        async with Bridge(state_dir=settings.state_dir, store=settings.store_url) as bridge:
            return await query(bridge)

    return anyio.run(work)


def records(settings: Settings) -> list[Snapshot]:
    return _read(settings, Bridge.list_sessions)


def record(settings: Settings, id_or_name: str) -> Snapshot:
    key = check_key(id_or_name)
    return _read(settings, lambda bridge: sessions_of(bridge).store.get(key)).stored.record


def transcript(settings: Settings, session_id: str) -> list[Message]:
    return _read(settings, lambda bridge: sessions_of(bridge).store.transcript(session_id)).messages


def history(settings: Settings, session_id: str) -> list[PastTurn]:
    turns = _read(settings, lambda bridge: sessions_of(bridge).store.history(session_id))
    return [past_turn(*turn) for turn in turns]


def complete_session(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    try:
        found = records(context.ensure_object(Settings))
    except BridgeError:  # running the command will report it
        return []
    return [name for each in found if (name := each.name or each.id).startswith(start)]


session_argument = click.argument("name", metavar="SESSION", shell_complete=complete_session)
