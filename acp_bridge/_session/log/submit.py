"""Handing a turn over to the session, and coming back for its result."""

from typing import TYPE_CHECKING

from acp_bridge._model.content import as_text
from acp_bridge._model.types import Result
from acp_bridge._providers.modes import unasking
from acp_bridge._session.log.submitted import SubmittedTurn, turn_id_for
from acp_bridge._session.policy import Cap, cap_of
from acp_bridge._session.prompt import Prompt, run_turn
from acp_bridge._session.scheduler import Kind
from acp_bridge._session.state import OpenSession

if TYPE_CHECKING:
    from acp_bridge._api.session import Target
    from acp_bridge._service.manager import Manager


async def submit(
    manager: "Manager", target: "Target", prompt: Prompt, key: str | None, cap: Cap = "all"
) -> str:
    """Two requests, so that the turn has its place in line while it is being saved."""
    accepted: list[SubmittedTurn] = []

    async def accept(session: OpenSession) -> str:
        turn_id = prompt.id if key is None else turn_id_for(session.record.id, key)

        async def here() -> str:
            turn = SubmittedTurn(turn_id, as_text(prompt.blocks), cap, request, session.log)
            if await session.turns.accept(turn):
                accepted.append(turn)
            return turn_id

        record = session.record
        has_mode = unasking(record.snapshot.config_options, record.provider, None)
        unstated: Cap = "write" if has_mode else "read"
        policy = cap_of(session.callbacks.permissions or unstated) if cap == "all" else cap
        params = {"prompt": prompt._replace(id=turn_id).to_json(), "cap": policy}
        return await session.at_holder("submit", params, here, has_text=True)

    async def run(session: OpenSession) -> Result:
        turn, output = accepted[0], prompt.output and prompt.output.as_data()
        return await run_turn(session, prompt._replace(id=turn.id, output=output), turn)

    accepting = manager.submit(target, Kind.STATUS, accept)
    request = manager.submit(target, Kind.TURN, run, detached=True)
    accepting.on_end(lambda _: None if accepted else request.cancel())
    return await accepting.result()
