"""`prompt` and `submit`: getting a turn to the host that has its session.

Each takes two places in the queue. The first is a status request, which finds out where the turn
will run and saves it. The second is the turn's own, and is given up if the turn goes elsewhere.
A turn goes to another host as a submitted one, which holds it to its caller's policy.
"""

from functools import partial
from typing import Any

from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Content
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result
from acp_bridge._model.values import check_id
from acp_bridge._providers.modes import unasking
from acp_bridge._runner.output import Sink
from acp_bridge._service.call import Call, InDoubt, WrongQueue
from acp_bridge._session.follow import Follower
from acp_bridge._session.log.lines import read_entry
from acp_bridge._session.log.submitted import SubmittedTurn, turn_id_for
from acp_bridge._session.policy import Cap, cap_of
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.record import Ended
from acp_bridge._session.scheduler import Kind, Request
from acp_bridge._session.state import OpenSession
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

    while True:
        scheduler = call.sessions.scheduler
        routing = None
        if call.caller.is_http:
            routing = scheduler.submit(Kind.STATUS, lambda: _route(call, checked), call.queue_key)
        request = call.place(run)
        if routing:
            routing.on_end(partial(_give_up_unless_here, request))
            elsewhere = await routing.result()
            if elsewhere:
                return await _watch_elsewhere(call, *elsewhere, checked.id)
        await request.wait()
        # Another replica may have taken the session while the turn waited here.
        error = request.error
        if not (routing and isinstance(error, LiveElsewhere) and not error.prompt_sent):
            return request.outcome(checked.never_sent)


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
        return "all" if call.sessions.server.run_request else from_clients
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
        return await call.at_holder(session_id, here, sent, lets_pass=False)

    async def run(session: OpenSession) -> Result:
        turn = accepted[0]
        output = prompt.output and prompt.output.as_data()
        return await run_turn(session, turn.prompt._replace(output=output), turn)

    def give_up_unless_accepted(accepting: object) -> None:
        if not accepted:
            request.cancel()

    accepting = call.place(accept)
    request = call.place(run, Kind.TURN, detached=True)
    accepting.on_end(give_up_unless_accepted)
    return await accepting.result()


async def _route(call: Call, prompt: Prompt) -> tuple[OpenSession, int] | None:
    """If another replica has taken the turn: the session, and the log's length before that."""
    try:
        session = await call.session()
    except (BridgeError, WrongQueue):  # Earlier calls may mend it. If not, the turn will say so.
        return None
    record = session.record
    if record.held or not await call.sessions.store.holder(record.id):
        return None

    async def here() -> bool:
        await record.refuse_if_live_elsewhere()
        return False

    await session.log.refresh()
    after = session.log.length
    sent = {"prompt": prompt.to_json(), "key": None, "caller": cap_for_holder(call, session)}
    try:
        as_submit = call.sent_as("submit")
        is_taken = await as_submit.at_holder(record.id, here, sent, lets_pass=False)
    except BridgeError as error:
        raise _out_of_sight(error, session, prompt.id) from None
    return (session, after) if is_taken else None


def _give_up_unless_here(turn: Request[Result], routing: Request[Any]) -> None:
    if routing.error or routing.outcome(lambda: True):
        turn.cancel()


async def _watch_elsewhere(call: Call, session: OpenSession, after: int, turn_id: str) -> Result:
    async def itself() -> OpenSession:
        return session

    sink = call.caller.sink(session.record.id)
    try:
        if type(sink) is not Sink:
            await _copy_events(Follower(itself, after), turn_id, sink)
        return await session.start_job(partial(session.turns.outcome, turn_id)).result()
    except BridgeError as error:
        raise _out_of_sight(error, session, turn_id) from None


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


def _out_of_sight(cause: BridgeError, session: OpenSession, turn_id: str) -> BridgeError:
    """If this replica has lost sight of the turn it may be running, and must not be retried."""
    is_unread = cause.kind in ("store_failed", "session_not_found")
    is_in_doubt = is_unread or isinstance(cause, InDoubt | Ended) or session.closing
    if cause.prompt_sent or not is_in_doubt:
        return cause
    message = f"{cause} The turn may be running on another replica. Ask for its result."
    error = BridgeError(cause.kind, message, data={"turn_id": turn_id})
    error.prompt_sent = True
    return error
