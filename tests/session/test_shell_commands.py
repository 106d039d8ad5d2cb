"""A tool call's `command`, `output` and `exit_code`, and the end of a cancelled turn's command."""

import shlex
from contextlib import nullcontext

import pytest

from acp_bridge import Bridge, Budget, Limits, events
from fake_providers import Fake
from tests.support import both_backends, is_running, provider_for, raises, until, until_kind

pytestmark = pytest.mark.anyio
on_both = both_backends[1]

KEY = "sk-test-0123456789abcdefghij"
BEGIN = {"tool": "Run", "id": "run", "kind": "execute", "input": {"command": "make"}, "open": True}


def update(**fields):
    return {"sessionUpdate": "tool_call_update", "toolCallId": "run", **fields}


def piece(text):
    return update(_meta={"terminal_output_delta": {"data": text}})


def text(said):
    return [{"type": "content", "content": {"type": "text", "text": said}}]


async def calls_of(session):
    async with session.stream("Run it.") as turn:
        return [event async for event in turn if isinstance(event, events.ToolCall)], turn.result


@pytest.mark.parametrize(
    ("given", "command"),
    [
        ("ls -l", "ls -l"),
        (["/bin/bash", "-lc", "ls | wc"], "ls | wc"),
        (["rm", "a b"], "rm 'a b'"),
        ([1], None),
    ],
)
async def test_a_question_and_a_refusal_have_the_command(bridge, cwd, fake, given, command):
    asked = []
    session = await bridge.create_session(
        "fake", cwd=cwd, permissions=lambda request: bool(asked.append(request.tool_call.command))
    )
    fake.script({"steps": [{"permission": "Run", "input": {"command": given}}]})
    [denied] = (await session.prompt("Run it.")).denied
    assert (asked, denied.command, denied.output) == ([command], command, None)


@pytest.mark.parametrize(
    ("kind", "ending", "expected"),
    [
        ("execute", {"content": text("no"), "rawOutput": {"exit_code": 2}}, ("no", 2, "failed")),
        ("execute", {"rawOutput": {"exitCode": 0}}, (None, 0, "completed")),
        ("execute", {"rawOutput": "Exit code 2"}, ("Exit code 2", None, "completed")),
        ("execute", {"rawOutput": {"exit_code": True}}, (None, None, "completed")),
        ("other", {"content": text("a"), "rawOutput": {"exit_code": 2}}, ("a", None, "completed")),
    ],
)
async def test_the_end_of_an_added_agents_call(session, fake, kind, ending, expected):
    begin = {**BEGIN, "kind": kind, "updates": [{"content": text("It will build.")}]}
    fake.script({"steps": [begin, {"update": update(status="completed", **ending)}]})
    [call] = (await session.prompt("Run it.")).tool_calls
    assert (call.output, call.exit_code, call.status) == expected
    assert call.command == ("make" if kind == "execute" else None)


async def test_a_failed_command_that_was_not_asked_about_is_still_warned_of(session, fake):
    ending = update(status="completed", rawOutput={"exit_code": 1})
    fake.script({"steps": [BEGIN, {"update": ending}]})
    [notice] = (await session.prompt("Run it.")).notices
    assert "without asking" in notice.text


async def test_the_events_of_output_in_pieces_grow_no_faster_than_it(session, fake):
    count, line = 5000, "${n}" + "x" * 200 + "\n"
    steps = [BEGIN, {"update": piece(line), "count": count}, {"update": update(status="completed")}]
    fake.script({"steps": steps})
    streamed, result = await calls_of(session)
    whole = "".join(line.replace("${n}", str(number)) for number in range(count))
    outputs = [call.output for call in streamed if call.output]
    assert result.tool_calls[0].output == outputs[-1] == whole
    assert all(map(whole.startswith, outputs))
    assert 2 * len(whole) < sum(map(len, outputs)) < 12 * len(whole)


async def test_pieces_count_towards_the_turns_limit(fake, cwd):
    fake.script({"steps": [BEGIN, {"update": piece("x" * 1000), "count": 1000}, {"do": "stall"}]})
    async with Bridge(providers=[provider_for(fake)], limits=Limits(turn_bytes=500_000)) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        with raises("limit_exceeded", "turn_bytes"):
            await session.prompt("Run it.")


async def test_no_part_of_a_key_that_is_printed_in_pieces_is_logged(fake, cwd):
    pieces = [piece("one\n" + KEY[:14]), piece(KEY[14:]), piece("\n"), update(status="completed")]
    fake.script({"steps": [BEGIN, {"update": pieces}]})
    async with Bridge(providers=[provider_for(fake, env={"API_KEY": KEY})]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        result = await session.result(await session.submit("Run it."))
        logged = "".join(
            entry.event.model_dump_json()
            for entry in await until_kind(session.follow(), "turn_ended")
        )
    assert result.tool_calls[0].output == "one\n[masked]\n"
    assert KEY[:14] not in logged
    assert KEY[14:] not in logged


async def test_a_key_that_a_terminal_has_wrapped_stays_out_of_the_log(bridge, fake, cwd):
    fake.script({"steps": [BEGIN, {"update": piece(f"{KEY[:14]}\n{KEY[14:]}\n")}]})
    session = await bridge.create_session(provider_for(fake, env={"MY_KEY": KEY}), cwd=cwd)
    await session.submit("Run it.")
    *_, last = entries = await until_kind(session.follow(), "turn_ended")
    assert last.event.result.tool_calls[0].output == "[masked]\n"
    assert not any(KEY[14:] in entry.event.model_dump_json() for entry in entries)


async def test_a_cancelled_command_keeps_its_output_and_stays_out_of_the_next_turn(session, fake):
    late = {"update": update(status="failed", rawOutput={"exit_code": 143})}
    fake.script(
        {"times": 1, "steps": [BEGIN, {"update": piece("one\ntw")}, {"do": "stall"}]},
        {"steps": [late, {"say": "Hello."}]},
    )
    async with session.stream("Run it.") as turn:
        async for event in turn:
            if isinstance(event, events.ToolCall) and event.output:
                break
    [call] = turn.result.tool_calls
    assert (call.output, call.exit_code, call.status) == ("one\ntw", None, "failed")
    assert (await session.prompt("Go on.")).tool_calls == ()


async def test_codex_has_its_mixed_quoting_undone(tmp_path, cwd):
    fake = Fake(tmp_path / "codex", "fake-codex")
    quoted = r""""echo \"it's "'$HOME"' """.strip()
    fake.script({"steps": [{**BEGIN, "input": {"command": quoted}}]})
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.create_session("fake-codex", cwd=cwd)
        [call] = (await session.prompt("Run it.")).tool_calls
    assert call.command == '''echo "it's $HOME"'''


@on_both
@pytest.mark.parametrize("how", ["cancel", "leave", "budget", "timeout"])
async def test_a_turn_that_is_cut_short_ends_its_commands(fake, cwd, how, anyio_backend):
    deaf = shlex.join(["sh", "-c", "trap '' TERM; echo $$ > deaf; exec sleep 600"])
    start = f"({deaf} &) >/dev/null 2>&1; until [ -s deaf ]; do sleep 0.01; done"
    steps = [{"spawn": "orphaned"}, {"shell": start}, {"shell": "sleep 600"}]
    fake.script({"times": 1, "steps": steps})
    provider = provider_for(fake, timeouts={"turn": 5} if how == "timeout" else {})
    budget = Budget(tool_calls=1) if how == "budget" else None
    async with Bridge(providers=[provider]) as bridge:
        session = await bridge.create_session("fake", cwd=cwd, permissions="all")
        failures = {"budget": "budget_exceeded", "timeout": "timeout"}
        with raises(failures[how]) if how in failures else nullcontext():
            async with session.stream("Run it.", budget=budget) as turn:
                if how in failures:
                    async for _ in turn:
                        pass
                await until(lambda: len(fake.children) == 3)
                if how == "cancel":
                    await session.cancel()
        assert not any(map(is_running, [*fake.children, int((cwd / "deaf").read_text())]))
        assert session.has_live_session == (how != "timeout")
        assert (await session.prompt("Go on.")).stop_reason == "end_turn"


async def test_a_cancel_spares_an_earlier_turns_job_and_what_that_starts(bridge, fake, cwd):
    job = "until [ -e go ]; do sleep 0.01; done; sleep 600 & echo $! > child; wait"
    fake.script(
        {"times": 1, "steps": [{"shell": f"({job}) >/dev/null 2>&1 & sleep 0.05"}]},
        # The finished command reads like the end of the job's.
        {"times": 1, "steps": [{"shell": "p 600"}, {"shell": "touch go; sleep 600"}]},
    )
    session = await bridge.create_session("fake", cwd=cwd, permissions="all")
    await session.prompt("Start a job.")
    child = cwd / "child"
    async with session.stream("Run it."):
        await until(lambda: child.exists() and child.read_text() and len(fake.children) == 3)
    assert not is_running(fake.children[2])
    assert is_running(int(child.read_text()))
