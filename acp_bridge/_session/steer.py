"""Adding a message to the turn that is running."""

from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result
from acp_bridge._session.policy import Cap, gives_more
from acp_bridge._session.read_only import check_options, check_policy
from acp_bridge._session.scheduler import Request
from acp_bridge._session.state import OpenSession


async def deliver(
    session: OpenSession, turn: Request[Result], blocks: list[Block], cap: Cap
) -> bool:
    """Wait until the turn's prompt is sent, and add the message. False if the turn ends first."""
    running = session.running
    turn.on_end(lambda turn: running.changed.wake())
    async with running.steering:
        while not turn.done.is_set():
            if running.sent:
                _check_rights(session, cap)
                return await running.sent.steering.send(blocks)
            await running.changed.wait()
    return False


def _check_rights(session: OpenSession, cap: Cap) -> None:
    """The message is acted on with the turn's rights, which must be no more than its sender's."""
    check_policy(session.policy)
    agent = session.runtime.live
    if agent and agent.choices:
        confined = bool(agent.process.plan.confined)
        check_options(agent.choices.options, agent.provider, agent.offered, confined=confined)
    if gives_more(session.runtime.permissions, cap):
        raise BridgeError(
            "forbidden",
            f'The running turn is another host\'s, and may do more than the policy "{cap}" that '
            "this message comes with. Submit a turn instead, or open the session with its policy.",
        )
