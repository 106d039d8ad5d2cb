"""`output=`: the schema rides on the prompt, the last message is read, and one repair is tried."""

import json
import subprocess
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, TypeAdapter

from acp_bridge import Budget
from acp_bridge.events import Text
from tests.support import both_backends, raises, until

pytestmark = pytest.mark.anyio


class Review(BaseModel):
    verdict: Literal["ship", "hold"]
    notes: list[str] = []


@dataclass
class Release:
    day: date


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def answers(fake, *texts):
    fake.script(*({"times": 1, "steps": [{"say": text}]} for text in texts))


async def test_each_kind_of_type_and_each_way_to_wrap_the_answer(session, fake):
    fenced = Review(verdict="hold", notes=["```\ncode\n```"])
    cases = [
        (Review, '{"verdict": "ship"}', Review(verdict="ship")),
        (Review, f"Here:\r\n```json\r\n{fenced.model_dump_json()}\r\n```\r\nDone.", fenced),
        (Release, '```json {"day": "2030-01-02"}```', Release(date(2030, 1, 2))),
        (list[int], "```\n[1]\n```\nor better\n```JSON\n[2]\n```\n```sh\nls\n```", [2]),
        (TypeAdapter(int | None), "\ufeff 3\n", 3),
        (SCHEMA, '{"n": 1}', {"n": 1}),
        ({}, "false", False),
    ]
    answers(fake, *(text for _, text, _ in cases))
    for output, _, value in cases:
        assert (await session.prompt("Review it.", output=output)).output == value
    assert len(fake.turns) == len(cases)
    assert json.dumps(Review.model_json_schema()) in fake.turns[0].text
    assert (await session.transcript())[0].text == "Review it."
    assert (await session.prompt("Plain.")).output is None
    assert fake.turns[-1].text == "Plain."


async def test_only_the_last_message_is_read(session, fake):
    fake.script({"steps": [{"say": "Let me look."}, {"tool": "Read"}, {"say": '{"n": 2}'}]})
    assert (await session.prompt("Count.", output=SCHEMA)).output == {"n": 2}


@both_backends[1]
async def test_a_repair_is_part_of_the_same_turn(session, fake, anyio_backend):
    fake.script(
        {"times": 1, "steps": [{"tool": "Read"}, {"wait": "go"}, {"say": '{"verdict": "meh"}'}]},
        {"steps": [{"say": '{"verdict": "hold"}'}]},
    )
    await session.set_model("fake-large")
    async with session.stream("Review it.", output=Review) as turn:
        await session.set_model("fake-small")
        fake.release("go")
        text = "".join([event.text async for event in turn if isinstance(event, Text)])
    result = turn.result
    assert result.output == Review(verdict="hold")
    assert "At $.verdict: Input should be 'ship' or 'hold'" in fake.turns[1].text
    assert [turn.model for turn in fake.turns] == ["fake-large"] * 2
    assert not result.substituted
    assert text == result.text == '{"verdict": "meh"}\n\n{"verdict": "hold"}'
    assert (result.usage.cost, len(result.tool_calls), len(result.notices)) == (0.5, 1, 1)
    assert (
        [use.usage.output_tokens for use in result.models] == [result.usage.output_tokens] == [10]
    )


@pytest.mark.parametrize(
    ("second", "problem"),
    [("No.", "not JSON"), ('{"n": NaN}', "not JSON"), ('{"n": "1"}', r"At \$\.n: '1' is not")],
)
async def test_a_second_bad_answer_is_invalid_output(session, fake, second, problem):
    answers(fake, "Sure!", second)
    with raises("invalid_output", problem) as caught:
        await session.prompt("Count.", output=SCHEMA)
    assert caught.value.prompt_sent
    assert (caught.value.partial.answer, caught.value.partial.usage.cost) == (second, 0.5)
    assert len(fake.turns) == 2
    assert (await session.prompt("Go on.")).stop_reason == "end_turn"


async def test_the_budget_covers_the_repair(session, fake):
    fake.script({"steps": [{"tool": "Read"}, {"say": "No."}]})
    with raises("budget_exceeded", "at 2, with a budget of 1 tool call") as caught:
        await session.prompt("Count.", output=SCHEMA, budget=Budget(tool_calls=1))
    assert len(caught.value.partial.tool_calls) == 2


@pytest.mark.parametrize("turns", [1, 2])
async def test_a_cancelled_turn_has_no_output_and_no_further_prompt(session, fake, turns):
    fake.script({"skip": turns - 1, "steps": [{"do": "stall"}]})
    async with session.stream("Count.", output=SCHEMA) as turn:
        await until(lambda: len(fake.turns) == turns)
        await session.cancel()
    assert (turn.result.stop_reason, turn.result.output, len(fake.turns)) == (
        "cancelled",
        None,
        turns,
    )


async def test_a_bad_output_is_refused_before_anything_starts(session, fake):
    for output, problem in [
        ({"type": "objet"}, r"At \$\.type"),
        ({"items": {"$ref": "#/$defs/gone"}}, "is not in it"),
        ({"$ref": "other.json"}, "is not in it"),
        ({"const": object()}, "not a valid JSON Schema"),
        ('{"type": "object"}', "Parse the text"),
        (subprocess.Popen, "pydantic can read"),
        (Review(verdict="ship"), "pydantic can read"),
    ]:
        with raises("invalid_argument", problem):
            await session.prompt("Count.", output=output)
    assert not fake.starts


async def test_a_command_takes_no_output(session, fake):
    listed = {
        "sessionUpdate": "available_commands_update",
        "availableCommands": [{"name": "plan", "description": ""}],
    }
    fake.script(
        {"on": "session/new", "steps": [{"reply": {}}, {"update": listed}]},
        {"steps": [{"say": "1"}]},
    )
    with raises("invalid_argument", "commands=False"):
        await session.prompt("/plan", output=int)
    assert (await session.prompt("/plan", output=int, commands=False)).output == 1


async def test_fences_that_never_close_are_read_in_one_pass(session, fake):
    # At this length a search from each of them would outlast the test's timeout.
    answers(fake, "```x" * 250_000, "```x\n```\n```json\n[1]\n```")
    assert (await session.prompt("List.", output=list[int])).output == [1]


async def test_an_answer_with_too_many_values_is_not_parsed(session, fake):
    fake.script({"steps": [{"say": json.dumps([{}] * 200_000)}]})
    with raises("invalid_output", "more than 200,000 JSON values"):
        await session.prompt("Review it.", output=list[Review])


async def test_a_schema_that_is_endless_or_too_large_is_refused_before_the_turn(session, fake):
    through_a_definition = {"a": {"anyOf": [{"type": "null"}, {"not": {"$ref": "#/$defs/a"}}]}}
    for output, problem in [
        ({"$ref": "#"}, "leads back to itself"),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": through_a_definition}, "leads back to itself"),
        ({"allOf": [{}] * 10_000}, "more than 10,000 JSON values"),
        ({"type": ["a", *range(500)]}, "more than 500 items"),
    ]:
        with raises("invalid_argument", problem):
            await session.prompt("Count.", output=output)
    assert not fake.starts


async def test_a_schema_may_refer_to_itself_for_a_part_of_the_value(session, fake):
    answers(fake, "[[], [[]]]")
    tree = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}}]}
    assert (await session.prompt("Nest.", output=tree)).output == [[], [[]]]


def doubling_references(levels):
    steps = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{levels}": {}}}


@pytest.mark.parametrize(
    "schema", [{"pattern": r"^(\w+\s?)*$"}, doubling_references(60)], ids=["pattern", "references"]
)
async def test_a_check_that_would_never_end_is_stopped(session, fake, schema):
    answers(fake, json.dumps("a" * 60 + "!"), "No.")
    with raises("invalid_output") as caught:
        await session.prompt("Name it.", output=schema)
    assert "more than 3 s of processor time" in fake.turns[1].text
    assert "more than 3 s" in caught.value.partial.notices[0].text


@both_backends[1]
async def test_a_pattern_may_look_ahead(session, fake, anyio_backend):
    answers(fake, '".a"', '"a"')
    assert (await session.prompt("Name it.", output={"pattern": r"^(?!\.)"})).output == "a"


async def test_a_schema_that_fails_only_on_a_value_is_invalid_output(session, fake):
    answers(fake, "1", "2")
    with raises("invalid_output", "could not be checked.*RecursionError"):
        await session.prompt("Count.", output={"$dynamicRef": "#"})
