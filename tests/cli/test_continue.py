"""`run --continue`."""

import anyio
import pytest

from acp_bridge import Bridge
from fake_providers import Fake
from tests.cli_support import DEFUSED, HOSTILE, cli, json_lines

pytestmark = pytest.mark.slow


def save(cwd, prompt=None, provider="fake", **fields):
    """The id of a new session, which has had a turn if there is a prompt."""

    async def work():
        async with Bridge() as bridge:
            session = await bridge.create_session(provider, cwd=cwd, **fields)
            if prompt:
                await session.prompt(prompt)
            return session.id

    return anyio.run(work)


def test_it_takes_the_session_that_was_last_used_here(fake, cwd, tmp_path):
    save(cwd, "first", name="older", model="fake-large")
    save(cwd, "second", name="newer")
    cli("run", "--session", "older", "third")
    save(cwd)  # as an editor does when it opens a window
    save(tmp_path, "elsewhere")
    done = cli("run", "--continue", "again", cwd=cwd)
    assert done.stderr.startswith("session: continuing older on fake: first\nmodel: ")
    turn = fake.turns[-1]
    assert (turn.text, turn.model, turn.history[0]) == ("again", "fake-large", "first")


def test_a_session_with_no_name_is_found_through_a_link_and_named_in_hints(fake, cwd, tmp_path):
    session_id = save(cwd, "first")
    (link := tmp_path / "link").symlink_to(cwd)
    result = json_lines("run", "-c", "--cwd", link, stdin=b"again", cwd=tmp_path)[-1]
    assert (result["session_id"], fake.turns[-1].history[0]) == (session_id, "first")
    said = cli("run", "-c", "hi", "--model", "nope", cwd=cwd, status=3).stderr
    assert f"acp-bridge set-model {session_id} --clear" in said
    [record] = json_lines("sessions")
    assert (record["name"], record["cwd"]) == (None, str(cwd))


def test_a_session_with_no_turn_will_do_if_there_is_no_other(fake, cwd):
    save(cwd)
    save(cwd, name="latest", model="fake-large")
    assert "continuing latest on fake\n" in cli("run", "-c", "hi", cwd=cwd).stderr
    assert fake.turns[0].model == "fake-large"


def test_a_fork_has_had_the_turns_of_its_source(fake, cwd):
    save(cwd, HOSTILE, name="s")
    cli("sessions", "fork", "s", "copy")
    said = cli("run", "-c", "hi", cwd=cwd).stderr
    assert "continuing copy on fake: " in said
    assert DEFUSED[-20:] in said and "\x1b" not in said


def test_a_provider_narrows_the_choice_unless_the_session_is_to_switch_to_it(fake, cwd):
    save(cwd, "first", name="older")
    save(cwd, "second", "fake-codex", name="newer")
    cli("run", "fake", "again", "-c", cwd=cwd)
    assert fake.turns[-1].history[0] == "first"
    said = cli("run", "fake-claude", "hi", "-c", cwd=cwd, status=4).stderr
    assert "no saved session on fake-claude" in said and "--switch" in said
    cli("run", "fake-claude", "hi", "-c", "--switch", cwd=cwd)
    assert "<user>first</user>" in Fake(fake.home, "fake-claude").turns[-1].text
    assert [record["provider"] for record in json_lines("sessions")] == [
        "fake-claude",
        "fake-codex",
    ]


def test_it_needs_a_saved_session_and_cannot_go_with_a_named_one(fake, cwd):
    error = json_lines("run", "fake", "hi", "-c", cwd=cwd, status=4)[-1]["error"]
    assert error["kind"] == "session_not_found"
    assert str(cwd) in error["message"] and "--session NAME` saves one" in error["message"]
    said = cli("run", "fake", "hi", "-c", "-s", "s", status=2).stderr
    assert "--continue cannot go with --session" in said
    assert (fake.starts, json_lines("sessions")) == ([], [])
