"""The method table. Each public coroutine of `Bridge` and `Session` is a method of that name.

Its parameters, result and description come from the Python signature and docstring, so a new one
needs nothing here. Only what Python does without `await` is written out.
"""

import base64
import inspect
import json
from typing import Any, NamedTuple, get_type_hints

import anyio
from pydantic import Base64Bytes

from acp_bridge._api.bridge import Bridge
from acp_bridge._api.session import Session
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Offered
from acp_bridge._rpc.connection import Call, Run
from acp_bridge._rpc.params import (
    Close,
    Follow,
    LogEntry,
    Offer,
    OfSession,
    Params,
    SessionState,
    Submitted,
    params_of,
)
from acp_bridge._session.scheduler import Kind


class Method(NamedTuple):
    run: Run
    params: type[Params]
    result: Any
    summary: str


_RESULTS: dict[Any, Any] = {Session: SessionState, Offered: Offer, bytes: Base64Bytes}


def _derived(owner: type, name: str) -> Method:
    async def run(call: Call, given: Params) -> Any:
        connection = call.connection
        # What the client left out stays out, so that Python's defaults apply.
        named = {key: getattr(given, key) for key in given.model_fields_set}
        subject: object = connection.bridge
        if owner is Session:
            target = call.target(named.pop("session_id"))
            subject = Session(connection.manager, target)
        result = await getattr(subject, name)(**connection.with_callbacks(named))
        if isinstance(result, Session):
            connection.add(result)
            return SessionState.of(result)
        if isinstance(result, bytes):
            return base64.b64encode(result).decode()
        if name == "submit":
            return Submitted(turn_id=result)
        return Offer.of(result) if isinstance(result, Offered) else result

    function = getattr(owner, name)
    result = Submitted if name == "submit" else get_type_hints(function)["return"]
    params = params_of(function, OfSession if owner is Session else Params)
    return Method(run, params, _RESULTS.get(result, result), inspect.getdoc(function) or "")


def _written(run: Run) -> Method:
    hints = get_type_hints(run)
    return Method(run, hints["given"], hints["return"], inspect.getdoc(run) or "")


async def get_session(call: Call, given: OfSession) -> SessionState:
    """A session's choices, and whether it is live. Answers during a turn."""
    target = call.target(given.session_id)
    return await call.connection.manager.read(target, Kind.STATUS, SessionState.of)


async def has_live_session(call: Call, given: OfSession) -> bool:
    """Whether a process is running and holds the session. Answers during a turn."""
    try:
        return (await get_session(call, given)).has_live_session
    except BridgeError as error:
        if error.kind != "session_closed":
            raise
        return False


async def snapshot(call: Call, given: OfSession) -> Snapshot:
    """The record, to keep elsewhere and give to restore_session. The session may be closed."""
    return await call.connection.manager.stored_record(given.session_id)


async def close(call: Call, given: Close) -> None:
    """End the process and close the session, after the earlier prompts. The record stays."""
    target = call.target(given.session_id)
    await call.connection.manager.close(target, interrupt=given.interrupt)


async def follow(call: Call, given: Follow) -> list[LogEntry]:
    """The log's next entries, or none after `wait` seconds. Ask again with the last `seq`."""
    follower = call.connection.manager.follow(call.target(given.session_id), given.after)
    if not (lines := await follower.saved()):
        with call.connection.until_leaving(), anyio.move_on_after(given.wait):
            lines = await anext(follower, [])
    return [json.loads(line) for _, line in lines]


_WRITTEN: tuple[Run, ...] = (get_session, has_live_session, snapshot, close, follow)
METHODS: dict[str, Method] = {
    name: _derived(owner, name)
    for owner in (Bridge, Session)
    for name, member in vars(owner).items()
    if inspect.iscoroutinefunction(member) and not name.startswith("_")
} | {run.__name__: _written(run) for run in _WRITTEN}
