"""Deriving one record from another, and checking what goes into a new one."""

import os
import uuid
from datetime import UTC, datetime

from anyio.to_thread import run_sync

from acp_bridge._errors import BridgeError, quote
from acp_bridge._providers.identity import digest_of
from acp_bridge._providers.provider import Provider
from acp_bridge._session.choices import check_id
from acp_bridge._store.record import Snapshot
from acp_bridge._store.tables import Tables
from acp_bridge._types import Message

PathLike = str | os.PathLike[str]


def new_id() -> str:
    return uuid.uuid4().hex


def check_name(name: str | None) -> str | None:
    return None if name is None else check_id(name, "A session's name")


async def check_cwd(cwd: PathLike) -> str:
    path = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
    if not isinstance(path, str) or not path or "\0" in path:
        raise BridgeError("invalid_argument", "cwd must be the path of a directory.")
    try:
        real = await run_sync(lambda: os.path.realpath(os.path.expanduser(path), strict=True))
    except (OSError, ValueError):
        real = None
    if not real or not await run_sync(os.path.isdir, real):
        message = f"cwd {quote(path)} is not a directory. Create it, or give another."
        raise BridgeError("invalid_argument", message)
    if real != real.encode(errors="replace").decode():
        raise BridgeError("invalid_argument", f"cwd {quote(real)} is not valid text. Rename it.")
    return real


def moved(record: Snapshot, rebind_to: Provider | None, cwd: str | None) -> Snapshot:
    if rebind_to:
        digest = digest_of(rebind_to)
        told = record.system_prompt_sent and digest == record.owner
        record = record._with(provider=rebind_to.name, owner=digest, system_prompt_sent=told)
    return record._with(cwd=cwd or record.cwd)


def forked(record: Snapshot, provider: Provider, name: str | None) -> Snapshot:
    if digest_of(provider) == record.owner and record.conversation != "new":
        record = record._with(conversation="borrowed", cost_total=None)
    else:
        record = record._without_conversation()
    return record._with(
        id=new_id(),
        name=check_name(name),
        provider=provider.name,
        owner=digest_of(provider),
        created_at=datetime.now(UTC),
        forked_from=record.id,
    )


def still_forkable(record: Snapshot, tables: Tables) -> Snapshot:
    """A provider copies a source as it is now. If that may have moved on, use the transcript."""
    if record.conversation == "borrowed" and record.forked_from:
        count = tables.count_messages(record.id)
        if count not in (0, tables.count_messages(record.forked_from)):
            return record._without_conversation()
    return record


def unwatched_fork(record: Snapshot, tables: Tables) -> list[Message]:
    """The transcript of a fork whose source's is not here: only the provider can compare them."""
    source = record.forked_from
    if record.conversation == "borrowed" and source and not tables.count_messages(source):
        return tables.transcript(record.id).messages
    return []
