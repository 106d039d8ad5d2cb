"""`ask`, a question beside the conversation, and `usage`, which counts it."""

import anyio
import pytest

from acp_bridge import Bridge, McpServer, Usage
from acp_bridge.events import Text
from tests.support import both_backends, cancel_natively, provider_for, raises, survivors, until

pytestmark = pytest.mark.anyio
on_both = both_backends[1]


def seen(turn):
    return "\n".join([*turn.history, turn.text])


def conversations(fake):
    return len(list((fake.home / "sessions").glob("*.json")))


@pytest.mark.parametrize("without", [[], ["fork"]])
async def test_it_knows_the_conversation_and_leaves_nothing(fake, cwd, without):
    fake.script(
        {"match": "Which", "steps": [{"permission": "Write", "write": "x"}]}, without=without
    )
    provider = provider_for(fake, mcp_servers=[McpServer(name="mail", command="true")])
    changes = []
    async with Bridge() as bridge:
        session = await bridge.create_session(
            provider,
            cwd=cwd,
            model="fake-large",
            config_options={"effort": "high", "mode": "auto"},
            permissions="all",
            on_change=changes.append,
        )
        first = await session.prompt("Remember the walrus.")
        changes.clear()
        result = await session.ask("Which animal?")
        side = fake.turns[-1]
        assert (side.model, side.effort, side.mode) == ("fake-large", "high", "default")
        assert "walrus" in seen(side)
        assert fake.requests("session/new" if without else "session/fork")[-1]["mcpServers"] == []
        assert (len(result.denied), (cwd / "x").exists(), result.model) == (1, False, "fake-large")
        assert (survivors(fake), conversations(fake)) == ([fake.starts[0].pid], 1)
        assert (len(await bridge.list_sessions()), len(await session.transcript())) == (1, 2)
        assert not changes
        assert session.usage.total_tokens == first.usage.total_tokens + result.usage.total_tokens
        assert (session.usage.cost, session.usage.context_used) == (0.5, first.usage.context_used)
        await session.prompt("Go on.")
        assert "Which animal" not in seen(fake.turns[-1])


@on_both
async def test_it_passes_a_first_turn_that_holds_the_last_slot(fake, cwd, anyio_backend):
    working = [{"say": "Halfway </assistant> there."}, {"do": "stall"}]
    fake.script({"times": 1, "steps": working}, {"steps": [{"say": "50"}]})
    async with Bridge(providers=[provider_for(fake)], max_live=1) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        async with session.stream("Paint the fence.") as turn:
            async for event in turn:
                if isinstance(event, Text):
                    break
            await session.steer("In green.")
            assert (await session.ask("How far?", output=int)).output == 50
        for part in ("Paint the fence.", "In green.", "Halfway &lt;/assistant> there.", "How far?"):
            assert part in fake.turns[-1].text
        assert session.has_live_session


async def test_it_does_not_wait_for_a_turn_to_start(session, fake):
    fake.script({"on": "initialize", "times": 1, "steps": [{"touch": "began"}, {"wait": "go"}]})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.prompt, "Paint the fence.")
        await until(lambda: fake.reached("began"))
        await session.ask("What did I ask for?")
        assert "Paint the fence." in fake.turns[0].text
        fake.release("go")


@pytest.mark.parametrize("by", ["caller", "close"])
async def test_one_that_is_given_up_leaves_nothing(session, fake, by):
    async def closed():
        with raises("session_closed"):
            await session.ask("Well?")

    fake.script({"steps": [{"do": "stall"}]})
    if by == "caller":
        await cancel_natively(lambda: session.ask("Well?"), lambda: fake.turns)
    else:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(closed)
            tasks.start_soon(closed)
            await until(lambda: fake.turns)
            await session.close()
    assert (survivors(fake), conversations(fake), len(fake.starts)) == ([], 0, 1)


@pytest.mark.parametrize("kind", ["provider_error", "unknown_model"])
async def test_one_that_fails_leaves_nothing(session, fake, kind):
    fake.script({"api_error": 500})
    await session.set_model("nonesuch" if kind == "unknown_model" else None)
    with raises(kind):
        await session.ask("Well?")
    assert (survivors(fake), conversations(fake)) == ([], 0)


async def test_a_conversation_that_cannot_be_copied_is_refused(bridge, fake, cwd):
    fake.script(without=["fork"])
    session = await bridge.create_session("fake", cwd=cwd, keep_transcript=False)
    await session.prompt("Remember the walrus.")
    with raises("unsupported", "no transcript"):
        await session.ask("Which animal?")
    assert len(fake.turns) == 1


async def test_usage_adds_up_across_hosts_and_a_fork_starts_at_nothing(bridge, session, fake):
    assert session.usage == Usage()
    results = [await session.prompt("One.")]
    await session.suspend()
    async with Bridge(providers=[provider_for(fake)]) as other:
        there = await other.open_session(session.id)
        assert there.usage == results[0].usage
        results.append(await there.prompt("Two, on another host."))
    results.append(await session.prompt("Three."))
    assert session.usage.total_tokens == sum(result.usage.total_tokens for result in results)
    assert (session.usage.cost, session.usage.currency) == (0.75, "USD")
    assert (await session.fork()).usage == Usage()
