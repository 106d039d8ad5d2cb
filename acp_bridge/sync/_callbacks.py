"""The user's blocking functions, turned into the async ones that the bridge expects."""

from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial, wraps
from typing import Any

import anyio

from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Launch
from acp_bridge._util.jobs import Job, maybe_await
from acp_bridge.sync._loop import Loop

_CALLBACKS = ("permissions", "on_change", "on_elicitation")


def adapted(loop: Loop, value: Any, name: str = "") -> Any:
    """One argument, for the async API. What is not valid is left for that to refuse."""
    if name in _CALLBACKS and callable(value):
        return partial(_call_back, loop, value)
    if name == "tools" and isinstance(value, Sequence) and all(map(callable, value)):
        return [_tool(loop, function) for function in value]
    if name == "providers" and isinstance(value, Sequence) and not isinstance(value, str):
        return [adapted(loop, provider) for provider in value]
    if isinstance(value, Provider) and value.around_process:
        around = partial(_around_process, loop, value.around_process)
        return value.model_copy(update={"around_process": around})
    return value


def _tool(loop: Loop, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function, updated=())
    async def call(**arguments: Any) -> object:
        return await maybe_await(await loop.in_thread(partial(function, **arguments)))

    return call


async def _call_back(loop: Loop, callback: Callable[[Any], object], argument: object) -> object:
    return await maybe_await(await loop.in_thread(callback, argument))


@asynccontextmanager
async def _around_process(
    loop: Loop, around: Callable[[Launch], Any], launch: Launch
) -> AsyncIterator[Launch]:
    manager = await loop.in_thread(around, launch)
    if not isinstance(manager, AbstractAsyncContextManager):
        manager = _held_by_a_thread(loop, manager)
    async with manager as final:
        yield final


@asynccontextmanager
async def _held_by_a_thread(
    loop: Loop, manager: AbstractContextManager[Launch]
) -> AsyncIterator[Launch]:
    """One thread enters and leaves, as locks and database connections require.

    It leaves even if the start was given up while it was entering.
    """
    entered: list[Launch] = []
    ready = anyio.Event()
    ended: Future[None] = Future()

    def hold() -> None:
        with manager as launch:
            entered.append(launch)
            loop.send(ready.set)
            ended.result()

    async def run() -> None:
        try:
            await loop.in_thread(hold)
        finally:
            ready.set()

    holder = Job(run).start(loop.tasks)
    try:
        await ready.wait()
        if entered:
            try:
                yield entered[0]
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)
        await holder.result()
    finally:
        ended.cancel()
        holder.cancel()
