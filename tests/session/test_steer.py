"""`steer`: a message joins the running turn, and never starts one."""

import anyio

from acp_bridge import Bridge
from acp_bridge.events import Text
from tests.support import both_backends, provider_for, raises

pytestmark = both_backends

STEERING = "_session/steering"


async def test_messages_reach_the_turn_and_the_transcript(session, fake):
    fake.script({"times": 1, "steps": [{"steered": 2}]})
    assert await session.steer("Too early.") is False
    assert not fake.starts
    async with session.stream("Go north.") as turn:
        assert await session.steer("/clear the road") is True
        assert await session.steer("Go west.") is True
        async for _ in turn:
            pass
    assert await session.steer("Too late.") is False
    assert turn.result.text == "fake-small heard: Go west."
    assert [each["text"] for each in fake.entries("steer")] == ["\u200b/clear the road", "Go west."]
    assert (len(fake.turns), len(fake.requests(STEERING))) == (1, 2)
    said = [message.text for message in await session.transcript()]
    assert said == ["Go north.", "/clear the road", "Go west.", turn.result.text]


async def test_it_waits_for_a_turn_that_is_starting_and_holds_up_no_other_call(session, fake):
    fake.script({"on": "initialize", "steps": [{"wait": "go"}]}, {"steps": [{"steered": 1}]})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.prompt, "Go north.")
        await anyio.wait_all_tasks_blocked()
        tasks.start_soon(session.steer, "Go west.")
        await anyio.wait_all_tasks_blocked()
        await session.set_model("fake-large")
        fake.release("go")
    assert (await session.transcript())[-1].text == "fake-large heard: Go west."


async def test_its_answer_is_read_from_behind_unread_events(session, fake):
    fake.script({"steps": [{"say": "x" * 100, "count": 3000}, {"steered": 1}]})
    async with session.stream("Talk.") as turn:
        assert await session.steer("Enough.")
        assert len([event async for event in turn if isinstance(event, Text)]) == 3000


async def test_a_callback_can_steer_and_one_before_the_prompt_cannot(bridge, cwd, fake):
    fake.script({"steps": [{"permission": "Delete it"}]})
    early = []

    async def refuse(request):
        return not await session.steer("Rename it instead.")

    async def on_change(snapshot):
        if snapshot.provider_session_id and not fake.turns:
            early.append(await session.steer("Too early."))

    session = await bridge.create_session("fake", cwd=cwd, permissions=refuse, on_change=on_change)
    result = await session.prompt("Tidy up.")
    assert (result.answer, early) == ("fake-small heard: Rename it instead.", [False])


async def test_an_agent_that_is_not_ready_is_asked_again(session, fake):
    idle = {"on": STEERING, "times": 1, "steps": [{"result": {"outcome": "promptRequired"}}]}
    fake.script(idle, {"steps": [{"do": "stall"}]})
    async with session.stream("Go north."):
        assert await session.steer("Go west.")
    assert len(fake.entries("steer")) == 1


async def test_a_message_that_misses_the_turn_joins_no_other(session, fake):
    late = {"on": STEERING, "steps": [{"touch": "go"}, {"delay": 0.2}]}
    fake.script(late, {"times": 1, "steps": [{"wait": "go"}]}, {"steps": [{"delay": 0.4}]})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.prompt, "First.")
        await anyio.wait_all_tasks_blocked()
        tasks.start_soon(session.prompt, "Second.")
        assert await session.steer("For the first.") is False
    assert not fake.entries("steer")
    assert len(await session.transcript()) == 4


async def test_an_agent_that_cannot_or_does_not_answer_keeps_its_turn(fake, cwd):
    async with Bridge(providers=[provider_for(fake, timeouts={"cancel": 0.2})]) as bridge:
        fake.script({"steps": [{"wait": "go"}]}, without=["steering"])
        session = await bridge.create_session("fake", cwd=cwd)
        async with session.stream("Go north.") as turn:
            with raises("unsupported", "during a turn"):
                await session.steer("Go west.")
            fake.release("go")
            async for _ in turn:
                pass
        assert turn.result.stop_reason == "end_turn"
        assert not fake.requests(STEERING)

        await session.suspend()
        fake.script(
            {"on": STEERING, "steps": [{"touch": "on"}, {"do": "hang"}]},
            {"steps": [{"wait": "on"}]},
        )
        async with session.stream("Go north.") as turn:
            assert await session.steer("Go west.") is False
        assert turn.result.stop_reason == "end_turn"
        assert not session.has_live_session  # or the message could still join the next turn
