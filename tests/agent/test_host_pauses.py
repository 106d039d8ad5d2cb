"""A host that is stopped, or whose loop is blocked, does not blame the provider for the time."""

import time

import anyio
import pytest

from acp_bridge import Bridge
from tests.support import both_backends, provider_for, until

pytestmark = both_backends


@pytest.mark.parametrize(
    ("on", "deadline"), [("session/prompt", "silence"), ("initialize", "start")]
)
@pytest.mark.slow
async def test_what_is_waiting_is_read_before_a_deadline_is_judged(fake, cwd, on, deadline):
    talk = [{"say": "here"}] if deadline == "silence" else []
    fake.script({"on": on, "steps": [{"touch": "began"}, {"wait": "go"}, *talk]})

    async def block_the_loop():
        await until(lambda: fake.reached("began"))
        fake.release("go")
        time.sleep(3.1)  # noqa: ASYNC251

    async with Bridge(providers=[provider_for(fake, timeouts={deadline: 3})]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(block_the_loop)
            assert (await session.prompt("hi")).stop_reason == "end_turn"
