"""A session moves between two homes and directories on each real CLI, tool results and all."""

import io
import zipfile
from contextlib import asynccontextmanager

import pytest

from acp_bridge import Bridge
from conformance.real import files_holding, models_of
from fake_providers.stubs import Shell

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(400)]


@asynccontextmanager
async def host(rig, url=None):
    async with Bridge(store=url, persist=bool(url), providers=[rig.provider]) as bridge:
        yield bridge


async def run_tool(rig, session, number):
    """The tool's result is in no prompt, call or answer: only the provider's own files have it."""
    rig.stub.script(Shell(f"echo RESULT-$(({number} * 1111))"))
    result = await session.prompt(f"Run tool {number}. The key is {rig.key}.")
    assert not result.notices
    return result


def results_seen(rig):
    return [n for n in range(1, 10) if f"RESULT-{n * 1111}" in rig.stub.turns[-1].text]


def far_directory(rig):
    """Its name is one that claude cuts short and hashes."""
    (path := rig.cwd / ("déjà 🦭 " + "x" * 200)).mkdir()
    return path


@pytest.mark.postgres
async def test_a_session_goes_from_a_to_b_and_back(current_cli, postgres_url):
    (model, ran), name = models_of(current_cli)[0], current_cli.name
    with current_cli.rig() as a, current_cli.rig() as b:
        async with host(a, postgres_url) as on_a, host(b, postgres_url) as on_b:
            session = await on_a.create_session(name, cwd=a.cwd, model=model, permissions="all")
            first = await run_tool(a, session, 1)
            await session.close()
            session = await on_b.open_session(session.id, cwd=far_directory(b), permissions="all")
            await session.start()
            assert files_holding(a.key, b.home) == []
            await run_tool(b, session, 2)
            assert results_seen(b) == [1, 2]
            await session.close()
            session = await on_a.open_session(session.id, cwd=a.cwd, permissions="all")
            last = await run_tool(a, session, 3)
            assert results_seen(a) == [1, 2, 3]
        assert all(turn.model.startswith(ran) for turn in a.stub.turns + b.stub.turns)
        assert last.usage.cost == (first.usage.cost and pytest.approx(first.usage.cost))
        assert not list(a.home.rglob("*.set-aside"))


@pytest.mark.postgres
async def test_a_codex_fork_moves_without_what_its_source_said_later(find_cli, postgres_url):
    cli = find_cli("codex")
    with cli.rig() as a, cli.rig() as b:
        async with host(a, postgres_url) as on_a, host(b, postgres_url) as on_b:
            source = await on_a.create_session(
                "codex", cwd=a.cwd, model="gpt-5.5", permissions="all"
            )
            await run_tool(a, source, 1)
            fork = await source.fork(permissions="all")
            await run_tool(a, source, 9)
            await run_tool(a, fork, 2)
            await fork.close()
            fork = await on_b.open_session(fork.id, cwd=b.cwd, permissions="all")
            await run_tool(b, fork, 3)
            assert (results_seen(b), b.stub.turns[-1].model) == ([1, 2, 3], "gpt-5.5")
            assert files_holding("RESULT-9999", b.home) == []
            await source.close()
            source = await on_b.open_session(source.id, cwd=b.cwd, permissions="all")
            await run_tool(b, source, 4)
            assert results_seen(b) == [1, 4, 9]
            await fork.close()
            fork = await on_a.open_session(fork.id, cwd=a.cwd, permissions="all")
            await run_tool(a, fork, 5)
            assert results_seen(a) == [1, 2, 3, 5]


async def test_an_archive_of_a_live_session_resumes_in_another_home(cli):
    if cli.id == "gemini-0.47":
        pytest.skip("It cannot resume, so its history always goes by the transcript.")
    with cli.rig() as a, cli.rig() as b:
        async with host(a) as on_a:
            session = await on_a.create_session(cli.name, cwd=a.cwd, permissions="all")
            await run_tool(a, session, 1)
            archive = await session.export()
        with zipfile.ZipFile(io.BytesIO(archive)) as file:
            assert not any(a.key.encode() in file.read(name) for name in file.namelist())
        async with host(b) as on_b:
            session = await on_b.import_session(archive, cwd=far_directory(b), permissions="all")
            await run_tool(b, session, 2)
        assert results_seen(b) == [1, 2]
