"""Going back on the real OpenCode, whose conversation is rows in a database."""

import json

import pytest

from acp_bridge import Bridge
from acp_bridge.events import HistoryHandedOver
from conformance.real import cancelled_turn, files_holding
from conformance.test_real_rewind import results_seen, run_command
from fake_providers.stubs import Shell, SubAgent, Text

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(400), pytest.mark.unpinned]


@pytest.fixture
def cli(find_cli):
    return find_cli("opencode")


def configured(**settings):
    return {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)}


async def handed_over(session):
    async with session.stream("Go on.") as turn:
        return any([isinstance(event, HistoryHandedOver) async for event in turn])


async def test_marks_hold_in_copies_and_in_its_own_fork_in_the_sandbox(cli, tmp_path):
    with cli.rig(home=tmp_path / "home") as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session("opencode", cwd=rig.cwd, permissions="write")
            first = await run_command(rig, session, 1)
            cancelled = await cancelled_turn(rig, session)
            second = await run_command(rig, session, 2)
            await session.set_model("endpoint/stub-b")
            await run_command(rig, session, 3)
            await session.rewind(second)
            await session.rewind(cancelled.turn_id)
            await run_command(rig, session, 4)
            assert (results_seen(rig), rig.stub.turns[-1].model) == ([1, 4], "stub-b")
            assert session.sandbox

            fork = await session.fork(permissions="write")
            own = await run_command(rig, fork, 5)
            await run_command(rig, fork, 6)
            await fork.rewind(own)
            await run_command(rig, fork, 7)
            assert results_seen(rig) == [1, 4, 5, 7]
            await fork.rewind(first)
            await run_command(rig, fork, 8)
            assert (results_seen(rig), rig.stub.turns[-1].model) == ([1, 8], "stub-b")

            await bridge.delete_session(fork.id, purge=True)
            assert files_holding("RESULT-5555", tmp_path / "home") == []
            await run_command(rig, session, 9)
            assert results_seen(rig) == [1, 4, 9]


async def test_a_sub_agent_is_copied_and_a_purge_spares_a_running_session(cli):
    with cli.rig() as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session("opencode", cwd=rig.cwd, permissions="all")
            long = Shell("yes walrus | head -n 30000")
            rig.stub.script(SubAgent("Count the walrus."), long, Text("One walrus."), Text())
            first = await session.prompt("Ask about the walrus.")
            await run_command(rig, session, 1)
            await session.rewind(first.turn_id)
            await run_command(rig, session, 2)
            assert results_seen(rig) == [2]
            assert "One walrus." in rig.stub.turns[-1].text

            other = await bridge.create_session("opencode", cwd=rig.cwd, permissions="all")
            await run_command(rig, other, 3)
            assert len(files_holding("walrus", rig.home)) >= 3
            await bridge.delete_session(session.id, purge=True)
            assert files_holding("walrus", rig.home) == []
            assert other.has_live_session
            await run_command(rig, other, 4)
            assert results_seen(rig) == [3, 4]


async def test_outputs_that_undone_turns_pruned_come_back(cli):
    with cli.rig(env=configured(compaction={"prune": True})) as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session("opencode", cwd=rig.cwd, permissions="all")
            first = await run_command(rig, session, 1)
            rig.stub.script(*(Shell(f"yes {str(n) * 40} | head -n 1100") for n in range(8)), Text())
            for _ in range(5):
                await session.prompt("Go on.")
            assert results_seen(rig) == []
            await session.rewind(first)
            await run_command(rig, session, 2)
            assert results_seen(rig) == [1, 2]


@pytest.mark.parametrize("gateway", ["auto", "off"])
async def test_the_turn_after_a_rewind_or_a_fork_counts_only_itself(cli, gateway):
    models = {"stub-a": {"cost": {"input": 10, "output": 100}}}
    env = configured(provider={"endpoint": {"models": models}})
    with cli.rig(env=env, gateway=gateway) as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session("opencode", cwd=rig.cwd)
            _, second, _ = [await session.prompt("Hello.") for _ in range(3)]
            await session.rewind(second.turn_id)
            rewound = await session.prompt("Hello.")
            forked = await (await session.fork()).prompt("Hello.")
    assert second.usage.cost
    for usage in (rewound.usage, forked.usage):
        assert (usage.input_tokens, usage.output_tokens) == (100, 7)
        assert usage.cost == pytest.approx(second.usage.cost)


@pytest.mark.postgres
async def test_elsewhere_a_rewound_session_goes_by_its_transcript(cli, postgres_url):
    with cli.rig() as a, cli.rig() as b:
        async with (
            Bridge(store=postgres_url, providers=[a.provider]) as on_a,
            Bridge(store=postgres_url, providers=[b.provider]) as on_b,
        ):
            session = await on_a.create_session("opencode", cwd=a.cwd, permissions="all")
            first = await run_command(a, session, 1)
            await run_command(a, session, 2)
            await session.rewind(first)
            async with Bridge(persist=False, providers=[b.provider]) as apart:
                imported = await apart.import_session(await session.export(), cwd=b.cwd)
                assert await handed_over(imported)
                assert "Answer 1." in b.stub.turns[-1].text
                assert "command 2" not in b.stub.turns[-1].text
            await session.close()
            session = await on_b.open_session(session.id, cwd=b.cwd)
            assert await handed_over(session)
            assert "Answer 1." in b.stub.turns[-1].text
            assert "command 2" not in b.stub.turns[-1].text
            await session.close()
            session = await on_a.open_session(session.id, cwd=a.cwd)
            assert await handed_over(session)
            assert "Answer 1." in a.stub.turns[-1].text
