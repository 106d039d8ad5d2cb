"""Bad scripts are explained, and the manual's do what it says."""

import re
import subprocess

import pytest

from fake_providers import Fake
from tests import raw_client
from tests.raw_client import current
from tests.support import ROOT

connect = raw_client.connect
MANUAL = (ROOT / "docs/reference/fakes.md").read_text()
FIRST, RESHAPED, LYING, MISTIMED, FORGETFUL, HOSTILE = re.findall(
    r"```json\n(.*?)```", MANUAL, re.S
)


@pytest.fixture
def playing(fake, connect):
    """A client of a fake that plays this script, from a file with a BOM and CRLF."""

    def playing(script):
        (path := fake.home / "elsewhere.json").write_text(script, "utf-8-sig", newline="\r\n")
        return connect(fake, "--script", str(path))

    return playing


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ('{"rule": []}', 'script has no key "rule". Did you mean "rules"?'),
        (
            '{"rules": [{"steps": [{"sya": ""}]}]}',
            'steps[0] has no step "sya". Did you mean "say"?',
        ),
        ('{"rules": [{"on": "session/promt"}]}', 'Did you mean "session/prompt"?'),
        ('{"rules": [{"times": "1"}]}', "rules[0].times must be a whole number"),
        ('{"rules": [{"steps": [{"delay": -1}]}]}', "delay must be 0 or more"),
        ('{"rules": [{"steps": [{"error": {"code": 1}}]}]}', 'error needs "message"'),
        ("{", "line 1 column 2"),
    ],
)
def test_a_bad_script_is_explained(fake, connect, script, complaint):
    client = connect(fake)
    (fake.home / "script.json").write_text(script)
    assert complaint in client.prompt()["error"]["message"]
    run = subprocess.run(fake.command, env=fake.env, input="", capture_output=True, text=True)
    assert run.returncode == 2 and complaint in run.stderr


def test_the_manual_names_every_member_of_a_fake(fake):
    members = [name for name in [*vars(Fake), *vars(fake)] if not name.startswith("_")]
    assert [name for name in members if not re.search(rf"`{name}[`(]", MANUAL)] == []


def test_the_first_script_writes_on_a_match_and_greets_once(fake, playing):
    client = playing(FIRST)
    client.choice = "allow"
    client.prompt("write")
    assert (fake.home / "notes.txt").read_text() == "hi"
    for answer in ("Hello", "fake-small heard: hi"):
        client.prompt()
        assert client.text == answer


def test_the_recipe_for_other_options(playing):
    client = playing(RESHAPED)
    assert current(client.offer) == {"model": "fake-small", "mode": "auto", "depth": "low"}
    assert "depth" not in current(client.set("model", "fake-tiny"))
    assert client.open("fork", client.session)["error"]["code"] == -32601


def test_the_recipe_for_an_ignored_switch_and_a_lie(fake, playing):
    client = playing(LYING)
    assert current(client.set("model", "fake-large"))["model"] == "fake-small"
    client.prompt()
    assert (client.text, fake.turns[0].model) == ("fake-large heard: hi", "fake-small")


def test_the_recipe_for_output_at_the_wrong_time(playing):
    client = playing(MISTIMED)
    assert client.text == "early"
    client.start_prompt()
    client.cancel()
    assert (client.reply()["result"]["stopReason"], client.text) == ("end_turn", "")
    assert client.read()["params"]["update"]["content"]["text"] == "late"


def test_the_recipe_for_sessions_that_are_not_there(playing):
    client = playing(FORGETFUL)
    assert "result" in client.open("fork", client.session)
    assert client.open("load", client.session)["result"] == {}
    assert client.prompt()["error"]["code"] == -32002
    client.open("resume", client.session)
    assert client.prompt()["result"]["stopReason"] == "end_turn"


@pytest.mark.slow
def test_the_recipe_for_a_hostile_wire(playing):
    client = playing(HOSTILE)
    client.start_prompt()
    noise, glued, half, _, invalid, huge = (client.process.stdout.readline() for _ in range(6))
    assert (noise, glued[:5]) == (b"Loading...\n", b"\x1b[0m{")
    assert rb'"\ud83d"' in half and b'"\xff"' in invalid and len(huge) > 10_000_000
