"""Each cell of the scheduler's table. The rules beside it are in test_order.py."""

import itertools

import anyio
import pytest

from acp_bridge._session.scheduler import Kind, Scheduler

pytestmark = pytest.mark.anyio

# A row for the later request, and a column for the earlier one that is still running.
KINDS = [Kind.TURN, Kind.BARRIER, Kind.CHANGE, Kind.READ, Kind.STATUS, Kind.NESTED]
WAITS = ["xxxxxx", "xxxxxx", ".xxxxx", ".xxxxx", ".xxxx.", "......"]


async def test_a_request_waits_for_these_and_for_no_other_sessions():
    found = []
    async with anyio.create_task_group() as tasks:
        scheduler = Scheduler(tasks, holds_slot=lambda keys: False, on_idle=lambda keys: None)
        for later, earlier in itertools.product(KINDS, repeat=2):
            gate = anyio.Event()
            requests = [
                scheduler.submit(kind, gate.wait, key)
                for kind, key in [(earlier, "s"), (later, "s"), (later, "other")]
            ]
            found.append([request.started for request in requests])
            gate.set()
            for request in requests:
                await request.result()
    assert found == [[True, cell == ".", True] for cell in "".join(WAITS)]
