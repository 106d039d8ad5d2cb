"""A request for a session that is live in another host gets the answer that one host would give.

The holder carries it out, through its own method table and its own checks. Turns go by way of
`submit` instead, which any holder takes, and which holds them to the caller's policy.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from acp_bridge._agent.output import Sink
from acp_bridge._errors import BridgeError
from acp_bridge._rpc.connection import Call
from acp_bridge._rpc.params import SessionState
from acp_bridge._session.hosts.mailbox import UNSERVED
from acp_bridge._session.log.lines import read_entry
from acp_bridge._session.manager import Manager
from acp_bridge._session.session import Session
from acp_bridge._session.state import OpenSession
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge._types import Result
from acp_bridge.entries import Question, QuestionEnded, TurnEnded, TurnStarted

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
        renamed = {"session_id" if k == "id_or_name" else k: v for k, v in named.items()}
        request = [method, renamed]
        has_text = method in _WITH_TEXT
        return await session.at_holder(
            "rpc", request, here, has_text=has_text, on_claimed=on_placed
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
    after, sink = session.log.length, call.sink(session.record.id)
    turn_id = await public.submit(**{k: v for k, v in named.items() if k != "session_id"})
    on_placed()
    if type(sink) is not Sink:
        async for lines in call.connection.manager.follow(session, after):
            entries = [read_entry(line) for _, line in lines]
            events = [entry.event for entry in entries if entry.turn_id == turn_id]
            for event in events:
                if not isinstance(event, TurnStarted | TurnEnded | Question | QuestionEnded):
                    sink.put(event)
            await sink.wait_for_reader()
            if events and events[-1].kind == "turn_ended":
                break
    return await public.result(turn_id)
