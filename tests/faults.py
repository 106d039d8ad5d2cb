"""What the tests of faults and limits share."""

import json

from fake_providers import Fake
from tests.support import provider_for


async def chosen_session(bridge, fake, cwd, *, permissions=None, **provider):
    """A session whose model is not the fake's default, so that losing the choice shows."""
    return await bridge.create_session(
        provider_for(fake, **provider), cwd=cwd, model="fake-large", permissions=permissions
    )


async def lookalike_session(bridge, cwd, name, *, env=None, **choices):
    """The look-alike for a name such as "gemini" or "gemini-0.47", and a session on it."""
    base, _, version = name.partition("-")
    fake = Fake(cwd.parent / name, f"fake-{base}", f"{version}.0" if version else None)
    provider = provider_for(fake, env=env)
    return fake, await bridge.create_session(provider, cwd=cwd, **choices)


async def assert_recovers(session, fake):
    """With the fault gone, the next turn is whole, alone, and on the chosen model."""
    fake.script()
    result = await session.prompt("again")
    assert (result.text, result.stop_reason) == ("fake-large heard: again", "end_turn")
    assert fake.turns[-1].model == "fake-large"


def line(**message):
    """A message for a `raw` step."""
    return json.dumps({"jsonrpc": "2.0", **message}) + "\n"


def chunk(text, kind="agent_message_chunk", **more):
    update = {"sessionUpdate": kind, **more, "content": {"type": "text", "text": text}}
    return line(method="session/update", params={"sessionId": "${session}", "update": update})


async def streamed(session, prompt="hi"):
    """A turn's events, without the fake's own closing usage, and its result."""
    async with session.stream(prompt) as turn:
        events = [event async for event in turn if event.kind != "context_usage"]
    return events, turn.result
