"""Qwen's, kimi's and copilot's own conversations go back, fork and move, tool results and all."""

import io
import zipfile

import pytest
from anyio.to_thread import run_sync

from acp_bridge import Bridge
from acp_bridge.events import HistoryHandedOver, Notice
from conformance.real import cancelled_turn, files_holding
from fake_providers.stubs import Shell, SubAgent, Text

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(400)]


@pytest.fixture(params=["qwen", "kimi", "copilot"])
def cli(request, find_cli):
    return find_cli(request.param)


def host(rig, url=None):
    return Bridge(store=url, persist=bool(url), providers=[rig.provider])


async def run_command(rig, session, number, cwd=None):
    """Its result is in no prompt, call or answer: only the provider's own files have it."""
    rig.stub.script(Shell(f"echo RESULT-$(({number} * 1111)); touch ran-{number}"), Text("Done."))
    async with session.stream(f"Run command {number}. The key is {rig.key}.") as turn:
        assert not [event async for event in turn if isinstance(event, HistoryHandedOver | Notice)]
    assert ((cwd or rig.cwd) / f"ran-{number}").exists()
    return turn.result


def results_seen(rig):
    return [n for n in range(1, 10) if f"RESULT-{n * 1111}" in rig.stub.turns[-1].text]


def other_directory(rig):
    (path := rig.cwd.parent / ("Déjà 🦭 " + "x" * 50)).mkdir()
    return path


@pytest.mark.postgres
async def test_a_session_goes_from_a_to_b_and_is_rewound_on_a(cli, postgres_url):
    with cli.rig() as a, cli.rig() as b:
        async with host(a, postgres_url) as on_a, host(b, postgres_url) as on_b:
            session = await on_a.create_session(cli.name, cwd=a.cwd, permissions="write")
            first = await run_command(a, session, 1)
            await session.close()
            cwd = other_directory(b)
            session = await on_b.open_session(session.id, cwd=cwd, permissions="write")
            await session.start()
            assert files_holding(a.key, b.home) == []
            second = await run_command(b, session, 2, cwd)
            await run_command(b, session, 3, cwd)
            assert results_seen(b) == [1, 2, 3]
            await session.close()
            session = await on_a.open_session(session.id, cwd=a.cwd, permissions="write")
            await session.rewind(second.turn_id)
            last = await run_command(a, session, 4)
            assert results_seen(a) == [1, 2, 4]
        assert last.usage.input_tokens == first.usage.input_tokens
        assert not list(a.home.rglob("*.set-aside"))


@pytest.mark.unpinned
async def test_an_archive_made_right_after_a_turn_resumes_in_another_home(cli):
    with cli.rig() as a, cli.rig() as b:
        async with host(a) as on_a:
            session = await on_a.create_session(cli.name, cwd=a.cwd, permissions="all")
            first = await run_command(a, session, 1)
            a.stub.script(Text("The last word."))
            await session.prompt("Go on.")
            archive = await session.export()
        with zipfile.ZipFile(io.BytesIO(archive)) as file:
            assert not any(a.key.encode() in file.read(name) for name in file.namelist())
        async with host(b) as on_b:
            cwd = other_directory(b)
            session = await on_b.import_session(archive, cwd=cwd, permissions="all")
            await run_command(b, session, 2, cwd)
            assert results_seen(b) == [1, 2]
            assert str(cwd) in b.stub.turns[-1].text
            assert "The last word." in b.stub.turns[-1].text
            await session.rewind(first.turn_id)
            await run_command(b, session, 3, cwd)
            assert results_seen(b) == [1, 3]
            assert "The last word." not in b.stub.turns[-1].text


@pytest.mark.unpinned
async def test_a_session_follows_its_directory_there_and_back(cli):
    with cli.rig() as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session(cli.name, cwd=rig.cwd, permissions="write")
            await run_command(rig, session, 1)
            for number, cwd in ((2, other_directory(rig)), (3, rig.cwd)):
                await session.close()
                session = await bridge.open_session(session.id, cwd=cwd, permissions="write")
                await run_command(rig, session, number, cwd)
                assert str(cwd) in rig.stub.turns[-1].text
            assert results_seen(rig) == [1, 2, 3]


@pytest.mark.unpinned
async def test_a_fork_made_right_after_a_move_works_in_the_new_directory(cli):
    with cli.rig() as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session(cli.name, cwd=rig.cwd, permissions="write")
            await run_command(rig, session, 1)
            await session.close()
            cwd = other_directory(rig)
            session = await bridge.open_session(session.id, cwd=cwd, permissions="write")
            await run_command(rig, await session.fork(permissions="write"), 2, cwd)
            assert results_seen(rig) == [1, 2]


@pytest.mark.unpinned
async def test_rewinds_pass_sub_agents_cancels_and_models_and_a_purge_leaves_nothing(cli):
    with cli.rig() as rig:
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session(cli.name, cwd=rig.cwd, permissions="write")
            first = await run_command(rig, session, 1)
            long = Shell("yes walrus-$((6 * 7)) | head -50000")
            rig.stub.script(SubAgent("Judge."), long, Text("Ship walrus-42."), long, Text("Hold."))
            delegated = await session.prompt("Ask for a verdict.")
            cancelled = await cancelled_turn(rig, session)
            second = await run_command(rig, session, 2)
            await session.set_model("stub-b")
            await run_command(rig, session, 3)
            await session.rewind(second.turn_id)
            await session.rewind(cancelled.turn_id)
            result = await run_command(rig, session, 4)
            assert (results_seen(rig), rig.stub.turns[-1].model) == ([1, 4], "stub-b")
            assert result.usage.input_tokens == first.usage.input_tokens
            await run_command(rig, session, 5)
            fork = await session.fork(permissions="write")
            await fork.rewind(delegated.turn_id)
            await run_command(rig, fork, 6)
            assert results_seen(rig) == [1, 6]
            assert "Ship walrus-42." in rig.stub.turns[-1].text
            assert "Take your time." not in rig.stub.turns[-1].text
            await bridge.delete_session(fork.id, purge=True)
            await session.rewind(result.turn_id)
            await run_command(rig, session, 7)
            assert results_seen(rig) == [1, 4, 7]
            await bridge.delete_session(session.id, purge=True)
        for text in ("Run command", "RESULT-", "walrus-42", "Judge."):
            assert await run_sync(files_holding, text, rig.home) == []
