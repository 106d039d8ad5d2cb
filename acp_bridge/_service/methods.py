"""The method table, and `dispatch`, by which every face runs a method.

A method of `Bridge` or `Session` is one row here. The row says all that the scheduler, the HTTP
guard and the other hosts need to know of it. JSON-RPC takes its parameters from the signature.
"""

from dataclasses import replace
from typing import Any

from acp_bridge._service import lifecycle, operations, turns
from acp_bridge._service.call import Call, Caller, Effect, Method, Where, WrongQueue
from acp_bridge._service.operations import in_place
from acp_bridge._service.other_hosts import NoServer, NotCarriedOut, PassedOn
from acp_bridge._service.sessions import Sessions, server_stopping
from acp_bridge._session import configure
from acp_bridge._session.read_only import read_only
from acp_bridge._session.scheduler import Kind
from acp_bridge._session.state import OpenSession

TURN, CHANGE, READ = Kind.TURN, Kind.CHANGE, Kind.READ
BARRIER, STATUS = Kind.BARRIER, Kind.STATUS
HERE, HOLDER, SERVER = Where.HERE, Where.HOLDER, Where.SERVER
STARTS, WAITS, UNBLOCKS = Effect.STARTS, Effect.WAITS, Effect.UNBLOCKS

METHODS: dict[str, Method] = {
    # Those of a bridge. One that moves or replaces a session is a barrier instead of a read.
    "create_session": Method(lifecycle.create_session, READ, HERE),
    "open_session": Method(lifecycle.open_session, READ, SERVER),
    "restore_session": Method(lifecycle.restore_session, READ, HERE),
    "import_session": Method(lifecycle.import_session, READ, HERE),
    "delete_session": Method(lifecycle.delete_session, BARRIER, HERE),
    "list_sessions": Method(lifecycle.list_sessions, READ, HERE),
    "provider_sessions": Method(lifecycle.provider_sessions, READ, HERE, STARTS),
    # Reading a session.
    "get_session": Method(in_place(operations.get_session), STATUS, SERVER),
    "has_live_session": Method(operations.has_live_session, STATUS, SERVER),
    "memory_usage": Method(operations.memory_usage, STATUS, SERVER),
    "snapshot": Method(lifecycle.snapshot, READ, HERE),
    "transcript": Method(in_place(operations.transcript), READ, HERE),
    "history": Method(operations.history, READ, HERE),
    "diff": Method(operations.diff, READ, SERVER, has_text=True),
    "offered": Method(in_place(configure.offered), READ, SERVER),
    "export": Method(in_place(operations.export), BARRIER, SERVER, has_text=True),
    # Changing it.
    "set_model": Method(operations.set_model, CHANGE, SERVER),
    "set_config_option": Method(operations.set_config_option, CHANGE, SERVER),
    "configure": Method(operations.configure, CHANGE, SERVER),
    "switch_provider": Method(operations.switch_provider, BARRIER, SERVER),
    "fork": Method(lifecycle.fork, BARRIER, SERVER),
    "rewind": Method(operations.rewind, BARRIER, HOLDER),
    "start": Method(in_place(operations.start), BARRIER, SERVER, STARTS),
    "suspend": Method(operations.suspend, BARRIER, HOLDER, repeatable=True),
    "close": Method(lifecycle.close, BARRIER, SERVER, UNBLOCKS),
    # Turns. `result`, `follow` and `answer` take their place only to open the session.
    "prompt": Method(turns.prompt, TURN, SERVER, STARTS, has_text=True),
    "submit": Method(
        turns.submit,
        STATUS,
        HOLDER,
        STARTS,
        repeatable=True,
        has_text=True,
        passed_on=turns.submit_for_other_host,
    ),
    "steer": Method(
        operations.steer, STATUS, HOLDER, has_text=True, passed_on=operations.steer_for_other_host
    ),
    "ask": Method(operations.ask, STATUS, SERVER, STARTS, has_text=True),
    "cancel": Method(operations.cancel, STATUS, HOLDER, UNBLOCKS),
    "answer": Method(operations.answer, STATUS, HOLDER, UNBLOCKS),
    "result": Method(operations.result, STATUS, HERE, WAITS),
    "follow": Method(operations.follow, STATUS, HERE, WAITS),
}


def call_to(
    sessions: Sessions,
    name: str,
    target: OpenSession | str = "",
    caller: Caller | None = None,
    queue_key: str | None = None,
) -> Call:
    """`queue_key` is for a face that has looked it up in the store."""
    known = sessions.queue_key(target) if isinstance(target, str) else target.queue_key
    return Call(sessions, name, METHODS[name], target, queue_key or known, caller or Caller())


async def dispatch(call: Call, /, **arguments: Any) -> Any:
    """Run a call here, or have the session's holder run it. It is queued before the first wait."""
    while True:
        try:
            return await call.method.run(call, **arguments)
        except WrongQueue as found:
            call = replace(call, queue_key=found.queue_key)


async def carry_out(sessions: Sessions, session: OpenSession, passed: PassedOn) -> Any:
    """Another host's call, to a session whose lease this one has."""
    method, server = METHODS[passed.method], sessions.server
    is_limited_here = passed.is_http and server.exists and not server.allows_writes
    read_only.set(passed.is_read_only or is_limited_here)
    if server.is_draining and method.effect is STARTS:
        if any(each.kind is TURN for each in sessions.scheduler.running(session.queue_key)):
            raise server_stopping()
        await dispatch(call_to(sessions, "suspend", session))
        raise NotCarriedOut
    if method.where is HOLDER:
        async with sessions.passed_on_arrivals:
            pass  # An earlier call that the server is still checking takes its place first.
        run = method.passed_on or method.run
        return await run(call_to(sessions, passed.method, session), **passed.arguments)
    if not server.run_request:
        raise NoServer
    return await server.run_request(passed.method, passed.arguments)
