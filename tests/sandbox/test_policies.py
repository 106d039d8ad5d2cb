"""Which sandbox each policy, mode and provider gets, and what happens where there is none."""

from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from acp_bridge import Provider, Sandbox, Traits
from tests.support import raises

pytestmark = pytest.mark.anyio

YOLO = {"mode": "yolo"}


async def can_write(run):
    return await run("echo >> new") == "[0]"


async def test_a_change_of_policy_holds_from_the_next_turn(backend, shell, home):
    async with shell() as run:
        for policy, writes in (("write", True), ("deny", False), ("all", True), ("read", False)):
            await run.bridge.open_session(run.session.id, permissions=policy)
            assert await can_write(run) == writes
            assert ("the-secret" in await run("cat ~/secret.txt")) == (policy == "all")
        await run.bridge.open_session(run.session.id, permissions="deny")
        await run("true")
    assert (home / ".shell-agent/log").read_text().count("initialize") == 4


async def test_a_narrower_policy_ends_the_commands_that_run_on(backend, shell):
    async with shell("write") as run:
        await run("true")
        await run.bridge.open_session(run.session.id, permissions="all")
        assert run.session.has_live_session
        await run.bridge.open_session(run.session.id, permissions="deny")
        assert not run.session.has_live_session


async def test_write_grants_nothing_to_a_running_turn_that_has_no_sandbox(
    no_backend, bridge, fake, cwd
):
    async def widen(request):
        await bridge.open_session(session.id, permissions="write")
        return False

    fake.script({"steps": [{"permission": "First"}, {"permission": "Second"}]})
    provider = Provider(name="fake", traits=Traits(state_paths=["~/.fake"]))
    session = await bridge.create_session(provider, cwd=cwd, permissions=widen)
    assert [call.title for call in (await session.prompt("Go.")).denied] == ["First", "Second"]


async def test_a_change_of_the_providers_sandbox_holds_too(backend, shell, shell_agent):
    async with shell(provider=shell_agent(sandbox=False)) as run:
        assert await can_write(run)
        await run.bridge.open_session(run.session.id, provider=shell_agent())
        assert not await can_write(run)


async def test_with_no_back_end_a_default_run_works_and_says_so_once(no_backend, shell):
    async with shell() as run:
        assert await run("true") == "[0]"
        [notice] = run.result.notices
        assert "without a sandbox" in notice.text
        assert run.session.sandbox is None
        await run.session.suspend()
        await run("true")
        assert run.result.notices == ()
        await run.bridge.open_session(run.session.id, permissions="write")
        with raises("unsupported", 'neither.*"ask" or "all"'):
            await run("true")


async def test_a_sandbox_that_was_asked_for_is_never_left_out(no_backend, shell, shell_agent):
    async with shell(provider=shell_agent(sandbox=Sandbox())) as run:
        with raises("unsupported", "cannot have one"):
            await run("true")


async def test_write_is_unsupported_in_the_home_and_for_an_unknown_agent(
    backend, shell, shell_agent, home
):
    for how in ({"cwd": home}, {"cwd": home.parent}, {"additional_dirs": [home]}):
        async with shell("write", **how) as run:
            with raises("unsupported", "your home"):
                await run("true")
    async with shell(provider=shell_agent(traits=None)) as run:
        assert (await run("true"), run.session.sandbox) == ("[0]", None)
        await run.bridge.open_session(run.session.id, permissions="write")
        with raises("unsupported", "state_paths"):
            await run("true")


async def test_write_grants_as_all_where_the_user_does_the_confining(backend, shell, shell_agent):
    def changing(change):
        @asynccontextmanager
        async def around(launch):
            yield replace(launch, **change(launch))

        return around

    wrapper = changing(lambda launch: {"command": ["/usr/bin/env", *launch.command]})
    key = changing(lambda launch: {"env": {**launch.env, "KEY": "a key"}})
    for fields, is_confined in (
        ({"sandbox": False}, False),
        ({"around_process": wrapper}, False),
        ({"around_process": wrapper, "sandbox": Sandbox()}, True),
        ({"around_process": key}, True),
    ):
        async with shell("write", provider=shell_agent(**fields)) as run:
            assert ("the-secret" not in await run("cat ~/secret.txt")) == is_confined
            assert bool(run.session.sandbox) == is_confined


async def test_a_fake_is_confined_only_when_asked(backend, shell):
    for sandbox in (None, Sandbox()):
        async with shell("write", provider=Provider(name="fake", sandbox=sandbox)) as run:
            assert await run("hi")
            assert bool(run.session.sandbox) == bool(sandbox)


@pytest.mark.parametrize("wrong", [True, "yes", {"read": "/one"}, {"writes": []}])
def test_a_mistyped_sandbox_is_refused(wrong):
    with raises("invalid_argument", "(?i)sandbox"):
        Provider(name="claude", sandbox=wrong)


async def test_a_mode_that_does_not_ask_means_write_if_no_policy_was_given(backend, shell):
    async with shell(config_options=YOLO) as run:
        assert await can_write(run)
        assert "the-secret" not in await run("cat ~/secret.txt")
        assert (await run.session.set_config_option("mode", "plan")).status == "applied"
        assert not await can_write(run)
        await run.session.set_config_option("mode", "yolo")
        assert await can_write(run)


async def test_with_no_back_end_such_a_mode_runs_as_before(no_backend, shell):
    async with shell(config_options=YOLO) as run:
        assert await can_write(run)


@pytest.mark.parametrize("policy", ["deny", "read"])
async def test_such_a_mode_is_forbidden_under_a_policy_that_only_reads(shell, shell_agent, policy):
    with raises("forbidden", "yolo"):
        async with shell(policy, config_options=YOLO):
            pass
    async with shell(provider=shell_agent(sandbox=False), config_options=YOLO) as run:
        await run("true")
        await run.bridge.open_session(run.session.id, permissions=policy)
        with raises("forbidden", "Clear the choice"):
            await run("true")
        await run.session.set_config_option("mode", "plan")
        with raises("forbidden", "yolo"):
            await run.session.set_config_option("mode", "yolo")
        assert run.session.config_options == {"mode": "plan"}
        assert await run("true") == "[0]"


@pytest.mark.parametrize("policy", [None, "deny", "write", "all"])
async def test_an_import_drops_such_a_mode_unless_it_may_write(backend, shell, shell_agent, policy):
    async with shell(config_options=YOLO) as run:
        await run("true")
        archive = await run.session.export()
        run.session = await run.bridge.import_session(
            archive, provider=shell_agent(), permissions=policy, replace=True
        )
        is_kept = policy in ("write", "all")
        assert run.session.config_options == (YOLO if is_kept else {})
        assert await can_write(run) == is_kept
    told = [event async for event in run.session.events() if "was dropped" in str(event)]
    assert len(told) == (0 if is_kept else 1)


async def test_a_spare_serves_the_folder_and_policy_of_the_last_start(
    backend, shell, shell_agent, cwd, home, tmp_path, monkeypatch, caplog
):
    async def took_a_spare(folder, policy, starts_so_far):
        with anyio.fail_after(30):  # A spare gives no sign of being ready but in its own log.
            while not (log.exists() and log.read_text().count("initialize") >= starts_so_far):  # noqa: ASYNC110
                await anyio.sleep(0.02)
        caplog.clear()
        run.session = await run.bridge.create_session("shell", cwd=folder, permissions=policy)
        assert await can_write(run) == (policy == "write")
        assert ((await run(f"ls {cwd}")).endswith("[0]")) == (folder == cwd)
        await run.session.close()
        return "took the spare" in caplog.text

    caplog.set_level("INFO", "acp_bridge")
    monkeypatch.chdir(cwd)
    (other := tmp_path / "other").mkdir()
    log, settings = (
        home / ".shell-agent/log",
        {"providers": [shell_agent()], "spares": {"shell": 1}},
    )
    async with shell(bridge=settings) as run:
        assert await took_a_spare(cwd, None, 1)
        assert not await took_a_spare(other, "write", 2)
        assert await took_a_spare(other, "write", 4)
