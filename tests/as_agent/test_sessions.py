"""Loading, listing, forking, rewinding and deleting sessions through the agent."""

import pytest

from tests.as_agent.editor import Refused, current, editor, pickers
from tests.cli_support import cli, config_file, json_lines
from tests.support import is_running

SERVERS = [
    {"name": "local", "command": "/bin/true", "args": [], "env": [{"name": "A", "value": "b"}]},
    {"type": "http", "name": "remote", "url": "http://127.0.0.1:1/never-called", "headers": []},
]


def test_load_replays_the_history_with_its_tool_calls_and_resume_does_not(fake, cwd):
    fake.script({"match": "one", "steps": [{"shell": "echo walrus"}, {"say": "Ran it."}]})
    with editor("fake") as client:
        session, _ = client.new(cwd)
        client.say(session, "one")
        client.choose(session, "model", "fake:fake-large")
        client.say(session, "two")
    starts = len(fake.starts)
    with editor("fake") as client:
        shown = pickers(client.open("load", session, cwd))
        assert current(shown)["model"] == "fake:fake-large" and len(fake.starts) == starts
        prompt, call, answer, *rest = client.updates()
        assert (prompt["content"]["text"], answer["content"]["text"]) == ("one", "Ran it.")
        assert (call["status"], call["rawOutput"]["output"]) == ("completed", "walrus\n")
        assert [each["content"]["text"] for each in rest[:2]] == ["two", "fake-large heard: two"]
        client.check()
        client.open("resume", session, cwd)
        assert not client.updates("user_message_chunk")
        client.say(session, "three")
    assert fake.turns[-1].history[0] == "one"


def test_the_clients_servers_reach_each_provider_and_tie_the_session_to_nobody(fake, cwd):
    with editor("fake", "fake-claude") as client:
        session, _ = client.new(cwd, SERVERS)
        client.say(session, "one")
        assert fake.requests("session/new")[-1]["mcpServers"] == SERVERS
        client.open("resume", session, cwd, SERVERS[:1])
        client.say(session, "two")
        assert fake.requests("session/resume")[-1]["mcpServers"] == SERVERS[:1]
        client.choose(session, "model", "fake-claude:sonnet")
        assert fake.requests("session/new")[-1]["mcpServers"] == SERVERS[:1]
        client.say(session, "three")
    cli("run", "--session", session, "four", cwd=cwd)
    assert fake.turns[-1].history[-1].endswith("heard: three")


def test_a_session_of_another_set_up_is_loaded_only_with_rebind(fake, cwd, tmp_path):
    cli("run", "fake", "one", "--session", "s", cwd=cwd)
    [session] = [record["id"] for record in json_lines("sessions")]
    config_file(tmp_path, "[providers.fake]\nsystem_prompt = 'Be brief.'\n")
    with editor("fake") as client, pytest.raises(Refused, match="add --rebind"):
        client.open("load", session, cwd)
    with editor("fake", "--rebind") as client:
        assert current(pickers(client.open("load", session, cwd)))["model"] == "fake:fake-small"
        client.say(session, "two")
    assert fake.turns[-1].history[0] == "one"


def test_list_has_a_directorys_sessions_with_the_last_used_first(cwd, tmp_path):
    (link := tmp_path / "link").symlink_to(cwd)
    with editor("fake") as client:
        first, second, elsewhere = (client.new(place)[0] for place in (link, cwd, tmp_path))
        client.say(first, "Fix the walrus.")
        found = client.call("session/list", cwd=str(link))["sessions"]
        assert [(each["sessionId"], each["title"], each["cwd"]) for each in found] == [
            (first, "Fix the walrus.", str(link)),
            (second, None, str(link)),
        ]
        for _ in range(2):
            client.call("session/delete", sessionId=first)
        found = client.call("session/list")["sessions"]
        assert [each["sessionId"] for each in found] == [elsewhere, second]
        with pytest.raises(Refused) as refused:
            client.open("load", first, cwd)
        assert refused.value.code == -32002


@pytest.mark.parametrize("is_open", [True, False])
def test_a_fork_has_the_conversation_and_the_choices_and_shares_nothing(fake, cwd, is_open):
    with editor("fake") as client:
        source, _ = client.new(cwd, SERVERS)
        client.choose(source, "model", "fake:fake-large")
        client.say(source, "one")
        if not is_open:
            client.call("session/close", sessionId=source)
        reply = client.open("fork", source, cwd, SERVERS[:1])
        assert current(pickers(reply))["model"] == "fake:fake-large"
        client.say(reply["sessionId"], "two")
        assert fake.requests("session/resume")[-1]["mcpServers"] == SERVERS[:1]
        client.open("resume", source, cwd, SERVERS)
        client.say(source, "three")
    assert [turn.history[::2] for turn in fake.turns] == [[], ["one"], ["one"]]


def test_close_cancels_the_turn_and_ends_the_provider(fake, cwd):
    fake.script({"steps": [{"say": "Working."}, {"do": "stall"}]})
    with editor("fake") as client:
        session, _ = client.new(cwd)
        prompt = client.ask(session, "one")
        client.until(lambda message: "Working." in str(message))
        client.call("session/close", sessionId=session)
        assert client.reply(prompt)["stopReason"] == "cancelled"
        assert not is_running(fake.turns[0].pid)
        with pytest.raises(Refused, match="Load it"):
            client.say(session, "two")


def test_rewind_is_a_command_that_undoes_turns(fake, cwd):
    with editor("fake-claude") as client:
        session, _ = client.new(cwd)
        offered = client.until(lambda message: "availableCommands" in str(message))
        names = [each["name"] for each in offered["params"]["update"]["availableCommands"]]
        assert names[0] == "rewind" and "compact" in names
        assert client.say(session, "/rewind") == "There is no turn to undo."
        for text in ("one", "two", "three", "four"):
            client.say(session, text)
        for mistake in ("0", "5", "two", "1 1", "--force", "--files", "is broken, fix it"):
            with pytest.raises(Refused, match="Nothing was undone"):
                client.say(session, f"/rewind {mistake}")
        assert '"four"' in client.say(session, "/rewind")
        assert "Undid 2 turns" in client.say(session, " /rewind 2\n")
        client.say(session, "/rewinding")
    assert len(fake.turns) == 5 and fake.turns[-1].text.endswith("/rewinding")
    assert fake.turns[-1].history[::2] == ["one"]


def test_rewind_puts_files_back_only_when_asked_and_spares_later_edits(fake, cwd):
    fake.script({"steps": [{"permission": "Write", "write": "notes.txt", "content": "theirs"}]})
    (notes := cwd / "notes.txt").write_text("first")
    with editor("fake", "--checkpoints") as client:
        session, _ = client.new(cwd)
        client.say(session, "one")
        notes.write_text("mine")
        with pytest.raises(Refused, match="add --force to /rewind"):
            client.say(session, "/rewind --files")
        assert notes.read_text() == "mine"
        assert "notes.txt" in client.say(session, "/rewind --files --force")
        assert notes.read_text() == "first"
        client.say(session, "two")
        assert "No file was put back." in client.say(session, "/rewind")
        assert notes.read_text() == "theirs"


def test_calls_that_are_sent_without_waiting_keep_their_order(fake, cwd):
    with editor("fake") as client:
        session, _ = client.new(cwd)
        where = {"sessionId": session, "cwd": str(cwd), "mcpServers": []}
        client.send("session/close", sessionId=session)
        client.send("session/resume", **where)
        assert client.say(session, "one") == "fake-small heard: one"
        client.send("session/load", **where)
        client.send("session/close", sessionId=session)
        with pytest.raises(Refused, match="is not open"):
            client.say(session, "two")


def test_a_load_during_a_question_cancels_the_turn_and_replays_it(fake, cwd):
    fake.script({"steps": [{"say": "May I?"}, {"permission": "Write"}]})
    with editor("fake") as client:
        client.answerers.clear()
        session, _ = client.new(cwd)
        prompt = client.ask(session, "one")
        client.until(lambda message: message.get("method") == "session/request_permission")
        client.open("load", session, cwd)
        assert client.reply(prompt)["stopReason"] == "cancelled"
        assert client.text("user_message_chunk") == "one"


@pytest.mark.parametrize("method", ["load", "delete"])
def test_a_name_is_not_taken_for_an_id(cwd, method):
    cli("run", "fake", "one", "--session", "s", cwd=cwd)
    with editor("fake") as client, pytest.raises(Refused, match="Give its id"):
        client.open(method, "s", cwd)


@pytest.mark.parametrize("method", ["load", "fork", "close"])
def test_a_switch_that_waits_for_a_turn_comes_before_a_later_call(fake, cwd, method):
    fake.script({"times": 1, "steps": [{"say": "Working."}, {"do": "stall"}]})
    with editor("fake", "fake-codex", "--rebind") as client:
        session, _ = client.new(cwd)
        client.ask(session, "one")
        client.until(lambda message: "Working." in str(message))
        fields = {"configId": "model", "value": "fake-codex:gpt-5.5"}
        switch = client.send("session/set_config_option", sessionId=session, **fields)
        later = client.send(f"session/{method}", sessionId=session, cwd=str(cwd), mcpServers=[])
        if method == "fork":
            client.notify("session/cancel", sessionId=session)
        client.reply(switch)
        session = client.reply(later).get("sessionId", session)
        shown = current(pickers(client.open("resume", session, cwd)))
        assert shown["model"] == "fake-codex:gpt-5.5"
