"""The method table as JSON-RPC. Each public coroutine of `Bridge` and `Session` is a method.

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
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Offered
from acp_bridge._rpc.connection import Request, Run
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
from acp_bridge._service.methods import dispatch
from acp_bridge._session.follow import Follower
from acp_bridge._session.state import OpenSession


class RpcMethod(NamedTuple):
    run: Run
    params: type[Params]
    result: Any
    summary: str


_HOOKS = ("permissions", "on_change", "on_elicitation")
_RESULTS: dict[Any, Any] = {Session: SessionState, Offered: Offer, bytes: Base64Bytes}


def _derived(owner: type, name: str) -> RpcMethod:
    function = getattr(owner, name)
    parameters = list(inspect.signature(function).parameters.values())[1:]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    async def run(request: Request, given: Params) -> Any:
        arguments = defaults | {key: getattr(given, key) for key in given.model_fields_set}
        for key in ("session_id", "id_or_name"):  # The call has it as its target.
            arguments.pop(key, None)
        if "permissions" in arguments:
            del arguments["tools"]
            hooks = {hook: arguments.pop(hook) for hook in _HOOKS}
            arguments["hooks"] = request.connection.hooks(**hooks)
        result = await dispatch(request.call, **arguments)
        if isinstance(result, OpenSession):
            return SessionState.of(result)
        if isinstance(result, bytes):
            return base64.b64encode(result).decode()
        if name == "submit":
            return Submitted(turn_id=result)
        return Offer.of(result) if isinstance(result, Offered) else result

    result = Submitted if name == "submit" else get_type_hints(function)["return"]
    summary = (inspect.getdoc(function) or "").partition("\n")[0]  # The rest is about Python.
    params = params_of(function, OfSession if owner is Session else Params)
    return RpcMethod(run, params, _RESULTS.get(result, result), summary)


def _written(run: Run) -> RpcMethod:
    hints = get_type_hints(run)
    return RpcMethod(run, hints["given"], hints["return"], inspect.getdoc(run) or "")


async def get_session(request: Request, given: OfSession) -> SessionState:
    """A session's choices, and whether it is live. Answers during a turn."""
    state: SessionState = await dispatch(request.call, view=SessionState.of)
    return state


async def has_live_session(request: Request, given: OfSession) -> bool:
    """Whether a process is running and holds the session. Answers during a turn."""
    return bool(await dispatch(request.call))


async def snapshot(request: Request, given: OfSession) -> Snapshot:
    """The record, to keep elsewhere and give to restore_session. The session may be closed."""
    record: Snapshot = await dispatch(request.call)
    return record


async def close(request: Request, given: Close) -> None:
    """End the process and close the session, after the earlier prompts. The record stays."""
    await dispatch(request.call, interrupt=given.interrupt)


async def follow(request: Request, given: Follow) -> list[LogEntry]:
    """The log's next entries, or none after `wait` seconds. Ask again with the last `seq`."""
    follower: Follower = await dispatch(request.call, after=given.after)
    lines = await follower.saved()
    if not lines:
        with request.connection.until_leaving(), anyio.move_on_after(given.wait):
            lines = await anext(follower, [])
    return [json.loads(line) for _, line in lines]


_WRITTEN: tuple[Run, ...] = (get_session, has_live_session, snapshot, close, follow)
RPC_METHODS: dict[str, RpcMethod] = {
    name: _derived(owner, name)
    for owner in (Bridge, Session)
    for name, member in vars(owner).items()
    if inspect.iscoroutinefunction(member) and not name.startswith("_")
} | {run.__name__: _written(run) for run in _WRITTEN}
