"""Changes that succeed whole, or leave the record and the provider as they were."""

import anyio

from acp_bridge._providers.identity import digest_of
from acp_bridge._providers.provider import Provider
from acp_bridge._session.choices import KEEP, Wish
from acp_bridge._session.connection import Connection
from acp_bridge._session.runner import Runner
from acp_bridge._store.tables import Stored
from acp_bridge._types import Change
from acp_bridge._values import FrozenDict


async def configure(runner: Runner, wish: Wish) -> Change:
    """The caller holds `runner.changes`."""
    keeper, connection = runner.keeper, runner.live
    offered = connection.offered if connection else keeper.stored.offered

    def propose(stored: Stored) -> Stored:
        provider = keeper.owner_of(stored.record)
        return stored._replace(record=wish.applied_to(stored.record, provider, offered))

    if not connection or runner.activity.busy:
        if connection:
            _check_against_offer(wish, connection, keeper.record.model)
        await keeper.update(propose)
        return _change(runner, applied=False)

    async with runner.activity.join():
        before = connection.offered
        try:
            _check_against_offer(wish, connection, keeper.record.model)
            now = await runner.ready(propose)
            await keeper.update(lambda stored: propose(stored)._replace(offered=now.offered))
        except BaseException:
            with anyio.CancelScope(shield=True):
                if runner.live is connection:
                    await connection.restore(before)
                else:
                    runner.end()
                await runner.wait_for_ending()
            raise
        return _change(runner, applied=True)


def _check_against_offer(wish: Wish, connection: Connection, saved_model: str | None) -> None:
    planner, offered = connection.planner, connection.offered
    wish = wish.spelled_for(connection.provider)
    if isinstance(wish.model, str):
        planner.model_step(wish.model, offered)
    model = saved_model if wish.model is KEEP else wish.model
    # Another model may have other options; those are checked when it is set.
    if model is None or planner.quirks.offered_as(model, [offered.model or ""]):
        for config_id, value in wish.options.items():
            if value is not None:
                planner.option_step(config_id, value, model, offered)


async def switch_provider(runner: Runner, provider: Provider, wish: Wish, history: bool) -> Change:
    """The caller holds `runner.activity` and `runner.changes`."""
    keeper = runner.keeper
    count = await runner.host.store.run(lambda tables: tables.count_messages(keeper.id))
    had_history = keeper.record.has_history or keeper.record.conversation != "new"
    left_behind = history and had_history and count <= keeper.record.history_start

    def propose(stored: Stored) -> Stored:
        record = stored.record._without_conversation()._with(
            provider=provider.name,
            owner=digest_of(provider),
            model=None,
            config_options=FrozenDict(),
            has_history=history and count > stored.record.history_start,
            history_start=stored.record.history_start if history else count,
        )
        return Stored(wish.applied_to(record, provider))

    if old := runner.live:
        new = await runner.connect(provider, propose)
        try:
            await new.bring_to(propose(keeper.stored).record)  # it was launched for this record
            await keeper.update(
                lambda stored: propose(stored)._replace(offered=new.offered), provider=provider
            )
        except BaseException:
            await new.process.stop()
            raise
        runner.connection = new
        await old.process.stop()
    else:
        await keeper.update(propose, provider=provider)
    runner.last_offered = None
    if left_behind:
        runner.report(
            f"There is no transcript, so {provider.name} starts without the conversation."
        )
    return _change(runner, applied=old is not None)


def _change(runner: Runner, *, applied: bool) -> Change:
    record = runner.keeper.record
    return Change(
        status="applied" if applied else "deferred",
        model=record.model,
        config_options=record.config_options,
    )
