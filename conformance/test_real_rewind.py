"""Going back, forking and purging on each real CLI, with its own conversation."""

import subprocess

import pytest

from acp_bridge import Bridge
from acp_bridge.events import HistoryHandedOver
from acp_bridge.testing._recipes import RECIPES
from conformance.real import cancelled_turn, files_holding
from conformance.versions import EVERY
from fake_providers.stubs import Shell, Text

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(400)]


@pytest.fixture(params=EVERY, ids=lambda cli: cli.id)
def cli(request, find_cli):
    return find_cli(request.param.id)


async def run_command(rig, session, number):
    """Its result is in no prompt, call or answer. Returns the turn's id."""
    rig.stub.script(
        Shell(f"printf RESULT-%s%s {number * 11} {number * 11}"), Text(f"Answer {number}.")
    )
    async with session.stream(f"Run command {number}.") as turn:
        assert not [event async for event in turn if isinstance(event, HistoryHandedOver)]
    return turn.result.turn_id


def results_seen(rig):
    return [n for n in range(1, 10) if f"RESULT-{n * 1111}" in rig.stub.turns[-1].text]


async def compact(rig, session, recipe):
    rig.stub.script(Text("Much more. " * 2000))
    await session.prompt("Tell me more.")
    rig.stub.script(Text("That is all.", input_tokens=recipe.full_context))
    await session.prompt("Tell me more.")
    await session.prompt(recipe.compact_command or "Tell me more.")
    assert any(request.is_compaction for request in rig.stub.requests)


async def test_a_rewind_passes_a_compaction_a_cancel_and_a_restart_and_a_purge_leaves_no_text(
    cli, tmp_path
):
    recipe = RECIPES[cli.name]
    with cli.rig(env=dict(recipe.compaction_env or {})) as rig:
        subprocess.run(["git", "init", "-q", rig.cwd], check=True)  # noqa: ASYNC221
        settings = {"state_dir": tmp_path / "state", "providers": [rig.provider]}
        async with Bridge(**settings) as bridge:
            session = await bridge.create_session(cli.name, cwd=rig.cwd, permissions="all")
            first = await run_command(rig, session, 1)
            cancelled = await cancelled_turn(rig, session)
            await run_command(rig, session, 2)
            await compact(rig, session, recipe)
            await session.rewind(cancelled.turn_id)
        async with Bridge(**settings) as bridge:
            session = await bridge.open_session(session.id, permissions="all")
            await run_command(rig, session, 3)
            assert results_seen(rig) == [1, 3]
            assert "Tell me more" not in rig.stub.turns[-1].text

            whole = await session.fork(permissions="all")
            await run_command(rig, whole, 4)
            assert results_seen(rig) == [1, 3, 4]
            early = await whole.fork(at=first, permissions="all")
            await session.ask("Is this a side question?")
            assert files_holding("Is this a side question?", rig.home) == []

            for ended in (session, whole):
                await bridge.delete_session(ended.id, purge=True)
            await run_command(rig, early, 5)
            assert results_seen(rig) == [1, 5]
            await bridge.delete_session(early.id, purge=True)
        for text in ("Run command", "RESULT-", "Answer 1.", "Take your time", "Much more."):
            assert files_holding(text, rig.home) == []


@pytest.mark.unpinned
async def test_after_a_move_a_resume_a_rewind_and_a_fork_work_in_the_new_directory(cli):
    async def works_in(session, folder, name):
        rig.stub.script(Shell(f"touch {name}"))
        result = await session.prompt("Make the file.")
        assert (folder / name).exists()
        return result.turn_id

    with cli.rig() as rig:
        folders = [rig.cwd / name for name in "abc"]
        for folder in folders:
            subprocess.run(["git", "init", "-q", folder], check=True)  # noqa: ASYNC221
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session(cli.name, cwd=folders[0], permissions="write")
            first = await works_in(session, folders[0], "first")
            await bridge.open_session(session.id, cwd=folders[1])
            await works_in(await session.fork(permissions="write"), folders[1], "forked")
            await works_in(session, folders[1], "resumed")
            await bridge.open_session(session.id, cwd=folders[2])
            await session.rewind(first)
            await works_in(session, folders[2], "rewound")


@pytest.mark.unpinned
async def test_a_turn_that_the_history_lacks_is_forgotten_and_the_last_is_kept_whole(cli):
    """A second session on the conversation stands for a host that was killed in a turn."""
    with cli.rig() as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session(cli.name, cwd=rig.cwd, permissions="all")
            last = await run_command(rig, session, 1)
            await session.suspend()
            if cli.id != "gemini-0.47":  # It resumes nothing.
                adopt = session.snapshot().provider_session_id
                other = await bridge.create_session(
                    cli.name, cwd=rig.cwd, permissions="all", adopt=adopt
                )
                await run_command(rig, other, 2)
                await other.close()
            await session.rewind(last)
            await run_command(rig, session, 3)
            assert results_seen(rig) == [1, 3]
            assert "Answer 1." in rig.stub.turns[-1].text
