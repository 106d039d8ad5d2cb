"""A key is masked in the log whatever the agent sends between its pieces."""

import pytest

from acp_bridge import Bridge
from tests.support import provider_for, until_kind

pytestmark = pytest.mark.anyio

KEY = "sk-test-0123456789abcdefghij"
BETWEEN = {
    "context_usage": {"update": {"sessionUpdate": "usage_update", "used": 1, "size": 9}},
    "thought": {"think": "Hmm."},
    "tool_call": {"tool": "Read"},
}


@pytest.fixture
async def session(fake, cwd):
    async with Bridge(providers=[provider_for(fake, env={"API_KEY": KEY})]) as bridge:
        yield await bridge.create_session("fake", cwd=cwd, permissions="ask")


def said(entries, kind="text"):
    return "".join(entry.event.text for entry in entries if entry.event.kind == kind)


@pytest.mark.parametrize("kind", BETWEEN)
@pytest.mark.parametrize("cut", [2, 12])
async def test_an_event_between_the_pieces_of_a_key(session, fake, kind, cut):
    first, second, third = KEY[:cut], KEY[cut:20], KEY[20:]
    steps = [{"say": f"It is {first}"}, BETWEEN[kind], {"say": second}]
    fake.script({"steps": [*steps, BETWEEN[kind], {"say": f"{third}, yes"}]})
    result = await session.result(await session.submit("Tell."))
    entries = await until_kind(session.follow(), "turn_ended")
    assert said(entries).replace("\n", "") in {"It is [masked], yes", "It is sk[masked], yes"}
    assert result.text == (await session.transcript())[-1].text == "It is [masked], yes"
    assert [entry.event.kind for entry in entries].count(kind) >= 2


async def test_text_between_the_pieces_of_a_key_in_a_thought(session, fake):
    fake.script({"steps": [{"think": KEY[:12]}, {"say": "Hello."}, {"think": KEY[12:]}]})
    await session.submit("Think.")
    entries = await until_kind(session.follow(), "turn_ended")
    assert (said(entries, "thought"), said(entries)) == ("[masked]", "Hello.")


async def test_a_question_does_not_wait_behind_text_that_looks_like_a_key(session, fake):
    fake.script({"steps": [{"say": "sk-test"}, {"permission": "Edit", "kind": "edit"}]})
    turn_id = await session.submit("Edit.")
    question = (await until_kind(session.follow(), "question"))[-1].event
    await session.answer(question.question_id, False)
    result = await session.result(turn_id)
    assert said(await until_kind(session.follow(), "turn_ended")) == result.text
    assert result.text.startswith("sk-test")
