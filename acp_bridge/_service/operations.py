"""The methods of a session, other than those that start a turn or end the session.

Each checks its arguments and takes its place in the order before it first waits.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from anyio.to_thread import run_sync

from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Block, Content, to_blocks
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Change, Message, OptionValue, Result
from acp_bridge._model.values import check_id
from acp_bridge._providers.launch import secrets_of, usual_launch
from acp_bridge._runner.change import KEEP, Keep, Options, RequestedChange
from acp_bridge._runner.requests import check_form
from acp_bridge._service.call import Call, IfSlow
from acp_bridge._service.side_question import SideQuestion
from acp_bridge._service.turns import cap_for_holder, cap_from_caller
from acp_bridge._session import configure as changes
from acp_bridge._session.arguments import check_limit
from acp_bridge._session.follow import Follower
from acp_bridge._session.history import past_turn
from acp_bridge._session.log.questions import Answer
from acp_bridge._session.policy import Cap
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.rewind import rewind as go_back
from acp_bridge._session.scheduler import waits_for_itself
from acp_bridge._session.state import OpenSession
from acp_bridge._session.steer import deliver
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge._util.jobs import Job
from acp_bridge.entries import PastTurn, Rewound

T = TypeVar("T")


def in_place(work: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """A method that is all `work(session, **arguments)`, done in the call's place."""
    return lambda call, **arguments: call.run(partial(work, **arguments))


async def transcript(session: OpenSession) -> list[Message]:
    return (await session.record.transcript()).messages


async def history(call: Call, limit: int | None, after: str | None) -> list[PastTurn]:
    limit, after = check_limit(limit), None if after is None else check_id(after, "after")

    async def read(session: OpenSession) -> list[PastTurn]:
        if not session.record.in_on_change:  # Marking a lost turn would wait for the callback.
            await session.turns.end_lost()
        turns = await session.record.history(after, limit)
        return await run_sync(lambda: [past_turn(*turn) for turn in turns])

    return await call.run(read)


async def diff(call: Call, turn_id: str) -> str:
    turn_id = check_id(turn_id, "turn_id")

    async def read(session: OpenSession) -> str:
        text = await session.checkpoints.diff(turn_id)
        if not (call.caller.is_http or call.caller.is_replica):
            return text
        # The reply to another replica goes through the store, and all must give the same.
        agent, provider = session.runtime.live, session.record.provider
        secrets = agent.secrets if agent else secrets_of(provider, usual_launch(provider, "."))
        return secrets.mask(text)

    return await call.run(read)


async def rewind(call: Call, turn_id: str | None, files: bool, force: bool) -> Rewound:
    turn_id = None if turn_id is None else check_id(turn_id, "turn_id")
    if not (isinstance(files, bool) and isinstance(force, bool)):
        raise BridgeError("invalid_argument", "files and force must be True or False.")
    arguments: dict[str, Any] = {"turn_id": turn_id, "files": files, "force": force}

    async def here_or_there(session: OpenSession) -> Rewound:
        here = partial(go_back, session, **arguments)
        rewound = await call.at_holder(session.record.id, here, arguments, _if_slow(call))
        return Rewound.model_validate(rewound)

    return await call.run(here_or_there, blocks_submit=_may_wait_for_holder(call))


async def export(session: OpenSession) -> bytes:
    from acp_bridge._session.export import export  # zipfile is slow to import.

    return await export(session)


async def start(session: OpenSession) -> None:
    await session.runtime.warm_up()


async def get_session(session: OpenSession, view: Callable[[OpenSession], T]) -> T:
    return view(session)


async def has_live_session(call: Call) -> bool:
    async def is_live(session: OpenSession) -> bool:
        return session.runtime.live is not None

    return await _unless_closed(call, is_live) or False


async def memory_usage(call: Call) -> int | None:
    async def measure(session: OpenSession) -> int | None:
        agent = session.runtime.live
        return await agent.process.memory() if agent else None

    return await _unless_closed(call, measure)


async def set_model(call: Call, model: str | None) -> Change:
    return await configure(call, model, None)


async def set_config_option(call: Call, config_id: str, value: OptionValue | None) -> Change:
    call.check_open()
    return await configure(call, KEEP, {check_id(config_id, "An option's id"): value})


async def configure(call: Call, model: str | Keep | None, config_options: Options | None) -> Change:
    call.check_open()
    change = RequestedChange.checked(model, config_options)
    return await call.run(partial(changes.configure, change=change))


async def switch_provider(
    call: Call,
    provider: str | Provider,
    model: str | None,
    config_options: Options | None,
    history: bool,
) -> Change:
    switch = partial(
        changes.switch_provider,
        provider=call.sessions.providers.get(provider),
        change=RequestedChange.initial(model, config_options),
        history=history,
    )
    return await call.run(switch, resets_choices=True)


async def suspend(call: Call) -> None:
    async def suspend(session: OpenSession) -> None:
        async def here() -> None:
            await session.record.refuse_if_live_elsewhere()
            await session.runtime.stop()

        await call.at_holder(session.record.id, here, {}, _if_slow(call))

    await call.run(suspend, blocks_submit=_may_wait_for_holder(call))


def _if_slow(call: Call) -> IfSlow:
    """Python's next prompt is not passed on, so it must wait until the session is free."""
    return IfSlow.LEAVE if call.caller.is_http else IfSlow.LET_PASS


def _may_wait_for_holder(call: Call) -> bool:
    opened = call.sessions.opened(call.key)
    return not call.caller.is_http and not (opened and opened.record.held)


async def cancel(call: Call) -> None:
    scheduler = call.sessions.scheduler
    is_called_back = scheduler.is_called_back(call.queue_key)

    async def cancel(session: OpenSession) -> None:
        async def here() -> None:
            turn = scheduler.earlier_turn()
            # A turn that only waits here is not the oldest, if another host has the session.
            if not (turn and turn.started):
                await session.record.refuse_if_live_elsewhere()
            if turn:
                turn.cancel()
                if not is_called_back:  # A callback's turn is waiting for it.
                    await turn.done.wait()

        await call.at_holder(session.record.id, here, {})

    await call.run(cancel)


async def steer(call: Call, content: Content) -> bool:
    return await _steer(call, to_blocks(content), None)


async def steer_for_other_host(call: Call, blocks: list[Block], caller: dict[str, Any]) -> bool:
    return await _steer(call, blocks, caller)


async def _steer(call: Call, blocks: list[Block], caller: dict[str, Any] | None) -> bool:
    scheduler = call.sessions.scheduler
    is_called_back = scheduler.is_called_back(call.queue_key)

    async def begin(session: OpenSession) -> Job[bool] | bool:
        async def nothing_runs() -> bool:
            await session.record.refuse_if_live_elsewhere()
            return False

        turn = scheduler.earlier_turn()
        if not turn:
            sent = {"blocks": blocks, "caller": caller or cap_for_holder(call, session)}
            return await call.at_holder(session.record.id, nothing_runs, sent)
        # Before its prompt is sent, a turn would be waiting for the callback that waits for it.
        if not turn.started or (is_called_back and not session.running.sent):
            return False
        cap: Cap = cap_from_caller(call, session, caller)
        return Job(partial(deliver, session, turn, blocks, cap)).start(session.tasks)

    # The wait for the provider's answer is outside the call's place, so that it holds up no other.
    delivery = await call.run(begin)
    return await delivery.result() if isinstance(delivery, Job) else delivery


async def ask(call: Call, content: Content, budget: Budget | None, output: object) -> Result:
    prompt = Prompt.checked(content, commands=False, budget=budget, output=output)

    async def here() -> Result:
        question = await call.place(SideQuestion.of).result()
        return await question.ask(call.sessions, prompt, masked=call.caller.is_replica)

    try:
        return await here()
    except LiveElsewhere:
        if not call.caller.is_http:
            raise
    # It waits for the answer outside the queue, as it would here.
    session = await call.find()
    send = partial(call.at_server, session.record.id, here, IfSlow.STAY)
    return await session.start_job(send).result()


async def result(call: Call, turn_id: str) -> Result:
    session = await call.find()
    is_ours = check_id(turn_id, "turn_id") in session.turns
    if is_ours and session.scheduler.is_inside(session.queue_key):
        raise waits_for_itself()
    return await session.start_job(partial(session.turns.outcome, turn_id)).result()


async def follow(call: Call, after: int) -> Follower:
    follower = Follower(call.find, after)
    await follower.open()
    return follower


async def answer(call: Call, question_id: str, value: Answer) -> None:
    session = await call.find()
    check_id(question_id, "question_id")
    is_form = not isinstance(value, str | bool | None)

    async def here() -> None:
        if question_id not in session.questions:
            await session.record.refuse_if_live_elsewhere()
        session.questions.answer(question_id, value)

    sent = {"question_id": question_id, "value": check_form(value) if is_form else value}
    passed = call.sent_as("answer", has_text=is_form)
    send = partial(passed.at_holder, session.record.id, here, sent, IfSlow.STAY)
    await session.start_job(send).result()


async def _unless_closed(call: Call, work: Callable[[OpenSession], Awaitable[T]]) -> T | None:
    try:
        return await call.run(work)
    except BridgeError as error:
        if error.kind != "session_closed":
            raise
        return None
