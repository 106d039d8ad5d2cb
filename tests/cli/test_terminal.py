import re
import shlex

import pytest
from rich.cells import cell_len

from tests.cli_support import DEFUSED, HOSTILE, Terminal, cli, emulating

QUESTION = "Allow? ["
KQUEUE = """
import errno, os, selectors

class Selector(selectors.DefaultSelector):
    def register(self, file, events, data=None):
        if os.isatty(file if isinstance(file, int) else file.fileno()):
            raise OSError(errno.EINVAL, "Invalid argument")
        return super().register(file, events, data)

selectors.DefaultSelector = Selector
"""


@pytest.fixture
def notes(fake, cwd, monkeypatch):
    """The file that the fake asks to write."""
    monkeypatch.chdir(cwd)
    asks = {"permission": HOSTILE, "input": {"command": "rm x\rls"}, "write": "notes"}
    fake.script({"steps": [{"say": "Let me"}, {"touch": "asking"}, asks | {"content": "hi"}]})
    return cwd / "notes"


@pytest.mark.parametrize(
    ("keys", "granted"), [("y\n", True), ("a\n", True), ("\n", False), ("\x04", False)]
)
def test_a_question_shows_what_is_asked_and_only_yes_grants_it(notes, keys, granted):
    with Terminal('"$@" run fake hi', NO_COLOR="1") as terminal:
        terminal.expect(QUESTION)
        terminal.type(keys)
        screen = terminal.finish()
    assert f"Let me\nPermission needed (edit):\n  | {DEFUSED}\n  | path: {notes}\n" in screen
    assert r"  | command: rm x\rls" in screen
    assert notes.exists() == granted


def test_the_question_is_asked_although_stdin_and_stdout_are_pipes(notes):
    with Terminal('echo hi | "$@" run fake | cat') as terminal:
        terminal.expect(QUESTION)
        terminal.type("y\n")
        terminal.finish()
    assert notes.exists()


def test_keys_typed_before_the_question_do_not_answer_it(notes):
    with Terminal('"$@" run fake hi') as terminal:
        terminal.type("y\n")
        terminal.expect(QUESTION)
        terminal.type("n\n")
        terminal.finish()
    assert not notes.exists()


def test_ctrl_c_at_the_question_cancels_the_turn(fake, notes):
    with Terminal('exec "$@" run fake hi') as terminal:
        terminal.expect(QUESTION)
        terminal.type("\x03")
        assert "stopped: cancelled" in terminal.finish(130)
    assert [answer["result"] for answer in fake.answers] == [{"outcome": {"outcome": "cancelled"}}]
    assert not notes.exists()


@pytest.mark.parametrize(("keys", "status"), [("y\n", 0), ("\x03", 130)])
def test_the_question_works_where_the_event_loop_cannot_poll_a_terminal(
    notes, tmp_path, keys, status
):
    with Terminal('exec "$@" run fake hi', **emulating(tmp_path, KQUEUE)) as terminal:
        terminal.expect(QUESTION)
        terminal.type(keys)
        terminal.finish(status)
    assert notes.exists() == (status == 0)


@pytest.mark.slow
def test_a_timeout_ends_a_question_that_nobody_answers(notes):
    with Terminal('exec "$@" run fake hi --timeout 5') as terminal:
        assert QUESTION in terminal.finish(6)
    assert not notes.exists()


def announced(**fields):
    return {"update": {"sessionUpdate": "tool_call", "toolCallId": "c", **fields}}


def answered(keys):
    """The screen of a run whose one question gets these keys."""
    with Terminal('"$@" run fake hi', NO_COLOR="1") as terminal:
        terminal.expect(QUESTION)
        terminal.type(keys)
        return terminal.finish()


@pytest.mark.parametrize(("keys", "line"), [("y\n", "tool: make"), ("n\n", "tool refused: make")])
def test_a_call_that_is_in_progress_before_its_question_is_told_of_only_after_it(fake, keys, line):
    early = announced(title="make", status="in_progress")
    fake.script({"steps": [early, {"delay": 0.02}, {"permission": "make", "id": "c"}]})
    before, _, after = answered(keys).partition(QUESTION)
    assert "tool" not in before
    assert [each for each in after.splitlines() if each.startswith("tool")] == [line]


def test_a_call_that_asks_nothing_is_told_of_while_it_runs(fake):
    fake.script({"steps": [announced(title="make", status="in_progress"), {"wait": "go"}]})
    with Terminal('"$@" run fake hi') as terminal:
        terminal.expect("tool: make")
        fake.release("go")
        terminal.finish()


@pytest.mark.parametrize(
    ("on_disk", "old", "new", "shown"),
    [
        (None, None, "a\nb\n", ["@@ -0,0 +1,2 @@", "+a", "+b"]),
        (b"a\nb\n", "b", HOSTILE, ["@@ -1 +1 @@", "-b", f"+{DEFUSED}"]),
        (b"a\nb\n", None, "a\nc\n", ["@@ -1,2 +1,2 @@", " a", "-b", "+c"]),
        (b"\xff\x00", None, "a\n", ["@@ -0,0 +1 @@", "+a"]),
    ],
    ids=["new", "edited", "overwritten", "binary"],
)
def test_a_question_to_write_shows_a_diff_and_only_the_inputs_that_it_lacks(
    fake, cwd, on_disk, old, new, shown
):
    path = cwd / "notes"
    if on_disk:
        path.write_bytes(on_disk)
    diff = {"type": "diff", "path": str(path), "oldText": old, "newText": new}
    given = {"file_path": str(path), "old_string": old, "content": new, "replace_all": True}
    asks = {"permission": "Write", "id": "c", "kind": "edit", "input": given}
    fake.script({"steps": [announced(content=[diff]), asks]})
    lines = re.findall(r"^  \| (.*)", answered("n\n"), re.MULTILINE)
    if on_disk == b"\xff\x00":
        assert "replaces all that the file holds" in lines.pop(2)
    assert lines == ["Write", "replace_all: true", f"--- {path}", f"+++ {path}", *shown]


def test_a_diff_hides_no_command_and_a_relative_path_may_not_be_new(fake):
    diff = {"type": "diff", "path": "notes", "newText": "rm -rf build"}
    asks = {"permission": "Run", "id": "c", "input": {"command": "rm -rf build", "erase": "notes"}}
    fake.script({"steps": [announced(content=[diff]), asks]})
    screen = answered("n\n")
    assert "command: rm -rf build" in screen and "erase: notes" in screen
    assert "replaces all that the file holds" in screen


def test_a_spinner_shows_until_the_provider_has_started(fake):
    fake.script({"on": "initialize", "steps": [{"wait": "go"}]})
    with Terminal('"$@" run fake hi') as terminal:
        terminal.expect("Starting fake")
        fake.release("go")
        after = terminal.finish().rpartition("Starting fake")[2]
    assert "\x1b[?25h" in after  # the cursor is back
    assert "\x1b[2Kfake-small heard: hi\n" in after


def test_a_missing_prompt_does_not_wait_for_the_keyboard():
    with Terminal('"$@" run fake') as terminal:
        assert "Missing argument 'PROMPT'" in terminal.finish(2)


@pytest.mark.slow
def test_nothing_from_a_provider_drives_the_terminal_and_no_color_is_honoured(fake):
    steps = [{"think": HOSTILE}, {"tool": HOSTILE}, {"warn": HOSTILE}, {"say": HOSTILE}]
    fake.script(
        {"match": "crash", "steps": [{"crash": 1, "stderr": "\x9b2J\x08[/oops]"}]},
        {"report": HOSTILE, "steps": steps},
        models={HOSTILE: {}},
    )
    commands = ["run fake hi -v -s s -m fake-large", "sessions show s", "models fake"]
    line = "; ".join(f'"$@" {command}' for command in [*commands, "run fake crash"])
    with Terminal(line, NO_COLOR="1", COLUMNS="300") as terminal:
        screen = terminal.finish(1)
    for lead in ("thought: ", "tool: ", "warning: ", "\n", "model: ", "assistant (", "\n  "):
        assert lead + DEFUSED in screen
    assert DEFUSED in screen.partition("MODEL")[2]
    assert "[/oops]" in screen.partition("error:")[2]
    spinner_codes = r"\x1b\[(\?25[hl]|2K|1A)|\r"
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", re.sub(spinner_codes, "", screen))


@pytest.mark.slow
def test_a_narrow_listing_keeps_ids_whole(fake):
    cli("run", "fake", "hi", "--session", name := "a-session-with-a-rather-long-name")
    with Terminal(f'"$@" sessions; "$@" sessions show {shlex.quote(name)}x', COLUMNS="80") as shell:
        screen = shell.finish(4)
    assert f"\n{name}  20" in screen
    assert "\x1b[31merror: " in screen


@pytest.mark.slow
def test_a_listing_fits_80_columns_and_no_title_or_directory_drives_the_terminal(fake, tmp_path):
    (folder := tmp_path / "a\x1b[2Jb").mkdir()
    cli("run", "fake", "\u202e\x1b[2J" + "語" * 70, "--session", "s", cwd=folder)
    unnamed = cli("sessions", "fork", "s").stdout.strip()
    with Terminal('"$@" sessions', COLUMNS="80", NO_COLOR="1") as terminal:
        header, named, place, fork, _ = terminal.finish().splitlines()
    assert header.split() == ["SESSION", "LAST", "USED", "TITLE"]
    assert (named.split()[0], fork.split()[0]) == ("s", unnamed)
    assert "\\u202e\ufffd[2J語語" in fork and fork.endswith("…")
    assert cell_len(named) == cell_len(fork) == 80
    assert place == f"  fake in {tmp_path}/a\\x1b[2Jb"
