"""`prompt` and `submit`: getting a turn to the host that has its session.

Each takes two places in the queue. The first finds out where the turn will run, and saves a
submitted one. The second is the turn's own, and is given up if the turn goes elsewhere.
A turn goes to another host as a submitted one, which holds it to its caller's policy.
"""

from functools import partial
from typing import Any

import anyio

from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Content
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result
from acp_bridge._model.values import check_id
from acp_bridge._providers.modes import unasking
from acp_bridge._runner.output import Sink
from acp_bridge._service.call import Call, IfSlow, InDoubt, Work
from acp_bridge._session.follow import Follower
from acp_bridge._session.log.lines import read_entry
from acp_bridge._session.log.submitted import SubmittedTurn, turn_id_for
from acp_bridge._session.policy import Cap, cap_of
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.record import Ended
from acp_bridge._session.scheduler import Kind, Request
from acp_bridge._session.state import OpenSession, closed_error
from acp_bridge._session.turn import run_turn
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge.entries import Question, QuestionEnded, TurnEnded, TurnStarted
from acp_bridge.events import Notice


async def prompt(
    call: Call, content: Content, commands: bool, budget: Budget | None, output: object
) -> Result:
    call.check_open()
    checked = Prompt.checked(content, commands=commands, budget=budget, output=output)

    async def run(session: OpenSession) -> Result:
        return await run_turn(session, checked, call.caller.sink(session.record.id))

    if not call.caller.is_http:
        request = call.place(run)
        await request.wait()
        return request.outcome(checked.never_sent)
    while True:
        try:
            return await _run_here_or_elsewhere(call, checked, run)
        except LiveElsewhere as error:
            # Another replica may have taken the session while the turn waited here.
            if error.prompt_sent:
                raise


async def submit(
    call: Call,
    content: Content,
    key: str | None,
    commands: bool,
    budget: Budget | None,
    output: object,
) -> str:
    checked = Prompt.checked(content, commands=commands, budget=budget, output=output)
    return await _submit(call, checked, None if key is None else check_id(key, "key"), None)


async def submit_for_other_host(
    call: Call, prompt: dict[str, Any], key: str | None, caller: dict[str, Any]
) -> str:
    return await _submit(call, Prompt.from_json(prompt), key, caller)


def cap_for_holder(call: Call, session: OpenSession) -> dict[str, Any]:
    """The caller's rights, as JSON for the host that has the session."""
    record = session.record
    has_mode = unasking(record.snapshot.config_options, record.provider, None)
    unstated: Cap = "write" if has_mode else "read"
    return {"cap": cap_of(session.policy or unstated), "is_http": call.caller.is_http}


def cap_from_caller(call: Call, session: OpenSession, caller: dict[str, Any] | None) -> Cap:
    """The most that a call may be granted. `caller` is None for one made in this host."""
    if caller is None:
        return "all"
    # An HTTP client's policy is the one in the row, which the holder has the latest word on.
    from_clients = session.record.access.permissions if caller["is_http"] else None
    if from_clients:
        return "all" if call.sessions.server.exists else from_clients
    cap: Cap = caller["cap"]
    return cap


async def _submit(
    call: Call, prompt: Prompt, key: str | None, caller: dict[str, Any] | None
) -> str:
    accepted: list[SubmittedTurn] = []

    async def accept(session: OpenSession) -> str:
        session_id = session.record.id
        named = prompt if key is None else prompt._replace(id=turn_id_for(session_id, key))

        async def here() -> str:
            cap = cap_from_caller(call, session, caller)
            turn = SubmittedTurn(named, cap, request, session.log)
            if await session.turns.accept(turn, key):
                accepted.append(turn)
            return named.id

        rights = caller or cap_for_holder(call, session)
        sent = {"prompt": named.to_json(), "key": key, "caller": rights}
        # A `cancel` that went past would find the place that this turn has yet to give up.
        return await call.at_holder(session_id, here, sent, IfSlow.STAY)

    async def run(session: OpenSession) -> Result:
        turn = accepted[0]
        output = prompt.output and prompt.output.as_data()
        return await run_turn(session, turn.prompt._replace(output=output), turn)

    def give_up_unless_accepted(accepting: object) -> None:
        if not accepted:
            request.cancel()

    must_wait = call.sessions.scheduler.submit_must_wait(call.queue_key)
    if must_wait and caller:
        # Its sender keeps its own queue waiting for the answer, which so must wait for no turn.
        message = f"Session {call.key} is about to be closed or replaced. Try again after that."
        raise BridgeError("session_busy", message, retryable=True)
    accepting = call.place(accept, Kind.READ if must_wait else None)
    request = call.place(run, Kind.TURN, detached=True)
    accepting.on_end(give_up_unless_accepted)
    return await accepting.result()


async def _run_here_or_elsewhere(call: Call, prompt: Prompt, run: Work[Result]) -> Result:
    """An HTTP client's prompt, which the replica that has the session takes as a submitted turn."""
    taken: list[tuple[OpenSession, int]] = []

    async def pass_on(session: OpenSession) -> None:
        record = session.record

        async def here() -> bool:
            await record.refuse_if_live_elsewhere()
            return False

        if turn.done.is_set() or record.held or not await call.sessions.store.holder(record.id):
            return
        await session.log.refresh()
        log_length = session.log.length
        sent = {"prompt": prompt.to_json(), "key": None, "caller": cap_for_holder(call, session)}
        try:
            if await call.sent_as("submit").at_holder(record.id, here, sent, IfSlow.STAY):
                taken.append((session, log_length))
        except LiveElsewhere as error:  # It cannot be passed on, so `prompt` must not try again.
            raise BridgeError(error.kind, error.message, retryable=True) from None
        except BridgeError as error:
            if isinstance(error, InDoubt) or error.kind == "store_failed":
                raise _out_of_sight(error, prompt.id) from None
            raise
        except anyio.get_cancelled_exc_class():  # The session or the bridge is closing here.
            raise _out_of_sight(closed_error(record.id), prompt.id) from None

    def give_up_unless_here(passing: Request[None]) -> None:
        if taken or not passing.has_succeeded:
            turn.cancel()

    passing = call.place(pass_on, Kind.READ)
    turn = call.place(run)
    passing.on_end(give_up_unless_here)
    await passing.result()
    if taken:
        return await _watch_elsewhere(call, *taken[0], prompt.id)
    await turn.wait()
    return turn.outcome(prompt.never_sent)


async def _watch_elsewhere(call: Call, session: OpenSession, after: int, turn_id: str) -> Result:
    async def itself() -> OpenSession:
        return session

    sink = call.caller.sink(session.record.id)
    try:
        if type(sink) is not Sink:
            await _copy_events(Follower(itself, after), turn_id, sink)
        return await session.start_job(partial(session.turns.outcome, turn_id)).result()
    except BridgeError as error:
        is_unread = isinstance(error, Ended) or error.kind in ("store_failed", "session_not_found")
        if not error.prompt_sent and (is_unread or session.closing):
            raise _out_of_sight(error, turn_id) from None
        raise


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
    """This replica has lost sight of a turn that may be running, and so must not be retried."""
    message = f"{cause} The turn may be running on another replica. Ask for its result."
    error = BridgeError(cause.kind, message, data={"turn_id": turn_id})
    error.prompt_sent = True
    return error
