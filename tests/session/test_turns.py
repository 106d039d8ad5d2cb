"""Prompts: their order, their content, their events and their results."""

import anyio
import pytest

from acp_bridge import Image, Resource, Usage, events
from tests.support import both_backends, raises, until

pytestmark = both_backends
STALL = {"match": "stall", "steps": [{"say": "so far"}, {"do": "stall"}]}


async def test_prompts_run_in_the_order_they_were_made(session, fake):
    async def prompt(text, task_status):
        task_status.started()
        assert (await session.prompt(text)).text.endswith(text)

    async with anyio.create_task_group() as tasks:
        for number in range(8):
            await tasks.start(prompt, str(number))
    assert [turn.text for turn in fake.turns] == list("01234567")
    assert len(fake.starts) == 1


async def test_cancel_ends_the_running_turn_and_not_the_queued_one(session, fake):
    fake.script(STALL)
    async with anyio.create_task_group() as tasks, session.stream("stall") as turn:
        await anext(turn)
        tasks.start_soon(session.prompt, "queued")
        await anyio.wait_all_tasks_blocked()
        await session.cancel()
    assert (turn.result.stop_reason, turn.result.text) == ("cancelled", "so far")
    assert [turn.text for turn in fake.turns] == ["stall", "queued"]
    await session.cancel()
    assert len(fake.requests("session/cancel")) == 1


async def test_cancel_during_the_start_sends_no_prompt(session, fake):
    fake.script({"on": "session/new", "times": 1, "steps": [{"touch": "here"}, {"do": "hang"}]})

    async def prompt():
        assert (await session.prompt("never")).stop_reason == "cancelled"

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(prompt)
        await until(lambda: fake.reached("here"))
        await session.cancel()
    await session.prompt("next")
    assert [turn.text for turn in fake.turns] == ["next"]


async def test_leaving_a_stream_early_cancels_and_drains_the_turn(session, fake):
    fake.script(STALL)
    async with session.stream("stall") as turn:
        async for _ in turn:
            with raises("session_busy", "still running"):
                turn.result  # noqa: B018
            break
    assert turn.result.stop_reason == "cancelled"
    assert (await session.prompt("next")).text == "fake-small heard: next"
    assert len(fake.starts) == 1


async def test_a_queued_prompt_whose_caller_gives_up_is_never_sent(session, fake):
    fake.script(STALL)
    async with session.stream("stall"), anyio.create_task_group() as tasks:
        tasks.start_soon(session.prompt, "abandoned")
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
    await session.prompt("next")
    assert "abandoned" not in str(fake.received)


async def test_waiting_for_ones_own_turn_is_busy_and_not_a_deadlock(session):
    async with session.stream("hi") as turn:
        for call in (session.prompt("x"), session.fork(), session.switch_provider("fake")):
            with raises("session_busy"):
                await call
        [event async for event in turn]
        await session.prompt("the turn is over")


async def test_suspend_waits_for_the_turn_and_close_does_not(session, fake):
    fake.script({"match": "slow", "steps": [{"wait": "go"}]}, STALL)
    async with anyio.create_task_group() as tasks, session.stream("slow") as turn:
        tasks.start_soon(session.suspend)
        await anyio.wait_all_tasks_blocked()
        fake.release("go")
        [event async for event in turn]
    assert (turn.result.stop_reason, session.has_live_session) == ("end_turn", False)

    async def queued():
        with raises("session_closed") as caught:
            await session.prompt("queued")
        assert not caught.value.prompt_sent

    async with anyio.create_task_group() as tasks:
        with raises("session_closed") as caught:
            async with session.stream("stall") as turn:
                await anext(turn)
                tasks.start_soon(queued)
                await anyio.wait_all_tasks_blocked()
                await session.close()
    assert (caught.value.partial.text, session.has_live_session) == ("so far", False)


async def test_events_are_typed_and_keep_what_is_unknown(session, fake):
    novel = {"sessionUpdate": "hologram", "depth": 3}
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "b"}}
    picture = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    notice = {"sessionUpdate": "notice", "severity": "warning", "title": "Low disk"}
    updates = [novel, chunk | {"mood": "calm"}, chunk | {"content": picture}, notice]
    fake.script({"steps": [{"think": "hm"}, {"plan": ["one"]}, {"say": "a"}, {"update": updates}]})
    async with session.stream("hi") as turn:
        thought, plan, a, unknown, b, attachment, warning, usage = [event async for event in turn]
    assert (type(thought), thought.text, plan.entries[0].content) == (events.Thought, "hm", "one")
    assert (type(a), b.model_extra) == (events.Text, {"mood": "calm"})
    assert (unknown, attachment.content) == (events.Unknown(name="hologram", data=novel), picture)
    assert (warning.text, usage.size) == ("Low disk", 200_000)
    assert (turn.result.text, turn.result.notices) == ("ab", (warning,))


async def test_tool_events_carry_the_merged_state_and_close_when_a_turn_fails(session, fake):
    tool = {"tool": "Build", "kind": "execute", "input": {"target": "all"}, "open": True}
    fake.script({"steps": [tool | {"updates": [{"title": "Building"}]}, {"crash": 2}]})
    seen = []
    with raises("provider_crashed") as caught:
        async with session.stream("hi") as turn:
            async for event in turn:
                seen.append(event)
    assert (seen[0].title, seen[-1].title, seen[-1].status) == ("Build", "Building", "failed")
    assert {(e.tool_kind, e.raw_input["target"]) for e in seen} == {("execute", "all")}
    assert (
        [call.status for call in caught.value.partial.tool_calls],
        caught.value.prompt_sent,
    ) == (["failed"], True)


async def test_usage_is_per_turn_and_what_is_not_said_is_none(session, fake):
    first, second = await session.prompt("one"), await session.prompt("two words")
    assert (first.usage.cost, second.usage.cost, second.usage.currency) == (0.25, 0.25, "USD")
    assert second.usage.total_tokens == second.usage.input_tokens + second.usage.output_tokens
    assert second.usage.context_used > first.usage.context_used
    fake.script({"steps": [{"result": {"stopReason": "end_turn"}}]})
    assert (await session.prompt("three")).usage == Usage(incomplete=True)


async def test_attachments_are_sent_as_blocks_and_only_named_in_the_transcript(session, fake):
    await session.prompt(
        [
            "look",
            Image(data=b"\x89PNG", mime_type="image/png"),
            Resource(uri="file:///a.txt", text="private"),
            {"type": "resource", "uri": "file:///b.bin", "data": "AAE="},
            Resource(uri="file:///c.md"),
        ]
    )
    assert fake.turns[0].prompt[1:] == [
        {"type": "image", "data": "iVBORw==", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "private"}},
        {"type": "resource", "resource": {"uri": "file:///b.bin", "blob": "AAE="}},
        {"type": "resource_link", "name": "c.md", "uri": "file:///c.md"},
    ]
    text = (await session.transcript())[0].text
    assert "[attached: file:///a.txt]" in text and "private" not in text


async def test_attachments_are_checked_against_capabilities(session, fake):
    fake.script(without=["image", "embeddedContext"])
    for part in (Image(data=b"x", mime_type="image/png"), Resource(uri="a", text="b")):
        with raises("unsupported") as caught:
            await session.prompt(["look", part])
        assert not caught.value.prompt_sent
    assert fake.turns == []


@pytest.mark.parametrize(
    "content", ["", " \n", [], None, b"bytes", [5], {"type": "image", "data": "not base64!"}]
)
async def test_a_bad_prompt_starts_nothing(session, fake, content):
    with raises("invalid_argument"):
        await session.prompt(content)
    assert fake.starts == []
