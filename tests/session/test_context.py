"""Calls run in the bridge's tasks, and nothing of one call reaches the next."""

import asyncio
from contextvars import ContextVar

import anyio
import pytest

from tests.support import both_backends, provider_for

pytestmark = both_backends
tenant = ContextVar("tenant", default=None)


async def test_a_callback_sees_its_own_callers_context_and_no_other(bridge, fake, cwd):
    seen = []

    def on_change(snapshot):
        seen.append(tenant.get())
        if snapshot.model == "fake-large":
            tenant.set("a callback's")

    session = await bridge.create_session(provider_for(fake), cwd=cwd, on_change=on_change)
    token = tenant.set("first")
    await session.set_model("fake-small")
    tenant.reset(token)
    await session.set_model("fake-large")
    await session.set_model("fake-small")
    assert seen == [None, "first", None, None]
    assert tenant.get() is None


async def test_leaving_a_finished_stream_cancels_no_later_turn(session):
    results = []

    async def prompt():
        results.append(await session.prompt("second"))

    async with anyio.create_task_group() as tasks, session.stream("first") as turn:
        async for _ in turn:
            pass
        tasks.start_soon(prompt)
        await anyio.lowlevel.checkpoint()
    assert [result.stop_reason for result in results] == ["end_turn"]


@pytest.fixture
def on_asyncio(anyio_backend):
    if anyio_backend != "asyncio":
        pytest.skip("only asyncio's tasks can be cancelled from outside")


async def test_cancelling_the_task_that_a_callback_ran_in_ends_no_later_call(
    on_asyncio, bridge, session, fake, cwd
):
    tasks = []
    await bridge.create_session(
        provider_for(fake), cwd=cwd, on_change=lambda _: tasks.append(asyncio.current_task())
    )
    tasks[-1].cancel()
    assert (await session.prompt("hi")).stop_reason == "end_turn"
