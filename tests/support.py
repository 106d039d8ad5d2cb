"""Helpers that several test modules share."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

import anyio
import psutil
import pytest

from acp_bridge import BridgeError, Provider, Timeouts

ROOT = Path(__file__).parents[1]
both_backends = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])]


def provider_for(fake, *, timeouts=None, env=None, **fields):
    """A provider that runs this `Fake`, and is quick to kill one that will not leave."""
    return Provider(
        **{"name": fake.profile, "base": fake.profile, "command": fake.command} | fields,
        env=fake.env | (env or {}),
        timeouts=Timeouts(**{"stop": 0.3} | (timeouts or {})),
    )


@contextmanager
def raises(kind, match=None):
    """`pytest.raises` for a `BridgeError` of one kind."""
    with pytest.raises(BridgeError, match=match) as caught:
        yield caught
    assert caught.value.kind == kind, caught.value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(fake):
    """The ids of the fake's processes, and of those it spawned, that are still running."""
    return [pid for pid in [*(s.pid for s in fake.starts), *fake.children] if is_running(pid)]


async def until(condition, seconds=20):
    """For what happens in another process, which has no event to wait on."""
    with anyio.fail_after(seconds):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.005)


async def cancel_by_scope(call, when):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await until(when)
        tasks.cancel_scope.cancel()


async def cancel_natively(call, when):
    task = asyncio.create_task(call())
    await until(when)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def until_kind(reader, kind):
    """The next entries of a log, up to one whose event is of this kind."""
    entries = []
    with anyio.fail_after(60):
        while not entries or entries[-1].event.kind != kind:
            entries.append(await anext(reader))
    return entries
