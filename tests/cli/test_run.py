import base64
import json
import os
import signal

import pytest

from tests.cli_support import (
    DEFUSED,
    HOSTILE,
    cli,
    config_file,
    json_lines,
    running,
    wait_for,
)
from tests.support import survivors

STALL = {"steps": [{"say": "so far"}, {"do": "stall"}]}


def test_the_chosen_model_answers_and_the_result_is_the_last_json_line(fake):
    *events, result = json_lines("run", "fake", "hi", "--model", "fake-large")
    assert [(turn.model, turn.text) for turn in fake.turns] == [("fake-large", "hi")]
    assert [event["text"] for event in events if event["kind"] == "text"] == [result["text"]]
    assert result["text"] == "fake-large heard: hi"
    assert (result["kind"], result["stop_reason"]) == ("result", "end_turn")
    assert (result["model"], result["model_evidence"]) == ("fake-large", "observed")


def test_the_answer_goes_to_stdout_the_model_to_stderr_and_nothing_is_stored(fake, cwd, tmp_path):
    done = cli("run", "fake", "hi", "-o", "effort=high", "-o", "verbose=true", "--cwd", cwd)
    assert (done.stdout, done.stderr) == (
        "fake-small heard: hi\n",
        "model: fake-small (observed); 7 tokens, $0.25\n",
    )
    assert (fake.turns[0].effort, fake.turns[0].options["verbose"]) == ("high", True)
    assert fake.starts[0].cwd == str(cwd)
    assert not (tmp_path / "state").exists()
    assert survivors(fake) == []


@pytest.mark.parametrize(
    ("usage", "cost", "ending"),
    [
        (None, None, "\n"),
        ({"inputTokens": 12_000, "outputTokens": 345}, None, "; 12,345 tokens\n"),
        (None, {"amount": 0.0000123, "currency": "USD"}, "; $0.000012 (incomplete)\n"),
        (None, {"amount": 1.5, "currency": "EUR"}, "; 1.50 EUR (incomplete)\n"),
    ],
)
def test_the_closing_line_has_only_the_tokens_and_cost_that_are_known(fake, usage, cost, ending):
    update = {"sessionUpdate": "usage_update", "used": 1, "size": 9, "cost": cost}
    result = {"stopReason": "end_turn", "usage": usage, "_meta": {"fake/model": "fake-small"}}
    fake.script({"steps": [{"say": "hi"}, {"update": update}, {"result": result}]})
    assert cli("run", "fake", "hi").stderr == f"model: fake-small (observed){ending}"


def test_a_substitution_is_named(fake):
    fake.script({"run": "fake-small"})
    done = cli("run", "fake", "hi", "--model", "fake-large")
    assert "model: fake-small (observed), substituted for fake-large" in done.stderr


@pytest.mark.parametrize("prompt", [[], ["-"]])
def test_the_prompt_comes_from_stdin(fake, prompt):
    cli("run", "fake", *prompt, stdin="\ufeffcafé $HOME\n".encode())
    assert fake.turns[0].text == "café $HOME\n"


@pytest.mark.slow
def test_stdin_that_is_not_sent_is_pointed_out(fake):
    assert "--attach -" in cli("run", "fake", "review", stdin=b"a diff").stderr
    assert fake.turns[0].prompt == [{"type": "text", "text": "review"}]


def test_a_prompt_may_look_like_an_option(fake):
    assert cli("run", "fake", "--", "--json").stdout == "fake-small heard: --json\n"


def test_attachments_are_told_apart_by_content(fake, cwd):
    files = {"shot": b"\x89PNG\r\n\x1a\n", "a b.ts": b"let a\r\n", "data.bin": b"\xff\x00"}
    for name, data in files.items():
        (cwd / name).write_bytes(data)
    attach = [f"--attach={name}" for name in [*files, "-"]]
    cli("run", "fake", "look", *attach, stdin=b"piped", cwd=cwd)
    image, text, binary, piped, prompt = fake.turns[0].prompt
    assert (image["mimeType"], base64.b64decode(image["data"])) == ("image/png", files["shot"])
    assert text["resource"] == {"uri": (cwd / "a b.ts").as_uri(), "text": "let a\r\n"}
    assert base64.b64decode(binary["resource"]["blob"]) == files["data.bin"]
    assert (piped["resource"]["text"], prompt["text"]) == ("piped", "look")


@pytest.mark.parametrize(
    ("arguments", "stdin", "said"),
    [
        (["fkae", "hi"], b"", "[providers.NAME] in /"),
        (["fake", "hi", "--model", " "], b"", "cannot be empty or blank"),
        (["fake", "hi", "--option", "effort"], b"", "ID=VALUE"),
        (["fake", "hi", "--modle", "x"], b"", "--model"),
        (["fake", "hi", "there"], b"", "Put quotes round"),
        (["fake", "hi", "--attach", "absent.txt"], b"", "Cannot read absent.txt"),
        (["fake", "hi", "--permissions", "ask"], b"", "needs a terminal"),
        (["fake", "hi", "--no-history"], b"", "needs --switch"),
        (["fake", "hi", "--state-dir", ""], b"", "empty"),
        (["fake", "--attach", "-"], b"hi", "read once"),
        (["fake"], b" \n", "prompt is empty"),
        (["fake"], b"\xff", "not UTF-8"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named_as_json_too_and_starts_nothing(fake, tmp_path, arguments, stdin, said):
    done = cli("run", "--json", "--session", "new", *arguments, stdin=stdin, status=2)
    assert said in done.stderr
    assert json.loads(done.stdout)["error"]["kind"] == "invalid_argument"
    assert fake.starts == []
    assert not (tmp_path / "state").exists()


def test_an_unknown_model_sends_no_prompt(fake):
    done = cli("run", "fake", "hi", "--model", "fake-larg", status=3)
    assert 'Did you mean "fake-large"?' in done.stderr
    assert (done.stdout, fake.turns) == ("", [])


@pytest.mark.parametrize(
    ("rule", "status", "kind", "hint"),
    [
        ({"api_error": 401}, 5, "auth_required", "[providers.NAME] in"),
        ({"api_error": 429}, 6, "rate_limited", "Wait"),
        ({"api_error": 400}, 1, "provider_error", "--trace"),
        ({"steps": [{"do": "stall"}]}, 6, "timeout", "[providers.NAME.timeouts]"),
    ],
)
def test_each_failure_has_its_exit_code_and_advice(fake, tmp_path, rule, status, kind, hint):
    if kind == "timeout":
        config_file(tmp_path, "[providers.fake.timeouts]\nsilence = 0.1")
    fake.script(rule)
    error = json_lines("run", "fake", "hi", status=status)[-1]["error"]
    assert (error["kind"], error["prompt_sent"]) == (kind, True)
    assert hint in (error["hint"] or error["message"])


def test_a_crash_keeps_the_partial_answer(fake):
    fake.script({"steps": [{"say": "so far"}, {"crash": 3}]})
    assert json_lines("run", "fake", "hi", status=1)[-1]["error"]["partial"]["text"] == "so far"


def test_an_answer_that_was_cut_short_is_no_success(fake):
    fake.script({"steps": [{"say": "so far"}, {"reply": {"stopReason": "max_tokens"}}]})
    assert "stopped: max_tokens" in cli("run", "fake", "hi", status=7).stderr


@pytest.mark.slow
def test_an_attachment_that_cannot_be_sent_comes_with_a_way_on(fake, tmp_path):
    fake.script(without=["embeddedContext"])
    attach = ("run", "fake", "hi", "--attach", "-")
    assert "Leave out --attach" in cli(*attach, stdin=b"text", status=3).stderr
    config_file(tmp_path, "[limits]\nmessage_bytes = 10")
    assert "[limits] in" in cli(*attach, stdin=b"x" * 11, status=1).stderr


@pytest.mark.parametrize("policy", [[], ["--permissions", "deny"], ["--permissions", "all"]])
def test_a_write_needs_leave_and_a_refusal_says_how_to_give_it(fake, cwd, policy):
    fake.script({"steps": [{"permission": "Write notes", "write": "notes", "content": "hi"}]})
    done = cli("run", "fake", "hi", *policy, cwd=cwd)
    assert (cwd / "notes").exists() == ("all" in policy)
    refusal = "refused: Write notes\nhint: To allow such calls, run with --permissions write"
    assert (refusal in done.stderr) == ("all" not in policy)


@pytest.mark.slow
def test_a_piped_answer_is_intact_but_for_what_drives_a_terminal(fake):
    plain = "a\r\n\tb \u202b" + "é" * 500 + "  \n\n"
    fake.script({"steps": [{"say": [plain, HOSTILE]}]})
    assert cli("run", "fake", "hi").stdout == f"{plain}{DEFUSED}\n"
    done = cli("run", "fake", "hi", "--json")
    assert done.stdout.isascii()
    assert json.loads(done.stdout.splitlines()[-1])["text"] == plain + HOSTILE


def test_json_stays_valid_whatever_the_provider_sends(fake):
    odd = {"sessionUpdate": "odd", "n": float("nan"), "half": "\ud83d"}
    fake.script({"steps": [{"nest": 400}, {"update": odd}, {"say": "end"}]})
    lines = cli("run", "fake", "hi", "--json").stdout.splitlines()
    events = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [event["data"]["n"] for event in events if event["kind"] == "unknown"] == [None]
    assert events[-1]["text"].endswith("end")


def test_the_trace_has_the_wire_and_verbose_has_the_log(fake, tmp_path):
    done = cli("run", "fake", "hi", "-v", "--trace", tmp_path / "wire.jsonl")
    assert "session/prompt" in (tmp_path / "wire.jsonl").read_text()
    assert f"pid {fake.starts[0].pid}" in done.stderr


def test_an_interrupt_cancels_the_turn_and_still_gives_its_result(fake):
    fake.script(STALL)
    with running("run", "fake", "hi", "--json") as process:
        assert json.loads(process.stdout.readline())["text"] == "so far"
        process.send_signal(signal.SIGINT)
        result = json.loads(process.stdout.readlines()[-1])
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert (result["stop_reason"], result["text"]) == ("cancelled", "so far")
    assert len(fake.requests("session/cancel")) == 1


@pytest.mark.slow
def test_a_second_interrupt_ends_a_provider_that_ignores_the_first(fake, tmp_path):
    config_file(tmp_path, "[providers.fake.timeouts]\ncancel = inf\nstop = 0.1")
    fake.script({"steps": [{"say": "so far\n"}, {"do": "hang"}]})
    with running("run", "fake", "hi") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        wait_for(lambda: fake.requests("session/cancel"))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert survivors(fake) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_the_start_leaves_no_process(fake, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("The tests run with this signal ignored, and the command inherits that.")
    fake.script({"on": "initialize", "steps": [{"do": "hang"}]})
    with running("run", "fake", "hi") as process:
        wait_for(lambda: fake.requests("initialize"))
        process.send_signal(number)
        assert process.wait(30) == 128 + number
        assert b"Traceback" not in process.stderr.read()
    assert (survivors(fake), fake.turns) == ([], [])


def test_sigterm_is_heard_while_nobody_reads_stdout(fake):
    fake.script({"steps": [{"say": "x", "repeat": 1_000_000}, {"do": "stall"}]})
    with running("run", "fake", "hi") as process:
        process.stdout.read(1)
        process.terminate()
        assert (process.wait(30), process.stderr.read()) == (143, b"")
    assert survivors(fake) == []


@pytest.mark.parametrize("command", [["run", "fake", "hi"], ["models", "fake"]])
def test_a_closed_stdout_ends_it_quietly(fake, command):
    fake.script(STALL)
    reader, writer = os.pipe()
    os.close(reader)
    with running(*command, stdout=writer) as process:
        os.close(writer)
        assert (process.wait(30), process.stderr.read()) == (141, b"")
    assert survivors(fake) == []


@pytest.mark.slow
def test_no_commands_sends_a_slash_command_to_the_model(fake):
    assert "heard" not in cli("run", "fake-gemini", "/about").stdout
    assert fake.turns == []
    cli("run", "fake-gemini", "/about", "--no-commands")
    assert [turn.text.endswith("/about") for turn in fake.turns] == [True]


def test_text_that_the_provider_abandons_stays_out_of_a_pipe(fake):
    retry = {"think": "_[Stream interrupted. Retrying response...]_"}
    steps = [{"say": "Looking."}, {"tool": "Read"}, {"say": '{"a": "fir'}, retry]
    fake.script({"steps": [*steps, {"say": '{"a": "second"}'}]})
    assert cli("run", "fake-gemini", "hi").stdout == 'Looking.\n\n{"a": "second"}\n'


def test_only_a_failed_tool_shows_the_end_of_its_output(fake, cwd):
    (cwd / "log").write_text(f"{HOSTILE}\n{'x' * 100_000}end\n\n")
    steps = [{"shell": "echo fine"}, {"shell": "seq 9; cat log; exit 3"}]
    fake.script({"steps": steps})
    said = cli("run", "fake", "hi", "--permissions", "all", cwd=cwd).stderr
    before, _, after = said.partition("tool failed: seq 9; cat log; exit 3\n")
    assert "tool: echo fine\n" in before and "|" not in before
    ending = ["[6 earlier lines]", "7", "8", "9", DEFUSED, f"{'x' * 150} [...] {'x' * 147}end"]
    assert after.splitlines()[:-1] == [f"  | {line}" for line in ending]
