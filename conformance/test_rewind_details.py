"""The harder ways back on claude, codex and gemini. They are slow, and so all `unpinned`."""

import io
import zipfile

import pytest
from anyio.to_thread import run_sync

from acp_bridge.events import HistoryHandedOver
from acp_bridge.testing._trial import read_until
from conformance.real import cancelled_turn, files_holding, models_of, session_on
from conformance.test_real_moves import host
from conformance.test_real_rewind import results_seen
from fake_providers.stubs import Shell, SubAgent, Text

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(400), pytest.mark.unpinned]


async def run_command(rig, session, number):
    """Its result is in no prompt, call or answer. Gemini 0.47 refuses a command that has `$(`."""
    rig.stub.script(Shell(f"printf RESULT-%s%s {number * 11} {number * 11}"))
    async with session.stream(f"Run command {number}.") as turn:
        assert not [event async for event in turn if isinstance(event, HistoryHandedOver)]
    assert last_request(rig).count("RESULT-1111") <= 1
    return turn.result.turn_id


def last_request(rig):
    return rig.stub.turns[-1].text


async def test_old_marks_hold_in_each_copy_on_the_chosen_model_at_one_turns_cost(cli):
    (earlier, _), (later, ran) = models_of(cli)
    # Without a gateway, claude's cost is what its own running total has gained.
    with cli.rig(gateway="off" if cli.name == "claude" else "auto") as rig:
        async with session_on(rig, model=earlier, permissions="all") as session:
            ids = [await run_command(rig, session, number) for number in (1, 2)]
            await session.set_model(later)
            if cli.name == "claude":
                await session.suspend()  # It writes down its running cost.
            ids += [await run_command(rig, session, number) for number in (3, 4, 5)]
            # Codex compacts a conversation when its model changes.
            kept = [number for number in results_seen(rig) if number <= 3]
            assert kept == ([3] if cli.name == "codex" else [1, 2, 3])
            cost = (await session.history())[-1].result.usage.cost
            assert cost or cli.name != "claude"
            await session.rewind(ids[3])
            await session.rewind(ids[2])
            sixth = await run_command(rig, session, 6)
            assert results_seen(rig) == [*kept, 6]
            assert (await session.history())[-1].result.usage.cost == pytest.approx(cost)
            await run_command(rig, session, 7)
            await session.rewind(sixth)
            await run_command(rig, session, 8)
            assert results_seen(rig) == [*kept, 6, 8]
            await session.rewind(ids[0])
            await run_command(rig, session, 9)
            assert results_seen(rig) == ([9] if cli.name == "codex" else [1, 9])
            assert [n for n in range(10) if f"Run command {n}." in last_request(rig)] == [1, 9]
            assert rig.stub.turns[-1].model.startswith(ran)


async def test_a_fork_goes_back_to_a_turn_of_its_own_and_to_an_inherited_one(cli):
    with cli.rig() as rig:
        async with host(rig) as bridge:
            source = await bridge.create_session(cli.name, cwd=rig.cwd, permissions="all")
            first = await run_command(rig, source, 1)
            await run_command(rig, source, 2)
            fork = await source.fork(permissions="all")
            await run_command(rig, source, 3)
            own = await run_command(rig, fork, 4)
            await run_command(rig, fork, 5)
            await fork.rewind(own)
            await run_command(rig, fork, 6)
            assert results_seen(rig) == [1, 2, 4, 6]
            await fork.rewind(first)
            await run_command(rig, fork, 7)
            assert results_seen(rig) == [1, 7]
            await bridge.delete_session(fork.id, purge=True)
            assert files_holding("Run command 4.", rig.home) == []
            await run_command(rig, source, 8)
            assert results_seen(rig) == [1, 2, 3, 8]
            await bridge.delete_session(source.id, purge=True)
        assert files_holding("Run command", rig.home) == []


async def test_a_fork_outlives_the_purge_of_its_source(current_cli):
    with current_cli.rig() as rig:
        async with host(rig) as bridge:
            source = await bridge.create_session(current_cli.name, cwd=rig.cwd, permissions="all")
            await run_command(rig, source, 1)
            fork = await source.fork(permissions="all")
            await run_command(rig, source, 2)
            await bridge.delete_session(source.id, purge=True)
            assert files_holding("Run command 2.", rig.home) == []
            await run_command(rig, fork, 3)
            await fork.suspend()
            second = await fork.fork(permissions="all")
            await bridge.delete_session(fork.id, purge=True)
            await second.suspend()
            await run_command(rig, second, 4)
            assert results_seen(rig) == [1, 3, 4]
            await bridge.delete_session(second.id, purge=True)
        assert files_holding("Run command", rig.home) == []


async def test_either_side_of_a_cancelled_turn_and_a_steered_one(cli):
    async def steer(request):
        return not steers or await session.steer("Mind the badger.")

    steers = cli.name != "gemini" and cli.id != "claude-0.63"
    with cli.rig() as rig:
        async with session_on(rig, permissions=steer) as session:
            rig.stub.script(Shell("touch made; printf RESULT-%s%s 11 11"))
            steered = await session.prompt("Run it.")
            results = results_seen(rig)
            cancelled = await cancelled_turn(rig, session)
            await session.prompt("Remember the heron.")
            as_it_was = [words in last_request(rig) for words in ("Take your time.", "interrupted")]
            await session.rewind(cancelled.turn_id)
            await session.prompt("Go on.")
            text = last_request(rig)
            assert [words in text for words in ("Take your time.", "interrupted")] == as_it_was
            assert "heron" not in text
            await session.rewind(steered.turn_id)
            await session.prompt("Go on.")
            text = last_request(rig)
            assert (results_seen(rig), "badger" in text) == (results, steers)
            assert "Take your time." not in text


async def test_an_archive_has_no_undone_sub_agent_and_goes_back_in_another_home(cli):
    with cli.rig() as a, cli.rig() as b:
        async with host(a) as on_a, host(b) as on_b:
            session = await on_a.create_session(cli.name, cwd=a.cwd, permissions="all")
            first, ids = await run_command(a, session, 1), []
            for animal in ("walrus", "heron"):
                a.stub.script(SubAgent(f"Find the {animal}."), Text(f"A {animal}."), Text("Done."))
                ids.append((await session.prompt("Get help.")).turn_id)
            await session.rewind(ids[0])
            archive = await session.export()
            with zipfile.ZipFile(io.BytesIO(archive)) as files:
                texts = [files.read(name) for name in files.namelist() if name.endswith(".jsonl")]
                assert not [name for name in files.namelist() if b"heron" in files.read(name)]
            assert len(texts) == (1 if cli.name == "gemini" else 2)  # Gemini's log names none.
            moved = await on_b.import_session(archive, cwd=b.cwd, permissions="all")
            for rig, each in ((a, session), (b, moved)):
                await run_command(rig, each, 2)
                assert results_seen(rig) == [1, 2]
                assert "walrus" in last_request(rig)
            await moved.rewind(first)
            await run_command(b, moved, 3)
            assert results_seen(b) == [1, 3]
            await on_a.delete_session(session.id, purge=True)
            await on_b.delete_session(moved.id, purge=True)
        for text in ("Run command", "walrus", "heron"):
            assert files_holding(text, a.home.parent, b.home.parent) == []  # and the caches


@pytest.mark.postgres
async def test_a_session_goes_back_on_another_host(current_cli, postgres_url):
    with current_cli.rig() as a, current_cli.rig() as b:
        async with host(a, postgres_url) as on_a, host(b, postgres_url) as on_b:
            session = await on_a.create_session(current_cli.name, cwd=a.cwd, permissions="all")
            ids = [await run_command(a, session, number) for number in (1, 2, 3)]
            await session.close()
            session = await on_b.open_session(session.id, cwd=b.cwd, permissions="all")
            await session.rewind(ids[1])
            await run_command(b, session, 4)
            assert results_seen(b) == [1, 2, 4]
            await session.rewind(ids[0])
            await session.close()
            session = await on_a.open_session(session.id, cwd=a.cwd, permissions="all")
            await run_command(a, session, 5)
            assert results_seen(a) == [1, 5]


async def test_a_side_question_during_a_command_leaves_nothing(cli):
    with cli.rig() as rig:
        async with session_on(rig, permissions="all") as session:
            await run_command(rig, session, 1)
            rig.stub.script(Shell("touch started; sleep 100"))
            async with session.stream("Paint the fence.") as turn:
                assert await read_until(turn, (rig.cwd / "started").exists)
                await session.ask("Where is the heron?")
                assert (results_seen(rig), "Paint the fence." in last_request(rig)) == ([1], True)
                assert await run_sync(files_holding, "heron?", rig.home) == []


@pytest.mark.parametrize("version", ["gemini-0.72", "gemini-0.47"])
async def test_gemini_goes_back_past_a_trimmed_output_and_a_load(find_cli, version):
    with find_cli(version).rig() as rig:
        async with session_on(rig, model="gemini-2.5-pro", permissions="all") as session:
            rig.stub.script(
                Shell("seq 150000 | paste -sd ',,,,,,,,,,,,,,,,,,,\\n' | head -c 700000")
            )
            prompts, ids = (
                ["The first.", "The second.", "The third.", "The fourth.", "The 5th."],
                [],
            )
            for prompt in prompts:
                ids.append((await session.prompt(prompt)).turn_id)
                if prompt == "The third.":
                    assert "tool_output_masked" in last_request(rig)
                    await session.rewind(ids[-2])
                    await session.start()
                    ids[-1] = (await session.prompt(prompt)).turn_id
            for kept in (4, 3, 1):
                await session.rewind(ids[kept - 1])
                await session.prompt("And now?")
                counts = [last_request(rig).count(prompt) for prompt in prompts]
                assert counts == [1] * kept + [0] * (5 - kept)
