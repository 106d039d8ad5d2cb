"""Looking at stored sessions without opening them, which would need their providers."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import click

from acp_bridge._bridge import state_directory
from acp_bridge._cli.options import Settings
from acp_bridge._errors import BridgeError
from acp_bridge._session.choices import check_id
from acp_bridge._store.record import Snapshot
from acp_bridge._store.store import Store
from acp_bridge._store.tables import Tables

T = TypeVar("T")


def read(settings: Settings, query: Callable[[Tables], T]) -> T:
    async def work() -> T:
        store = Store(state_directory(settings.state_dir))
        try:
            return await store.run(query)
        finally:
            await store.close()

    return anyio.run(work)


def record(settings: Settings, id_or_name: str) -> Snapshot:
    check_id(id_or_name, "A session's id or name")
    return read(settings, lambda tables: tables.read(tables.find(id_or_name)).record)


def complete_session(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    try:
        records = read(context.ensure_object(Settings), Tables.records)
    except BridgeError:  # running the command will report it
        return []
    return [name for each in records if (name := each.name or each.id).startswith(start)]


session_argument = click.argument("name", metavar="SESSION", shell_complete=complete_session)
