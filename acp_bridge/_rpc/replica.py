"""A request for a session that is live in another host gets the answer that one host would give.

The holder carries it out, through its own method table and its own checks. Turns go by way of
`submit` instead, which any holder takes, and which holds them to the caller's policy.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from acp_bridge._api.session import Session
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import new_id
from acp_bridge._model.types import Result
from acp_bridge._rpc.connection import Call
from acp_bridge._rpc.params import SessionState
from acp_bridge._runner.output import Sink
from acp_bridge._service.mailbox import UNSERVED
from acp_bridge._service.manager import Manager
from acp_bridge._session.log.follow import Follower
from acp_bridge._session.log.lines import read_entry
from acp_bridge._session.log.submitted import turn_id_for
from acp_bridge._session.state import OpenSession
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge.entries import Question, QuestionEnded, TurnEnded, TurnStarted
from acp_bridge.events import Notice

FROM_THE_STORE = ("follow", "result", "snapshot", "transcript")
_FORWARDED_BY_THE_CORE = ("answer", "cancel", "steer", "submit")
_REMOVE_THE_ROW = ("delete_session", "import_session", "restore_session")  # and so any reply
_WITH_TEXT = ("ask", "export")


async def route(
    call: Call,
    session: OpenSession,
    method: str,
    named: dict[str, Any],
    run: Callable[[], Awaitable[Any]],
    on_placed: Callable[[], None],
) -> Any:
    """`on_placed` is called once the request has its place in the order, here or at the holder."""

    async def here() -> Any:
        await session.record.refuse_if_live_elsewhere()
        on_placed()
        return await run()

    if method == "prompt" or method in (*_FORWARDED_BY_THE_CORE, *_REMOVE_THE_ROW):
        try:
            return await here()
        except LiveElsewhere:
            public = Session(call.connection.manager, call.target(session.record.id))
        if method == "prompt":
            return await _prompt_elsewhere(call, session, public, named, on_placed)
        if method in _REMOVE_THE_ROW:
            on_placed()  # or a `cancel` behind it could not end the turn that it waits for
            await public.suspend()
        return await run()
    try:
        has_text = method in _WITH_TEXT
        return await session.at_holder(
            "rpc", [method, named], here, has_text=has_text, on_claimed=on_placed
        )
    except BridgeError as error:
        if error.data != UNSERVED:
            raise
    on_placed()
    return await run()  # the holder is no server


async def save(manager: Manager, method: str, named: dict[str, Any], result: Any) -> None:
    """Tell the other replicas what a request that has succeeded did to a session's hooks."""
    if method == "close":
        await manager.served.save_closed(named["session_id"])
    elif (
        isinstance(result, SessionState)
        and method != "get_session"
        and (session := manager.opened(result.session_id))
    ):
        hooks = named.get("permissions"), bool(named.get("on_elicitation"))
        await manager.served.save_opened(session, *hooks, is_new=method != "open_session")


async def _prompt_elsewhere(
    call: Call,
    session: OpenSession,
    public: Session,
    named: dict[str, Any],
    on_placed: Callable[[], None],
) -> Result:
    await session.log.refresh()
    after, sink, key = session.log.length, call.sink(session.record.id), new_id()
    turn_id = turn_id_for(session.record.id, key)
    try:
        await public.submit(key=key, **{k: v for k, v in named.items() if k != "session_id"})
        on_placed()
        if type(sink) is not Sink:
            await _copy_events(call.connection.manager.follow(session, after), turn_id, sink)
        return await public.result(turn_id)
    except BridgeError as error:
        if error.prompt_sent or not (error.kind == "store_failed" or session.closing):
            raise
        raise _out_of_sight(error, turn_id) from None


async def _copy_events(follower: Follower, turn_id: str, sink: Sink) -> None:
    try:
        async for lines in follower:
            entries = [read_entry(line) for _, line in lines]
            events = [entry.event for entry in entries if entry.turn_id == turn_id]
            for event in events:
                if not isinstance(event, TurnStarted | TurnEnded | Question | QuestionEnded):
                    sink.put(event)
            await sink.wait_for_reader()
            if any(isinstance(event, TurnEnded) for event in events):
                return
    except BridgeError as error:
        if error.kind != "limit_exceeded":
            raise
        text = "The turn's other events were dropped, because too many were waiting to be read."
        sink.put(Notice(severity="warning", text=text))


def _out_of_sight(cause: BridgeError, turn_id: str) -> BridgeError:
    """This replica has failed and the turn may not have, so the client must not simply retry."""
    message = f"{cause} The turn may be running on another replica. Ask for its result."
    error = BridgeError(cause.kind, message, data={"turn_id": turn_id})
    error.prompt_sent = True
    return error
