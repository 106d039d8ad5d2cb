import json
import shutil
from datetime import datetime

import anyio
import pytest

from acp_bridge import Bridge
from fake_providers import Fake
from tests.cli_support import cli, config_file, environment, json_lines, running

RUN = ("run", "fake", "again", "--session", "s")


@pytest.fixture
def saved(fake, cwd):
    """The session "s", after one turn."""
    choices = ("--model", "fake-large", "--option", "effort=high")
    return cli("run", "fake", "first", "--session", "s", *choices, cwd=cwd)


@pytest.mark.slow
def test_a_named_session_resumes_with_its_choices_directory_and_conversation(saved, fake, cwd):
    assert "session: s is new" in saved.stderr
    assert "is new" not in cli(*RUN).stderr
    turn = fake.turns[1]
    assert (turn.model, turn.effort, fake.starts[1].cwd) == ("fake-large", "high", str(cwd))
    assert "first" in str(turn.history)


@pytest.mark.slow
def test_choices_are_set_and_cleared_without_a_process(saved, fake):
    [change] = json_lines("set-model", "s", "fake-small")
    assert (change["status"], change["model"]) == ("deferred", "fake-small")
    cli("set-option", "s", "verbose=true")
    assert "s: model=fake-small verbose=true" in cli("set-option", "s", "effort", "--clear").stderr
    assert "blank" in cli("set-model", "s", "", status=2).stderr
    assert "either MODEL or --clear" in cli("set-model", "s", status=2).stderr
    assert len(fake.starts) == 1
    cli(*RUN)
    turn = fake.turns[1]
    assert (turn.model, turn.effort, turn.options["verbose"]) == ("fake-small", "low", True)


@pytest.mark.slow
def test_a_refused_choice_stays_until_it_is_cleared_as_advised(fake):
    assert "set-model s --clear" in cli(*RUN, "--model", "nope", status=3).stderr
    cli(*RUN, status=3)
    assert fake.turns == []
    cli("set-model", "s", "--clear")
    assert cli(*RUN).stdout == "fake-small heard: again\n"


@pytest.mark.slow
def test_another_provider_is_refused_until_a_switch_is_asked_for(saved, fake):
    other = ("run", "fake-codex", "again", "--session", "s")
    assert 'runs on "fake", not on "fake-codex"' in cli(*other, status=4).stderr
    assert len(fake.starts) == 1
    done = cli(*other, "--switch", "--model", "gpt-5.5")
    assert "does not carry over: effort=high" in done.stderr
    turn = Fake(fake.home, "fake-codex").turns[-1]
    assert turn.model == "gpt-5.5"
    assert "<user>first</user>" in turn.prompt[0]["text"]
    assert json_lines("sessions")[0]["provider"] == "fake-codex"


@pytest.mark.slow
def test_a_switch_is_the_way_on_from_a_lost_conversation(saved, fake):
    shutil.rmtree(fake.home)
    assert "Add --switch" in cli(*RUN, status=4).stderr
    cli(*RUN, "--switch", "--no-history")
    assert fake.turns[0].prompt == [{"type": "text", "text": "again"}]


@pytest.mark.slow
def test_rebind_is_the_way_past_a_changed_provider(saved, fake, tmp_path):
    config_file(tmp_path, '[providers.fake]\nidentity = "another"')
    assert "Add --rebind" in cli(*RUN, status=4).stderr
    assert "first" in cli("sessions", "show", "s").stdout
    cli(*RUN, "--rebind")
    assert fake.turns[1].model == "fake-large"
    assert "first" in str(fake.turns[1].history)


@pytest.mark.slow
def test_rebind_follows_a_renamed_provider(saved, tmp_path):
    config_file(tmp_path, '[providers.renamed]\nbase = "fake"')
    renamed = ("run", "renamed", "again", "--session", "s")
    cli(*renamed, status=4)
    assert json_lines(*renamed, "--rebind")[-1]["provider"] == "renamed"


@pytest.mark.slow
def test_a_session_follows_its_directory(saved, fake, cwd, tmp_path):
    moved = cwd.rename(tmp_path / "moved")
    assert "Add --cwd" in cli(*RUN, status=2).stderr
    cli(*RUN, "--cwd", moved)
    assert fake.starts[-1].cwd == str(moved)


@pytest.mark.slow
def test_sessions_are_forked_listed_shown_and_deleted(saved, fake, cwd):
    assert cli("sessions", "fork", "s", "copy", "--model", "fake-small").stdout == "copy\n"
    cli("run", "fake", "second", "--session", "copy")
    assert fake.turns[1].model == "fake-small"
    assert "first" in str(fake.turns[1].history)
    rows = [line.split() for line in cli("sessions").stdout.splitlines()[1:]]
    assert [[*row[:3], *row[5:]] for row in rows] == [
        ["s", "fake", "fake-large", str(cwd), "first"],
        ["copy", "fake", "fake-small", str(cwd), "first"],
    ]
    [shown] = json_lines("sessions", "show", "s")
    assert [said["text"] for said in shown["transcript"]] == ["first", "fake-large heard: first"]
    cli("sessions", "delete", shown["id"])
    assert [record["name"] for record in json_lines("sessions", "list")] == ["copy"]
    assert "`acp-bridge sessions`" in cli("sessions", "show", "s", status=4).stderr


@pytest.mark.slow
def test_the_last_use_is_listed_and_shown_with_the_title(saved, tmp_path):
    [record] = json_lines("sessions")
    long_ago = "2020-02-03T04:05:00Z"

    async def backdate():
        async with Bridge() as bridge:
            await bridge.delete_session("s")
            await bridge.restore_session(record | {"created_at": long_ago})

    anyio.run(backdate)
    used = f"{datetime.fromisoformat(record['updated_at']):%Y-%m-%d %H:%M}"
    env = environment(TZ="UTC")
    listed = cli("sessions", env=env).stdout
    assert used in listed and "2020-02-03" not in listed
    facts = [
        " ".join(line.split()) for line in cli("sessions", "show", "s", env=env).stdout.split("\n")
    ]
    assert {"title first", "created 2020-02-03 04:05", f"last used {used}"} <= set(facts)


@pytest.mark.slow
def test_several_sessions_are_deleted_unless_one_is_mistyped(saved):
    for name in ("t", "u"):
        cli("sessions", "fork", "s", name)
    said = cli("sessions", "delete", "s", "tt", "t", "uu", status=4).stderr
    assert 'name "tt" or "uu". Nothing was deleted.' in said
    first, _, _ = json_lines("sessions")
    deleted = json_lines("sessions", "delete", "s", "t", "s", first["id"])
    assert deleted == [{"deleted": "s"}, {"deleted": "t"}]
    assert [record["name"] for record in json_lines("sessions")] == ["u"]


@pytest.mark.slow
def test_a_delete_that_fails_midway_says_which_sessions_are_left(saved, fake):
    for name in ("t", "u"):
        cli("sessions", "fork", "s", name)
    fake.script({"steps": [{"say": "so far\n"}, {"wait": "go"}]})
    with running(*RUN) as process:
        process.stdout.readline()
        said = cli("sessions", "delete", "t", "s", "u", status=4).stderr
        fake.release("go")
        assert process.wait(30) == 0
    assert said.startswith("Deleted t.\nNot deleted: s, u.\nerror: ")
    assert [record["name"] for record in json_lines("sessions")] == ["s", "u"]


@pytest.mark.slow
def test_the_state_directory_may_be_named_before_or_after_a_sub_command(fake, tmp_path):
    elsewhere = ("--state-dir", tmp_path / "elsewhere")
    cli(*RUN, *elsewhere)
    assert "No sessions" in cli("sessions").stderr
    assert len(json_lines("sessions", *elsewhere, "list")) == 1
    assert len(json_lines("sessions", "list", *elsewhere)) == 1


@pytest.mark.slow
def test_a_running_session_cannot_be_changed_from_outside(fake):
    fake.script({"steps": [{"say": "so far\n"}, {"wait": "go"}]})
    with running(*RUN) as process:
        process.stdout.readline()
        [line] = json_lines("set-model", "s", "fake-large", status=4)
        fake.release("go")
        assert (line["error"]["kind"], process.wait(30)) == ("session_busy", 0)


@pytest.mark.slow
def test_a_providers_own_conversation_is_listed_and_adopted(saved, fake, cwd, tmp_path):
    assert json_lines("sessions", "adoptable", "fake", cwd=tmp_path) == []
    [found] = json_lines("sessions", "adoptable", "fake", "--all", cwd=tmp_path)
    assert found["id"] in cli("sessions", "adoptable", "fake", cwd=cwd).stdout
    flags = ("--adopt", found["id"], "--add-dir", str(tmp_path), "--on-lost", "transcript")
    for _ in range(2):
        cli("run", "fake", "again", "--session", "t", *flags, cwd=cwd)
    assert fake.turns[-1].history[0] == "first"
    assert fake.requests("session/resume")[-1]["additionalDirectories"] == [str(tmp_path)]
    assert "--add-dir cannot change" in cli(*RUN, "--add-dir", str(tmp_path), status=2).stderr


@pytest.mark.postgres
@pytest.mark.slow
def test_the_store_is_chosen_by_its_flag_or_else_by_the_variable(postgres_url, tmp_path):
    def names(*flags, **variables):
        listed = cli("sessions", "list", "--json", *flags, env=environment(**variables))
        return [json.loads(line)["name"] for line in listed.stdout.splitlines()]

    store, state_dir = ("--store", postgres_url), ("--state-dir", str(tmp_path / "other"))
    cli("run", "fake", "hi", "--session", "shared", *store, *state_dir, "--lease-seconds", "20")
    assert names(ACP_BRIDGE_STORE=postgres_url) == ["shared"]
    assert names(*state_dir, ACP_BRIDGE_STORE=postgres_url) == []
    assert "postgresql://" in cli("sessions", "list", "--store", "sessions.db", status=2).stderr
