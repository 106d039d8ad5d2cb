"""The calls that the holder of a session carries out for other hosts, from their JSON."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from acp_bridge._api.session import Session
from acp_bridge._session.log.submit import submit
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.scheduler import Kind
from acp_bridge._session.state import OpenSession
from acp_bridge._session.steer import steer_turn

if TYPE_CHECKING:
    from acp_bridge._service.manager import Manager

Handler = Callable[["Manager", OpenSession, Any], Awaitable[Any]]


async def _submit(manager: "Manager", session: OpenSession, params: Any) -> str:
    return await submit(manager, session, Prompt.from_json(params["prompt"]), None, params["cap"])


async def _steer(manager: "Manager", session: OpenSession, blocks: Any) -> bool:
    steer = partial(steer_turn, blocks=blocks, called_back=False)
    return await (await manager.submit(session, Kind.STATUS, steer).result())()


HANDLERS: dict[str, Handler] = {
    "submit": _submit,
    "steer": _steer,
    "answer": lambda manager, session, params: Session(manager, session).answer(*params),
    "cancel": lambda manager, session, params: Session(manager, session).cancel(),
    "suspend": lambda manager, session, params: Session(manager, session).suspend(),
}
