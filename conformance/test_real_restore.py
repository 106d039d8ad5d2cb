"""Snapshots that are restored in a bridge which has never seen their session."""

import pytest

from acp_bridge import Bridge
from conformance.real import ANSWER, session_on

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("name", ["claude", "codex"])
async def test_a_restored_fork_is_native_until_its_source_moves_on(find_cli, name):
    with find_cli(name).rig() as rig:

        async def seen_by_a_fork():
            async with Bridge(persist=False, providers=[rig.provider]) as elsewhere:
                fork = await elsewhere.restore_session(snapshot, fork=True, transcript=transcript)
                assert (await fork.prompt("What do you know?")).text == ANSWER
            words = ("walrus", "puffin", "earlier_conversation")
            return [word for word in words if word in rig.stub.turns[-1].text]

        async with session_on(rig) as source:
            await source.prompt("Both know the walrus.")
            snapshot, transcript = source.snapshot(), await source.transcript()
            assert await seen_by_a_fork() == ["walrus"]
            await source.prompt("Only the source knows the puffin.")
            assert await seen_by_a_fork() == ["walrus", "earlier_conversation"]


async def test_claudes_cost_survives_a_restore(find_cli):
    with find_cli("claude").rig() as rig:
        async with session_on(rig, model="sonnet") as session:
            await session.prompt("One.")
            second = await session.prompt("Two.")
        async with Bridge(persist=False, providers=[rig.provider]) as elsewhere:
            restored = await elsewhere.restore_session(session.snapshot().model_dump_json())
            third = await restored.prompt("Three.")
    assert third.usage.cost == pytest.approx(second.usage.cost) and third.usage.cost > 0
