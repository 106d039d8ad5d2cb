"""Adding a message to the turn that is running."""

from collections.abc import Awaitable, Callable
from functools import partial

from acp_bridge._model.content import Block
from acp_bridge._model.types import Result
from acp_bridge._session.read_only import check_options, check_policy
from acp_bridge._session.scheduler import Request
from acp_bridge._session.state import OpenSession
from acp_bridge._util.jobs import Job


async def steer_turn(
    session: OpenSession, blocks: list[Block], *, called_back: bool
) -> Callable[[], Awaitable[bool]]:
    """The work of a status request. Returns the wait for the answer, which holds no call up."""
    turn = session.scheduler.earlier_turn()
    if not turn:
        here = partial(_none_running, session)
        forward = partial(session.at_holder, "steer", blocks, here, has_text=True)
        return session.start_job(forward).result
    # Before its prompt is sent, a turn would be waiting for the callback that waits for it.
    if turn.started and (session.running.sent or not called_back):
        return Job(partial(_deliver, session, turn, blocks)).start(session.tasks).result
    return _not_delivered


async def _deliver(session: OpenSession, turn: Request[Result], blocks: list[Block]) -> bool:
    running = session.running
    turn.on_end(lambda turn: running.changed.wake())
    async with running.steering:
        while not turn.done.is_set():
            if running.sent:
                _check_rights(session)
                return await running.sent.steering.send(blocks)
            await running.changed.wait()
    return False


def _check_rights(session: OpenSession) -> None:
    """The message is acted on with the turn's rights, which may be more than its sender's."""
    check_policy(session.callbacks.permissions)
    if (agent := session.runtime.live) and agent.choices:
        confined = bool(agent.process.plan.confined)
        check_options(agent.choices.options, agent.provider, agent.offered, confined=confined)


async def _not_delivered() -> bool:
    return False


async def _none_running(session: OpenSession) -> bool:
    await session.record.refuse_if_live_elsewhere()
    return False
