"""Changes that succeed whole, or leave the record and the provider as they were."""

import anyio

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Change, Offered
from acp_bridge._runner.change import KEEP, RequestedChange
from acp_bridge._runner.session import AgentSession
from acp_bridge._session.policy import check_modes
from acp_bridge._session.scheduler import Kind, current_request, waits_for_itself
from acp_bridge._session.state import OpenSession
from acp_bridge._store.rows import Stored


async def configure(session: OpenSession, change: RequestedChange) -> Change:
    record, runtime = session.record, session.runtime
    if record.in_on_change:
        raise waits_for_itself()
    agent = runtime.live
    offered = agent.offered if agent else record.stored.offered

    def edit(stored: Stored) -> Stored:
        provider = record.owner_of(stored.record)
        return Stored(change.applied_to(stored.record, provider, offered), stored.offered)

    check_modes(change.options, record.provider, offered, session.policy)
    if agent:
        _check_against_offer(change, agent, record.snapshot.model)
    if not agent or current_request().kind is Kind.NESTED or session.scheduler.earlier_turn():
        await record.update(edit)
        return _report(session, applied=False)

    before = agent.offered
    try:
        now = await runtime.ready(edit)
        await record.update(lambda stored: Stored(edit(stored).record, now.offered))
    except BaseException:
        with anyio.CancelScope(shield=True):
            if runtime.live is agent:
                await agent.roll_back(before)
            else:
                runtime.end()
            await runtime.wait_for_ending()
        raise
    return _report(session, applied=True)


def _check_against_offer(
    change: RequestedChange, agent: AgentSession, saved_model: str | None
) -> None:
    planner, offered = agent.planner, agent.offered
    change = change.spelled_for(agent.provider)
    if isinstance(change.model, str):
        planner.model_step(change.model, offered)
    model = saved_model if change.model is KEEP else change.model
    # Another model may have other options; those are checked when it is set.
    if model is None or agent.profile.routing.offered_as(model, [offered.model or ""]):
        for config_id, value in change.options.items():
            if value is not None:
                planner.option_step(config_id, value, model, offered)


async def switch_provider(
    session: OpenSession, provider: Provider, change: RequestedChange, history: bool
) -> Change:
    record, runtime = session.record, session.runtime
    check_modes(change.options, provider, None, session.policy)
    await record.flush()
    live = runtime.live
    if not live:
        await record.refresh(lambda snapshot: record.provider)  # for the transcript's length
    messages, was = record.messages, record.snapshot
    had_history = was.has_history or not steps.is_unanswered(was)

    def edit(stored: Stored) -> Stored:
        switched = steps.switched(stored.record, provider, messages, history=history)
        return Stored(change.applied_to(switched, provider))

    if live:
        await runtime.replace(provider, edit)
    else:
        await record.update(edit, provider=provider)
        runtime.forget_offer()
    if history and had_history and messages <= was.history_start:
        runtime.warn(f"There is no transcript, so {provider.name} starts without the conversation.")
    return _report(session, applied=live is not None)


async def offered(session: OpenSession) -> Offered:
    """Starts the provider only if no offer was ever seen, and no turn is about to start it."""
    runtime, scheduler = session.runtime, session.scheduler
    if not runtime.offer and current_request().kind is Kind.NESTED:
        raise waits_for_itself()
    while not runtime.offer and (turn := scheduler.earlier_turn()):
        turn.on_end(lambda turn: runtime.started.wake())
        with scheduler.held_up():
            await runtime.started.wait()
    if not runtime.offer:
        try:
            with scheduler.held_up():  # A first start is slow, and nothing that passes needs it.
                await runtime.warm_up()
        except BridgeError:
            if not runtime.offer:  # with it, the caller can correct a bad choice
                raise
    return runtime.offer or Offered()


def _report(session: OpenSession, *, applied: bool) -> Change:
    snapshot = session.record.snapshot
    return Change(
        status="applied" if applied else "deferred",
        model=snapshot.model,
        config_options=snapshot.config_options,
    )
