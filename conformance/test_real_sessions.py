"""Conversations that outlive a host, a fork and a change of provider."""

import shutil

import anyio
import pytest

from acp_bridge import Bridge
from acp_bridge.events import HistoryHandedOver
from conformance.real import ANSWER, files_holding, models_of, session_on
from fake_providers.stubs import Text
from tests.support import raises

pytestmark = pytest.mark.anyio


async def was_handed_history(session, prompt):
    async with session.stream(prompt) as turn:
        handed = [event async for event in turn if isinstance(event, HistoryHandedOver)]
    assert turn.result.text == ANSWER
    return bool(handed)


async def test_a_new_host_brings_back_the_model_the_effort_and_the_conversation(cli):
    model, model_id = models_of(cli)[0]
    options = {} if cli.name == "gemini" else {"effort": "low"}
    with cli.rig() as rig:
        rig.stub.script(Text("It is on the ice."))
        async with Bridge(providers=[rig.provider]) as bridge:
            session = await bridge.create_session(
                cli.name, cwd=rig.cwd, name="zoo", model=model, config_options=options
            )
            await session.prompt("Where is the walrus?")
        shutil.rmtree(rig.provider.env["ACP_BRIDGE_CACHE_DIR"], ignore_errors=True)

        async with Bridge(providers=[rig.provider]) as bridge:
            handed = await was_handed_history(await bridge.open_session("zoo"), "And now?")
        assert handed == (cli.id == "gemini-0.47")
        sent = rig.stub.turns[-1]
        assert sent.model.startswith(model_id)
        assert sent.effort == options.get("effort")
        assert sent.text.count("Where is the walrus?") == sent.text.count("It is on the ice.") == 1


async def test_a_fork_and_its_source_go_their_own_ways(current_cli):
    (first, first_id), (second, second_id) = models_of(current_cli)
    with current_cli.rig() as rig:
        async with session_on(rig, model=first) as source:
            await source.prompt("Both know the walrus.")
            fork = await source.fork(model=second)
            await fork.prompt("Only the fork knows the narwhal.")
            await source.prompt("Only the source knows the puffin.")
            await fork.suspend()
            await fork.prompt("What do you know?")
            await source.prompt("What do you know?")
        *_, forks, sources = rig.stub.turns
        assert forks.model.startswith(second_id) and sources.model.startswith(first_id)
        animals = ("walrus", "narwhal", "puffin")
        assert [name for name in animals if name in forks.text] == ["walrus", "narwhal"]
        assert [name for name in animals if name in sources.text] == ["walrus", "puffin"]


async def test_the_conversation_follows_from_claude_to_codex(find_cli):
    with find_cli("claude").rig() as claude, find_cli("codex").rig() as codex:
        claude.stub.script(Text("It is on the ice."))
        async with session_on(claude, model="sonnet") as session:
            await session.prompt("Where is the walrus?")
            change = await session.switch_provider(codex.provider, model="gpt-5.5/high")
            assert change.status == "applied"
            assert await was_handed_history(session, "Are you sure?")
        [sent] = codex.stub.turns
        assert (sent.model, sent.effort, len(claude.stub.turns)) == ("gpt-5.5", "high", 1)
        assert "Where is the walrus?" in sent.text and "It is on the ice." in sent.text


async def test_two_geminis_started_at_once_in_one_directory_both_come_back(find_cli):
    with find_cli("gemini").rig() as rig:
        async with Bridge(persist=False) as bridge:
            sessions = {
                animal: await bridge.create_session(rig.provider, cwd=rig.cwd)
                for animal in ("walrus", "narwhal", "puffin")
            }
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(sessions["walrus"].start)
                tasks.start_soon(sessions["narwhal"].start)
            # However that race went, this start finds two sessions that were never prompted.
            await sessions.pop("puffin").prompt("hi")
            for animal, session in sessions.items():
                await session.prompt(f"Remember the {animal}.")
                await session.suspend()
            for animal, session in sessions.items():
                assert not await was_handed_history(session, "Which was it?")
                assert [name for name in sessions if name in rig.stub.turns[-1].text] == [animal]


async def test_a_deleted_conversation_is_lost_and_the_transcript_is_the_way_on(current_cli):
    folder = {"claude": ".claude/projects", "codex": ".codex", "gemini": ".gemini/tmp"}
    with current_cli.rig() as rig:
        async with session_on(rig) as session:
            await session.prompt("Remember the walrus.")
            await session.suspend()
            assert files_holding("walrus", rig.home / folder[current_cli.name])
            shutil.rmtree(rig.home / folder[current_cli.name])

            with raises("conversation_lost"):
                await session.prompt("Which was it?")
            assert len(rig.stub.turns) == 1

            await session.switch_provider(rig.provider)
            assert await was_handed_history(session, "Which was it?")
            assert "walrus" in rig.stub.turns[-1].text


async def test_a_providers_own_session_can_be_adopted(current_cli):
    model, model_id = models_of(current_cli)[1]
    with current_cli.rig() as rig:
        async with session_on(rig) as session:
            await session.prompt("Remember the walrus.")
            its_id = session.snapshot().provider_session_id
        async with session_on(rig, adopt=its_id, model=model) as session:
            assert not await was_handed_history(session, "Which was it?")
        assert rig.stub.turns[-1].model.startswith(model_id)
        assert "walrus" in rig.stub.turns[-1].text
