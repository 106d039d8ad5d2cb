"""The methods. Each one's name, annotations and docstring are also its OpenRPC description."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from acp_bridge._bridge import Bridge
from acp_bridge._errors import BridgeError
from acp_bridge._server import params
from acp_bridge._server.line import Order
from acp_bridge._server.outbox import Outbox
from acp_bridge._server.params import Offer, SessionState
from acp_bridge._server.questions import Questions
from acp_bridge._server.sessions import Sessions
from acp_bridge._session.session import Session
from acp_bridge._store.record import Snapshot, read_record
from acp_bridge._types import Change, Message, Result

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(frozen=True)
class Call:
    """What a method works with."""

    bridge: Bridge
    sessions: Sessions
    questions: Questions
    outbox: Outbox
    request_id: Any = None

    def arguments(self, given: params.Params) -> dict[str, Any]:
        """Keyword arguments for the Python call. What the client left out stays out."""
        named = {name: getattr(given, name) for name in given.model_fields_set - {"session_id"}}
        return named | (self.questions.callbacks(given) if isinstance(given, params.Hooks) else {})


class Method(NamedTuple):
    run: Callable[..., Awaitable[Any]]
    params: type[params.Params]
    result: Any


METHODS: dict[str, Method] = {}


def method(run: Handler) -> Handler:
    hints = run.__annotations__
    METHODS[run.__name__] = Method(run, hints["given"], hints["return"])
    return run


@method
async def create_session(call: Call, given: params.Create) -> SessionState:
    """Save a new session. Starts nothing."""
    async with call.sessions.in_order(Order.CHANGE, given.name):
        return _state(call.sessions.add(await call.bridge.create_session(**call.arguments(given))))


@method
async def open_session(call: Call, given: params.Open) -> SessionState:
    """Open a stored or closed session. Starts nothing."""
    may_move = given.rebind or given.cwd is not None
    order = Order.AFTER_TURNS if may_move or given.provider else Order.CHANGE
    async with call.sessions.in_order(order, given.session_id):
        session = await call.bridge.open_session(given.session_id, **call.arguments(given))
        return _state(call.sessions.add(session))


@method
async def restore_session(call: Call, given: params.Restore) -> SessionState:
    """Bring back a snapshot. Starts nothing."""
    saved = read_record(given.snapshot, "The snapshot")
    order = Order.AFTER_TURNS if given.replace else Order.CHANGE
    name, claim = (None, given.name) if given.fork else (given.name or saved.name, None)
    async with call.sessions.in_order(order, saved.id, name, claim=claim):
        return _state(call.sessions.add(await call.bridge.restore_session(**call.arguments(given))))


@method
async def list_sessions(call: Call, given: params.Params) -> list[Snapshot]:
    """The stored sessions, oldest first."""
    await call.sessions.wait_for_changes()
    return await call.bridge.list_sessions()


@method
async def delete_session(call: Call, given: params.OfRecord) -> None:
    """Close a session after its earlier prompts, and forget its record and transcript."""
    async with call.sessions.in_order(Order.AFTER_TURNS, given.session_id):
        await call.bridge.delete_session(given.session_id)
        call.sessions.forget(given.session_id)


@method
async def get_session(call: Call, given: params.OfSession) -> SessionState:
    """A session's choices, and whether it is live. Answers during a turn."""
    async with call.sessions.using(given.session_id, Order.URGENT) as session:
        return _state(session)


@method
async def has_live_session(call: Call, given: params.OfSession) -> bool:
    """Whether a process is running and holds the session. Answers during a turn."""
    with _unless_closed():
        async with call.sessions.using(given.session_id, Order.URGENT) as session:
            return session.has_live_session
    return False


@method
async def memory_usage(call: Call, given: params.OfSession) -> int | None:
    """The resident bytes of the provider's process tree, or null if it is not live."""
    with _unless_closed():
        async with call.sessions.using(given.session_id, Order.URGENT) as session:
            return await session.memory_usage()
    return None


@method
async def snapshot(call: Call, given: params.OfSession) -> Snapshot:
    """The record, to keep elsewhere and give to restore_session."""
    async with call.sessions.using(given.session_id, Order.ALONGSIDE) as session:
        return session.snapshot()


@method
async def transcript(call: Call, given: params.OfSession) -> list[Message]:
    """The text of the turns that have ended."""
    async with call.sessions.using(given.session_id, Order.ALONGSIDE) as session:
        return await session.transcript()


@method
async def offered(call: Call, given: params.OfSession) -> Offer:
    """The provider's models and options. Starts it only if none were ever seen."""
    async with call.sessions.using(given.session_id, Order.ALONGSIDE) as session:
        offer = await session.offered()
        return Offer(options=offer.options, models=offer.models, model=offer.model)


@method
async def set_model(call: Call, given: params.SetModel) -> Change:
    """Choose the model. Null stops enforcing one."""
    async with call.sessions.using(given.session_id, Order.CHANGE) as session:
        return await session.set_model(given.model)


@method
async def set_config_option(call: Call, given: params.SetConfigOption) -> Change:
    """Choose an option, such as effort or mode. Null stops enforcing it."""
    async with call.sessions.using(given.session_id, Order.CHANGE) as session:
        return await session.set_config_option(given.config_id, given.value)


@method
async def configure(call: Call, given: params.Configure) -> Change:
    """Change the model and options together: all of them, or none."""
    async with call.sessions.using(given.session_id, Order.CHANGE) as session:
        return await session.configure(**call.arguments(given))


@method
async def switch_provider(call: Call, given: params.SwitchProvider) -> Change:
    """Go on with another provider, after the earlier prompts."""
    async with call.sessions.using(given.session_id, Order.AFTER_TURNS) as session:
        return await session.switch_provider(**call.arguments(given))


@method
async def prompt(call: Call, given: params.Prompt) -> Result:
    """Run one turn, after the earlier ones. Its events come first, as notifications."""
    content: Any = given.content
    async with (
        call.sessions.using(given.session_id, Order.ALONGSIDE) as session,
        session.stream(content) as turn,
        call.sessions.speaking(session),
    ):
        await call.outbox.forward(turn, session.id, call.request_id)
    return turn.result


@method
async def cancel(call: Call, given: params.OfSession) -> None:
    """End the running turn, if there is one. Queued turns still run."""
    async with call.sessions.using(given.session_id, Order.URGENT) as session:
        await session.cancel()


@method
async def start(call: Call, given: params.OfSession) -> None:
    """Start the provider and apply the choices now, so that the first prompt need not."""
    async with call.sessions.using(given.session_id, Order.AFTER_TURNS) as session:
        await session.start()


@method
async def suspend(call: Call, given: params.OfSession) -> None:
    """End the process, after the earlier prompts. The next prompt resumes."""
    async with call.sessions.using(given.session_id, Order.AFTER_TURNS) as session:
        await session.suspend()


@method
async def close(call: Call, given: params.Close) -> None:
    """End the process and close the session, after the earlier prompts. The record stays."""
    order = Order.URGENT if given.interrupt else Order.AFTER_TURNS
    with _unless_closed():
        async with call.sessions.using(given.session_id, order) as session:
            call.sessions.mark_closed(session)
            await session.close()


@method
async def fork(call: Call, given: params.Fork) -> SessionState:
    """A new session with this one's conversation and choices, after the earlier prompts."""
    async with call.sessions.using(given.session_id, Order.AFTER_TURNS, claim=given.name) as source:
        return _state(call.sessions.add(await source.fork(**call.arguments(given))))


@contextmanager
def _unless_closed() -> Iterator[None]:
    """For what a closed `Session` still answers in Python. The server keeps no closed one."""
    try:
        yield
    except BridgeError as error:
        if error.kind != "session_closed":
            raise


def _state(session: Session) -> SessionState:
    return SessionState(
        session_id=session.id,
        name=session.name,
        provider=session.provider,
        cwd=session.snapshot().cwd,
        model=session.model,
        config_options=session.config_options,
        has_live_session=session.has_live_session,
    )
