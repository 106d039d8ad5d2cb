"""Noise, broken text, and updates and requests of every shape."""

import json
import tracemalloc

import pytest

from acp_bridge.events import ToolCall
from tests.faults import assert_recovers, chosen_session, chunk, line, streamed
from tests.support import raises, until

pytestmark = pytest.mark.anyio

SHAPES = [None, True, 7, "text", [], [None, 7, {}], {}, {"type": None, "text": 7}]
FIELDS = ["content", "_meta", "meta", "messageId", "kind", "tool_kind", "origin", "title", "status"]
FIELDS += ["toolCallId", "id", "locations", "entries", "used", "size", "cost", "severity"]
FIELDS += ["availableCommands", "currentModeId", "models", "modes"]
KINDS = ["agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan"]
KINDS += ["notice", "usage_update", "available_commands_update", "current_mode_update"]


@pytest.fixture
async def session(bridge, fake, cwd):
    return await chosen_session(bridge, fake, cwd)


async def test_noise_is_skipped_and_every_message_kept(session, fake):
    a, b = chunk("a"), chunk("b")
    for wire in [
        f"Loading...\n\n{a}   \n{b}",
        f"\x1b[0m{a}\x1b]0;{{title}}\x07{b}",
        f"\ufeff{a}{b}".replace("\n", "\r\n"),
        f"{a[:-1]} done\n{b}",
        f'log {{"level": 3}} {{"cut {a}{b}',
        f"{a[:-1]}{b}",
        f"[{a[:-1]},{b[:-1]}]\n",
        f"{b[:40]}{a}{b[:-9]}\n{b}",
        f'{a}7\nnull\n"text"\n[]\n{{}}\n{b}',
        f'{a}{{"id": ${{id}}, "error": "a log"}}\n{{"method": "GET"}}\n{b}',
        f"{a}{'[' * 5000}\n" + '{"a":' * 5000 + f"\n{b}",
        f"{a}{line(id=999, result={})}{line(id=[], result={})}{line()}{b}",
    ]:
        fake.script({"steps": [{"raw": wire}, {"say": "c"}]})
        events, result = await streamed(session)
        assert ([event.text for event in events], result.text) == (["a", "b", "c"], "abc"), wire
    assert len(fake.starts) == 1


async def test_results_and_events_are_always_valid_text(session, fake):
    invalid = chunk("a?b").replace("?", "\xff")
    for step, text in [
        ({"say": "é🙂", "split": 1}, "é🙂"),
        ({"say": ["a\ud83d", "\ude42b"]}, "a🙂b"),
        ({"say": ["\ud83d", "\ude42\ud83d", "\ude42"]}, "🙂🙂"),
        ({"say": ["a\ud83db", "\ude42"]}, "a\ufffdb\ufffd"),
        ({"say": "a\u2028b\x00\r"}, "a\u2028b\x00\r"),
        ({"raw": invalid, "encoding": "latin-1"}, "a\ufffdb"),
        ({"raw": chunk("a?b").replace("?", "\t")}, "a\tb"),
    ]:
        tool = {"tool": "\ud83d", "input": {"\ude42": "\ud83d"}}
        fake.script({"steps": [step, tool, {"result": {"stopReason": "end_turn"}}]})
        events, result = await streamed(session)
        assert result.text == (await session.transcript())[-1].text == text
        assert json.loads(result.model_dump_json())["tool_calls"][0]["title"] == "\ufffd"
        assert all(event.model_dump_json() for event in events)


@pytest.mark.parametrize("kind", ["agent_message_chunk", "agent_thought_chunk"])
@pytest.mark.parametrize("more", [{}, {"messageId": "m"}, {"_meta": {"k": []}}, {"new": []}])
async def test_a_later_chunk_is_read_as_the_first_was(session, fake, kind, more):
    texts = ["a", "a", "é", 'b"\n\\', "c"]
    fake.script({"steps": [{"raw": "".join(chunk(text, kind, **more) for text in texts)}]})
    (first, *later), _ = await streamed(session)
    for event, text in zip(later[: len(texts) - 1], texts[1:], strict=True):
        assert event == first.model_copy(update={"text": text})
        assert event.model_dump(exclude_unset=True).keys() == first.model_fields_set - {"origin"}
        assert event.meta is None or event.meta is not first.meta
        assert "new" not in more or event.new is not first.new


async def test_a_line_that_only_looks_like_the_last_chunk_is_read_for_itself(session, fake):
    tight = chunk("?").replace('"text": "?"', '"text":"?"')
    escaped = chunk("?", messageId="a").replace("?", "\\u0061")
    for first, second, expected in [
        (chunk("text"), chunk("text").replace('"text", "text"', '"b", "text"'), "text"),
        (chunk("a", messageId="c"), chunk("a", messageId="d"), "a"),
        (tight.replace("?", ":"), tight.replace('":"?"', '"b":"'), ""),
        (escaped, escaped.replace('"a"', '"b"'), "a"),
        (chunk("a"), '"b"\n', ""),
        (chunk("a"), chunk(7), ""),
        (chunk("a"), chunk("b").replace('"b"', '"b", "more": "c"'), "b"),
        (chunk("a"), chunk("b").replace("${session}", "other"), ""),
        (chunk("a"), chunk("b").replace("message_chunk", "thought_chunk"), ""),
    ]:
        fake.script({"steps": [{"raw": first + second}, {"result": {"stopReason": "end_turn"}}]})
        events, _ = await streamed(session)
        said = "".join(event.text for event in events[1:] if event.kind == "text")
        assert said.strip() == expected, second


async def test_a_last_line_without_a_line_break_is_read(session, fake):
    reply = '{"jsonrpc":"2.0","id":${id},"result":{"stopReason":"refusal"}}'
    fake.script({"steps": [{"raw": reply}, {"crash": 0}]})
    assert (await session.prompt("hi")).stop_reason == "refusal"
    await assert_recovers(session, fake)


@pytest.mark.parametrize(
    "written",
    [lambda wire: wire.replace('": ', '":').replace(', "', ',"'), str, lambda wire: f"log {wire}"],
    ids=["compact", "spaced", "after noise"],
)
async def test_a_tool_update_changes_only_what_it_states(session, fake, written):
    def update(name="tool_call_update", session_id="${session}", **fields):
        fields = {"sessionUpdate": name, "toolCallId": "t", **fields}
        params = {"sessionId": session_id, "update": fields}
        return written(line(method="session/update", params=params))

    updates = [
        update("tool_call", title="Edit", kind="edit", rawInput={"a": 1}, mine=1, _meta={"m": 1}),
        update(status="in_progress", rawInput=None, _meta=None, mine=None, yours=2),
        update(session_id="another", title="Not ours"),
        update(status="completed", title=None, kind=7, locations=[{"path": "p"}], yours=3),
    ]
    fake.script({"steps": [{"raw": "".join(updates)}]})
    events, result = await streamed(session)
    first, second, last = (event for event in events if type(event) is ToolCall)
    kept = {"kind": "tool_call", "id": "t", "title": "Edit", "tool_kind": "edit", "mine": 1}
    kept |= {"raw_input": {"a": 1}, "meta": {"m": 1}}
    assert first == ToolCall(**kept, origin="tool_call")
    assert second == ToolCall(**kept, origin="tool_call_update", status="in_progress", yours=2)
    assert last == second.model_copy(
        update={"status": "completed", "locations": ({"path": "p"},), "yours": 3}
    )
    assert result.tool_calls == (last,)

    fake.script({"steps": [{"raw": update("tool_call", kind="execute", tool_kind="read")}]})
    [call] = (await session.prompt("hi")).tool_calls
    assert "kind" not in call.model_dump(exclude_unset=True)
    assert call.model_dump()["tool_kind"] == call.tool_kind == "execute"


async def test_tool_updates_that_repeat_their_output_take_bounded_memory(session, fake):
    fake.script({"steps": [{"tool": "Build", "output": "x" * 500, "grow": 400}]})  # 40 MB in all
    await session.start()
    tracemalloc.start()
    try:
        result = await session.prompt("hi")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result.tool_calls[0].content[0]["content"]["text"]) == 200_000
    assert peak < 8_000_000


async def test_a_flood_on_stderr_is_drained(session, fake):
    fake.script({"steps": [{"stderr": "x" * 99 + "\n", "repeat": 200_000}]})
    assert (await session.prompt("hi")).text == "fake-large heard: hi"


async def test_noise_is_shown_if_the_provider_then_dies(session, fake):
    fake.script({"steps": [{"raw": "Usage: agent [options]\n"}, {"crash": 2}]})
    with raises("provider_crashed", r"Usage: agent \[options\]"):
        await session.prompt("hi")


async def test_an_unknown_request_is_refused_whatever_its_id(session, fake):
    ids = [0, "", "a", -1, 2**70, 1.5]
    requests = [line(id=id_, method="fs/read_text_file") for id_ in [*ids, [1]]]
    fake.script({"steps": [{"raw": "".join(requests)}, {"request": "x/y"}]})
    await session.prompt("hi")
    await until(lambda: len(fake.answers) == 8)
    refusals = [(answer["id"], answer["error"]["code"]) for answer in fake.answers]
    assert refusals == [*((id_, -32601) for id_ in ids), (None, -32600), (0, -32601)]


@pytest.mark.parametrize("ids", ["strings", "client"])
async def test_the_providers_request_ids_are_its_own(session, fake, ids):
    look = {"permission": "Look", "kind": "read"}
    fake.script({"steps": [look, {"request": "x/y"}, look]}, request_ids=ids)
    assert (await session.prompt("hi")).text == "fake-large heard: hi"
    assert [entry["granted"] for entry in fake.entries("permission")] == [True, True]


async def test_what_is_unknown_is_kept(session, fake):
    novel = {"sessionUpdate": "weather", "rain": [1]}
    plan = {"sessionUpdate": "plan", "entries": [], "mood": "calm"}
    steps = [{"update": [novel, plan]}, {"raw": line(method="_x/ping", params=[1])}]
    fake.script({"steps": steps})
    (first, second, third, _), _ = await streamed(session)
    assert (first.kind, first.name, first.data) == ("unknown", "weather", novel)
    assert (second.kind, second.model_extra["mood"]) == ("plan", "calm")
    assert (third.name, third.data) == ("_x/ping", [1])


async def test_another_sessions_text_is_no_part_of_the_answer(session, fake):
    fake.script({"steps": [{"raw": chunk("theirs").replace("${session}", "other")}]})
    events, result = await streamed(session)
    assert (events[0].name, result.text) == ("other_session", "fake-large heard: hi")


async def test_a_malformed_field_costs_no_text(session, fake):
    content = {"type": "text", "text": "x"}
    updates = [
        {"sessionUpdate": "agent_message_chunk", "content": content, field: shape}
        for field in FIELDS[1:]
        for shape in SHAPES
    ]
    fake.script({"steps": [{"update": updates}, {"result": {}}]})
    assert (await session.prompt("hi")).text == "x" * len(updates)


async def test_a_null_or_malformed_field_leaves_what_was_known_of_a_tool(session, fake):
    updates = [{"title": None, "kind": None}, {"title": 7, "kind": [], "_meta": 1, "meta": 1}]
    fake.script({"steps": [{"tool": "Read", "kind": "read", "updates": updates}]})
    [call] = (await session.prompt("hi")).tool_calls
    assert (call.title, call.tool_kind, call.status) == ("Read", "read", "completed")


async def test_an_update_of_any_shape_is_an_event_that_can_be_dumped(session, fake):
    updates = [
        {"sessionUpdate": kind, field: shape}
        for kind in KINDS[:-1]
        for field in FIELDS
        for shape in SHAPES
    ]
    updates += [{"sessionUpdate": shape} for shape in SHAPES]
    envelopes = [line(method="session/update", params=shape) for shape in SHAPES]
    envelopes += [line(method="session/update", params={"update": shape}) for shape in SHAPES]
    envelopes += [line(method=shape, params={}) for shape in SHAPES[1:]]
    fake.script({"steps": [{"update": updates}, {"raw": "".join(envelopes)}, {"result": {}}]})
    async with session.stream("hi") as turn:
        dumps = [event.model_dump_json() async for event in turn]
    assert len(dumps) == len(updates) + len(envelopes)
    await assert_recovers(session, fake)
    assert len(fake.starts) == 1


async def test_a_change_of_settings_of_any_shape_never_changes_the_model(session, fake):
    fields = ["id", "name", "category", "type", "currentValue", "options"]
    options = [dict.fromkeys(fields, shape) for shape in SHAPES]
    updates = [{"sessionUpdate": KINDS[-1], field: shape} for field in FIELDS for shape in SHAPES]
    updates += [
        {"sessionUpdate": "config_option_update", "configOptions": shape}
        for shape in [*SHAPES, options]
    ]
    fake.script({"steps": [{"update": updates}]})
    assert (await session.prompt("hi")).text == "fake-large heard: hi"
    with raises("unknown_model"):  # it now offers no model, so the choice cannot be read back
        await session.prompt("hi")
    await assert_recovers(session, fake)


async def test_a_question_of_any_shape_is_answered_and_grants_nothing(session, fake):
    params = [*SHAPES, *({"toolCall": s, "options": s, "requestedSchema": s} for s in SHAPES)]
    methods = ["session/request_permission", "elicitation/create"]
    asked = [line(id=f"{m}{n}", method=m, params=p) for m in methods for n, p in enumerate(params)]
    fake.script({"steps": [{"raw": "".join(asked)}, {"wait": "answered"}]})
    async with session.stream("hi") as turn:
        await until(lambda: len(fake.answers) == len(asked))
        fake.release("answered")
        assert not any([getattr(event, "granted", False) async for event in turn])
    answers = {json.dumps(answer["result"]) for answer in fake.answers}
    assert answers == {'{"outcome": {"outcome": "cancelled"}}', '{"action": "decline"}'}
