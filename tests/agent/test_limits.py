"""Up to a limit everything passes. Past it comes a clear error, and the session goes on."""

from contextlib import asynccontextmanager

import pytest

from acp_bridge import Bridge, Limits, Timeouts
from tests.faults import assert_recovers, chosen_session, line, streamed
from tests.support import ROOT, raises, survivors, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def limited(fake, cwd):
    @asynccontextmanager
    async def open_session(**limits):
        async with Bridge(limits=Limits(**limits), persist=False) as bridge:
            yield await chosen_session(bridge, fake, cwd, timeouts={"stop": 20})

    return open_session


@pytest.mark.slow
async def test_a_message_of_64_mib_passes_by_default(limited, fake):
    fake.script({"steps": [{"think": "x" * 1024, "repeat": 64 * 1024}]})
    async with limited() as session:
        events, result = await streamed(session)
    assert (len(events[0].text), result.text) == (64 * 2**20, "fake-large heard: hi")


@pytest.mark.parametrize(
    "step",
    [{"say": "x", "repeat": 5000}, {"say": "x", "repeat": 3_000_000}, {"raw": "x", "repeat": 5000}],
    ids=["within one read", "over many reads", "a line that never ends"],
)
async def test_a_message_over_the_limit_fails_its_turn(limited, fake, step):
    fake.script({"steps": [{"say": "before"}, step, {"do": "hang"}]})
    async with limited(message_bytes=4096) as session:
        with raises("limit_exceeded", r"4,096 bytes\. Raise Limits\.message_bytes") as caught:
            await session.prompt("hi")
        assert (caught.value.partial.text, survivors(fake)) == ("before", [])
        assert fake.entries("eof")  # it was let go in good order, not killed in mid-write
        await assert_recovers(session, fake)


async def test_a_message_over_the_limit_between_turns_is_a_notice(limited, fake):
    fake.script({"steps": [{"reply": {}}, {"say": "x", "repeat": 5000}]})
    async with limited(message_bytes=4096) as session:
        await session.prompt("hi")
        notice = await anext(session.events())
        assert (notice.severity, "Limits.message_bytes" in notice.text) == ("error", True)
        await assert_recovers(session, fake)


async def test_a_prompt_over_the_limit_is_not_sent(limited, fake):
    async with limited(message_bytes=4096) as session:
        with raises("limit_exceeded", r"Limits\.message_bytes") as caught:
            await session.prompt("x" * 5000)
        assert (caught.value.prompt_sent, fake.turns) == (False, [])
        await assert_recovers(session, fake)
        assert len(fake.starts) == 1


async def test_an_agent_that_asks_and_never_reads_is_stopped(fake, cwd):
    asking = {"raw": line(id="x" * 10_000, method="x/y"), "repeat": 1000}
    fake.script({"input": "ignore", "steps": [asking, {"do": "hang"}]})
    async with Bridge(limits=Limits(message_bytes=20_000)) as bridge:
        session = await chosen_session(bridge, fake, cwd)
        with raises("limit_exceeded", "does not read the answers"):
            await session.prompt("hi")
        await assert_recovers(session, fake)


@pytest.mark.parametrize("nesting", [200, 512, 800])
async def test_nesting_passes_up_to_the_limit_and_no_further(limited, fake, nesting):
    envelope = 4  # the message, its params, the update and its _meta
    async with limited(nesting=nesting) as session:
        fake.script({"steps": [{"nest": nesting - envelope}, {"result": {}}]})
        assert (await session.prompt("hi")).text == "nested"
        for depth in (nesting - envelope + 1, 100_000):
            fake.script({"steps": [{"nest": depth}]})
            with raises("limit_exceeded", rf"{nesting} levels deep\. Raise Limits\.nesting"):
                await session.prompt("hi")
        await assert_recovers(session, fake)


async def test_the_deepest_error_is_still_a_typed_error(limited, fake):
    data = "[" * 798 + "]" * 798
    reply = '{"jsonrpc":"2.0","id":${id},"error":{"code":1,"message":"Deep","data":' + data + "}}\n"
    fake.script({"steps": [{"raw": reply}, {"do": "hang"}]})
    async with limited(nesting=800) as session:
        with raises("provider_error", "Deep"):
            await session.prompt("hi")


async def test_a_failed_turn_keeps_its_deepest_tool_call(limited, fake):
    nested = "[" * 500 + "]" * 500
    update = {"sessionUpdate": "tool_call", "toolCallId": "t", "title": "Deep", "rawInput": "?"}
    call = line(method="session/update", params={"update": update}).replace('"?"', nested)
    fake.script({"steps": [{"raw": call}, {"crash": 1}]})
    async with limited() as session:
        with raises("provider_crashed") as caught:
            await session.prompt("hi")
    assert [call.title for call in caught.value.partial.tool_calls] == ["Deep"]


async def test_a_stream_longer_than_the_queue_loses_nothing(limited, fake):
    fake.script({"steps": [{"say": "${n}", "count": 3000}]})
    async with limited(queued_events=5) as session:
        events, _ = await streamed(session)
    assert [event.text for event in events] == [str(n) for n in range(3000)]


async def test_events_dropped_between_turns_are_an_error_once(limited, fake):
    late = [{"reply": {}}, {"say": "${n}", "count": 50}, {"request": "x/y"}]
    fake.script({"steps": late})
    async with limited(queued_events=5) as session:
        await session.prompt("hi")
        await until(lambda: fake.answers)
        with raises("limit_exceeded", r"45 unread.*Limits\.queued_events"):
            await anext(session.events())
        kept = [(await anext(session.events())).text for _ in range(5)]
        assert kept == ["45", "46", "47", "48", "49"]
        await assert_recovers(session, fake)


async def test_events_between_turns_are_limited_in_bytes_too(limited, fake):
    large = {"update": {"sessionUpdate": "news", "text": "${n}" + "x" * 100_000}, "count": 50}
    fake.script({"on": "session/set_config_option", "times": 1, "steps": [large]})
    async with limited(queued_bytes=1_000_000) as session:
        await session.prompt("hi")
        await session.set_model("fake-large")  # its reply comes after them all
        with raises("limit_exceeded", "queued_bytes"):
            await anext(session.events())
        assert (await anext(session.events())).data["text"].startswith("41")


@pytest.mark.parametrize(
    "step",
    [
        {"say": "x" * 1000},
        {"update": {"sessionUpdate": "tool_call", "toolCallId": "${n}", "title": "x" * 1000}},
    ],
)
async def test_a_turn_that_never_ends_is_stopped_at_its_size(limited, fake, step):
    fake.script({"times": 1, "steps": [step | {"count": 10**7}]})
    async with limited(turn_bytes=1_000_000) as session:
        with raises("limit_exceeded", "turn_bytes"):
            await session.prompt("hi")
        await assert_recovers(session, fake)


async def test_only_the_end_of_stderr_is_kept(limited, fake):
    fake.script({"steps": [{"stderr": "a", "repeat": 500_000}, {"crash": 1, "stderr": "the end"}]})
    async with limited(stderr_bytes=20) as session:
        with raises("provider_crashed", r"\na{13}the end$"):
            await session.prompt("hi")
        await assert_recovers(session, fake)


def test_the_manual_states_every_default():
    page = (ROOT / "docs/reference/limits.md").read_text()
    for name, value in [*Limits(), *Timeouts()]:
        stated = (
            f"{value // 2**20} MiB" if name.endswith("_bytes") and value >= 2**20 else f"{value:,g}"
        )
        assert f"| `{name}` | {stated} " in page


@pytest.mark.parametrize(
    "limit", [{"message_bytes": 0}, {"nesting": 10_000}, {"queued_events": "9"}, {"stderr": 1}]
)
def test_a_bad_limit_is_refused(limit):
    with raises("invalid_argument", next(iter(limit))):
        Limits(**limit)
