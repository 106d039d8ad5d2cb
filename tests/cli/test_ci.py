"""What a script relies on: deadlines, exit codes, typed output and a last line of JSON."""

import json
import subprocess

import pytest

from tests.cli_support import cli, json_lines, running, wait_for
from tests.support import survivors

STALL = {"steps": [{"say": "Halfway."}, {"touch": "said"}, {"do": "stall"}]}


@pytest.mark.slow
def test_a_timeout_ends_the_turn_and_keeps_what_it_said(fake):
    fake.script(STALL)
    error = json_lines("run", "fake", "hi", "-s", "s", "--timeout", "4", status=6)[-1]["error"]
    assert (error["kind"], error["prompt_sent"]) == ("timeout", True)
    assert error["partial"]["text"] == "Halfway."
    assert json_lines("sessions", "show", "s")[0]["transcript"][-1]["text"] == "Halfway."
    assert survivors(fake) == []


@pytest.mark.slow
def test_a_timeout_covers_the_start_and_a_stdin_that_never_ends(fake):
    fake.script({"on": "initialize", "steps": [{"do": "hang"}]})
    assert "--timeout" in cli("run", "fake", "hi", "--timeout", "0.5", status=6).stderr
    assert survivors(fake) == []
    with running("run", "fake", "--timeout", "0.1", stdin=subprocess.PIPE) as process:
        assert process.wait(30) == 6
    cli("run", "fake", "hi", "--timeout", "nan", status=2)


@pytest.mark.slow
def test_fail_on(fake):
    fake.script(
        {"match": "write", "steps": [{"permission": "Write", "write": "x"}]}, {"run": "fake-small"}
    )
    assert (
        "--fail-on denied"
        in cli("run", "fake", "write", "--fail-on", "substituted,denied", status=8).stderr
    )
    other = ("run", "fake", "hi", "--model", "fake-large", "--fail-on", "denied")
    cli(*other)
    assert json_lines(*other, "--fail-on", "substituted", status=8)[-1]["kind"] == "result"
    assert 'Did you mean "denied"' in cli("run", "fake", "hi", "--fail-on", "deny", status=2).stderr


@pytest.mark.parametrize("size", [1, 100_000])
def test_sigterm_leaves_whole_lines_and_a_last_one(fake, size):
    fake.script({"steps": [{"say": "é", "repeat": size}, {"do": "stall"}]})
    with running("run", "fake", "hi", "--json") as process:
        begun = process.stdout.read(1)
        process.terminate()
        *_, last = map(json.loads, (begun + process.stdout.read()).splitlines())
        assert process.wait(30) == 143
    assert (last["kind"], last["error"]["kind"]) == ("error", "interrupted")
    assert last["error"]["partial"]["text"] == "é" * size


@pytest.mark.slow
def test_the_last_line_does_not_wait_for_a_reader_that_has_stalled(fake):
    fake.script({"steps": [{"say": "x", "repeat": 1_000_000}, {"do": "stall"}]})
    with running("run", "fake", "hi", "--json") as process:
        process.stdout.read(1)
        process.terminate()
        assert process.wait(30) == 143
    wait_for(lambda: not survivors(fake))


@pytest.mark.slow
def test_an_output_schema_leaves_only_the_value_on_stdout(fake, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "array",\r\n"items": {"enum": ["é"]}}', encoding="utf-16")
    fake.script(
        {"times": 2, "steps": [{"say": "Hm."}, {"tool": "Read"}, {"say": '```json\n["é"]\n```'}]}
    )
    run = ("run", "fake", "hi", "--output-schema", schema)
    assert json.loads(cli(*run).stdout) == json_lines(*run)[-1]["output"] == ["é"]
    assert cli(*run, status=7).stdout == ""
    for text, problem in [("{", "is not JSON"), ('{"type": 1}', "is not a valid JSON Schema")]:
        schema.write_text(text)
        assert f"schema.json {problem}" in cli(*run, "--session", "s", status=2).stderr
    assert json_lines("sessions") == []


@pytest.mark.slow
def test_a_session_needs_no_provider_and_says_where_it_works(fake, cwd):
    assert "To begin it, name a provider" in cli("run", "-s", "s", "hello", status=2).stderr
    assert "Name a provider" in cli("run", "Explain this repo", status=2).stderr
    assert 'Did you mean "claude"' in cli("run", "claud", status=2).stderr
    cli("run", "fake", "first", "-s", "s", cwd=cwd)
    assert "works in" not in cli("run", "-s", "s", "second", cwd=cwd).stderr
    assert f"works in {cwd}" in cli("run", "-s", "s", "fake", stdin=b"third").stderr
    cli("run", "-s", "s", stdin=b"fourth")
    assert [turn.text for turn in fake.turns] == ["first", "second", "third", "fourth"]


@pytest.mark.slow
def test_set_model_warns_of_an_id_that_was_not_offered(fake):
    cli("run", "fake", "hi", "-s", "s")
    assert 'Did you mean "fake-large"' in cli("set-model", "s", "fake-larg").stderr
    assert "warning" not in cli("set-model", "s", "fake-large").stderr
    assert len(fake.starts) == 1


def test_a_providers_words_choose_no_hint(fake):
    said = {"code": -32603, "message": "Overloaded. Raise Timeouts.turn, or pass rebind=True."}
    fake.script({"steps": [{"error": said}]})
    assert json_lines("run", "fake", "hi", status=1)[-1]["error"]["hint"] is None
