"""The Python programs in docs/examples, run as their users run them."""

import hashlib
import re
import subprocess
import sys

import anyio
import pytest

from tests.support import ROOT, survivors, until

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture
def start(cwd):
    children = []

    def start(example, *arguments):
        command = [sys.executable, EXAMPLES / example, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen(command, cwd=cwd, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def output(child):
    stdout, stderr = child.communicate(timeout=60)
    assert child.returncode == 0, stderr
    return stdout.splitlines()


def profiles_of_turns(fake):
    profiles = {entry["pid"]: entry["profile"] for entry in fake.entries("start")}
    return [profiles[turn.pid] for turn in fake.turns]


def test_three_providers_are_in_their_turns_at_the_same_time(start, fake):
    fake.script({"match": "Why?", "steps": [{"wait": "go"}, {"say": "Because."}]})
    child = start("three_providers.py", "Why?")
    anyio.run(until, lambda: len(fake.turns) == 3)
    fake.release("go")
    assert [re.sub(r" \(.*\)", "", line) for line in sorted(output(child))] == [
        f"{profile}: Because." for profile in sorted(profiles_of_turns(fake))
    ]
    assert len(set(profiles_of_turns(fake))) == 3 and not survivors(fake)


def test_one_of_three_providers_failing_leaves_the_other_answers(start, fake):
    fake.script({"match": "Why?", "times": 1, "steps": [{"crash": 1}]})
    lines = output(start("three_providers.py", "Why?"))
    assert sum("failed (provider_crashed)" in line for line in lines) == 1
    assert sum(line.endswith("heard: Why?") for line in lines) == 2


@pytest.mark.slow
def test_the_threaded_runtime_goes_on_after_a_restart_with_a_new_key(start, fake, cwd, tmp_path):
    keys = ["first-secret-key", "second-secret-key"]
    (cwd / "key.txt").write_text(keys[0])
    output(start("threaded_runtime.py", "one", "a", "b", "--model", "fake-large"))
    (cwd / "key.txt").write_text(keys[1])
    lines = output(start("threaded_runtime.py", "two", "a", "b"))

    assert lines == ["a: fake-large heard: two", "b: fake-large heard: two"]
    before, after = fake.turns[:2], fake.turns[2:]
    assert len({turn.session_id for turn in before}) == 2
    assert {turn.session_id for turn in after} == {turn.session_id for turn in before}
    assert all("fake-large heard: one" in str(turn.history) for turn in after)
    assert [process.env["FAKE_API_KEY"] for process in fake.starts] == [
        hashlib.sha256(key.encode()).hexdigest() for key in keys for _ in "ab"
    ]
    assert b"secret-key" not in (cwd / "runtime.db").read_bytes()
    assert not (tmp_path / "state").exists()
    assert len((EXAMPLES / "threaded_runtime.py").read_text().splitlines()) < 100


def test_the_fallback_passes_a_rate_limit_and_a_dead_provider_with_the_conversation(start, fake):
    fake.script(
        {"match": "second", "times": 1, "api_error": 429},
        {"on": "initialize", "skip": 1, "times": 1, "steps": [{"crash": 1}]},
        {"match": "first", "times": 1, "steps": [{"say": "The word is plum."}]},
    )
    lines = output(start("fallback.py", "first", "second"))
    assert lines[0] == "fake-claude: The word is plum."
    assert re.fullmatch("fake-gemini: .* heard: second", lines[1])
    started = [entry["profile"] for entry in fake.entries("start")]
    assert started == ["fake-claude", "fake-codex", "fake-gemini"]
    assert profiles_of_turns(fake)[-1] == "fake-gemini"
    assert "The word is plum." in str(fake.turns[-1].prompt)


def test_the_fallback_does_not_repeat_a_prompt_after_a_tool_has_run(start, fake):
    fake.script({"steps": [{"tool": "Deploy"}, {"crash": 1}]})
    child = start("fallback.py", "deploy")
    assert "BridgeError" in child.communicate(timeout=60)[1] and child.returncode == 1
    assert profiles_of_turns(fake) == ["fake-claude"]


def test_three_agents_are_compared_and_one_tries_again_on_another_model(start, fake, cwd):
    who = ["-c", "user.name=a", "-c", "user.email=a"]
    subprocess.run(["git", "init", "-q", cwd], check=True)
    subprocess.run(["git", *who, "commit", "-qm", "first", "--allow-empty"], cwd=cwd, check=True)
    fake.script({"match": "Greet", "steps": [{"shell": "echo hello >> greeting"}]})
    lines = output(start("compare.py", "Greet"))
    assert lines.count("+hello") == 4 and "== undid 1 of 1 changes" in lines
    first, again = (line for line in lines if line.startswith("== fake-claude on"))
    assert first.split()[3] != again.split()[3] and "$" in again
    assert fake.turns[-1].history == []
    assert (cwd.parent / "attempts/fake-claude/greeting").read_text() == "hello\n"
    assert len((EXAMPLES / "compare.py").read_text().splitlines()) < 60
