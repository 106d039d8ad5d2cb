"""What a client is told during a turn, and what it is asked."""

import base64
import json

import pytest

from tests.as_agent.editor import (
    FORM,
    PERMISSION,
    Refused,
    current,
    editor,
    pick,
    pickers,
    text_block,
)
from tests.cli_support import wait_for

WRITE = {"permission": "Write notes", "write": "notes.txt", "content": "hi"}
NOTICES = {"session": {"notices": {}}}


def is_question(message):
    return message.get("method") == PERMISSION


def test_a_turn_has_its_plan_tool_calls_commands_and_usage(fake, cwd):
    commands = [{"name": "review", "input": {"hint": "what"}}, {"name": "rewind"}]
    announce = {"sessionUpdate": "available_commands_update", "availableCommands": commands}
    steps = [{"think": "Hm."}, {"plan": ["Look"]}, {"update": announce}]
    fake.script({"steps": [*steps, {"shell": "echo '```'; exit 3"}, {"say": ["Do", "ne."]}]})
    with editor("fake") as client:
        session, _ = client.new(cwd)
        for _ in range(2):
            reply = client.reply(client.ask(session, "Look\naround."))
        assert reply["stopReason"] == "end_turn" and reply["usage"]["outputTokens"] > 0
        assert reply["_meta"]["acp-bridge"]["model"] == "fake-small"
        assert client.text("agent_message_chunk") == "Done.Done."
        assert client.text("agent_thought_chunk") == "Hm.Hm."
        assert client.updates("plan")[0]["entries"][0]["content"] == "Look"
        assert client.updates("usage_update")[-1]["cost"] == {"amount": 0.5, "currency": "USD"}
        assert client.updates("session_info_update")[-1]["title"] == "Look around."
        ours, theirs = client.updates("available_commands_update")[-1]["availableCommands"]
        assert ours["name"] == "rewind" and theirs["input"] == {"hint": "what"}

        calls = {}
        for update in client.updates("tool_call", "tool_call_update"):
            assert (update["toolCallId"] in calls) == (update["sessionUpdate"] != "tool_call")
            calls[update["toolCallId"]] = calls.get(update["toolCallId"], {}) | update
        _, call = calls.values()
        assert (call["status"], call["kind"]) == ("failed", "execute")
        assert call["rawOutput"] == {"output": "```\n", "exit_code": 3}
        assert call["content"][0]["content"]["text"] == "````\n```\n````"


def test_calls_whose_ids_come_round_again_stay_apart(fake, cwd):
    fake.script({"steps": [{"tool": "Read", "id": "1"}]})
    with editor("fake") as client:
        session, _ = client.new(cwd)
        client.reply(client.ask(session, "one"))
        client.reply(client.ask(session, "two"))
        assert len({update["toolCallId"] for update in client.updates("tool_call")}) == 2


def test_what_a_provider_sends_against_the_schema_is_not_passed_on(fake, cwd):
    content = [{"type": "terminal", "terminalId": "t"}, {"type": "diff"}, {"type": "content"}]
    call = {"toolCallId": "a", "kind": "dance", "status": "odd", "content": content, "extra": 1}
    picture = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    updates = [
        {
            "sessionUpdate": "tool_call",
            "locations": [{"line": 1}, {"path": "/a", "line": -1}],
            **call,
        },
        {"sessionUpdate": "plan", "entries": [{"content": "a", "status": "cancelled"}]},
        {"sessionUpdate": "usage_update", "used": 5},
        {"sessionUpdate": "agent_message_chunk", "content": {"type": "hologram"}},
        {"sessionUpdate": "agent_message_chunk", "content": picture | {"extra": 1}},
        {"sessionUpdate": "novelty"},
    ]
    fake.script({"steps": [{"update": updates}, {"reply": {"stopReason": "bored"}}]})
    with editor("fake") as client:
        session, _ = client.new(cwd)
        assert client.reply(client.ask(session, "hi"))["stopReason"] == "end_turn"
        [sent] = client.updates("tool_call")
        assert (sent["kind"], sent["content"], sent["locations"]) == ("other", [], [{"path": "/a"}])
        assert client.updates("agent_message_chunk")[0]["content"] == picture
        assert '"bored"' in client.text("agent_thought_chunk")


@pytest.mark.parametrize("capabilities", [None, NOTICES])
def test_a_notice_reaches_the_user_and_stays_out_of_the_answer(fake, cwd, capabilities):
    fake.script({"steps": [{"warn": "Low on disk."}, {"say": "Done."}]})
    with editor("fake", capabilities=capabilities) as client:
        assert client.say(client.new(cwd)[0], "hi") == "Done."
        [update] = client.updates("notice", "agent_thought_chunk")
        assert "Low on disk." in json.dumps(update)
        assert (update["sessionUpdate"] == "notice") == bool(capabilities)


@pytest.mark.parametrize(
    ("answer", "is_written"),
    [
        (pick("allow_once"), True),
        (pick("reject_once"), False),
        (lambda question: {"outcome": {"outcome": "cancelled"}}, False),
        (lambda question: {"outcome": {"outcome": "selected", "optionId": "yes!"}}, False),
        (lambda question: True, False),
    ],
)
def test_a_question_follows_what_led_to_it_and_only_a_grant_allows(fake, cwd, answer, is_written):
    fake.script({"steps": [{"say": "I will write."}, WRITE]})
    with editor("fake") as client:
        client.answerers[PERMISSION] = answer
        client.say(client.new(cwd)[0], "hi")
        question = client.until(is_question)
        before = json.dumps(client.received[: client.received.index(question)])
        assert "I will write." in before and question["params"]["toolCall"]["toolCallId"] in before
    assert (cwd / "notes.txt").exists() == is_written


def test_a_policy_on_the_command_line_asks_nothing_and_forbids_a_mode(fake, cwd):
    fake.script({"steps": [WRITE]})
    with editor("fake", "--permissions", "read") as client:
        session, _ = client.new(cwd)
        with pytest.raises(Refused, match="without asking"):
            client.choose(session, "mode", "auto")
        client.say(session, "hi")
        assert not any(map(is_question, client.received))
    assert not (cwd / "notes.txt").exists()


@pytest.mark.parametrize(("kind", "mode"), [("switch_mode", "auto"), ("edit", "default")])
def test_a_mode_changes_only_if_the_user_has_approved_that(fake, cwd, kind, mode):
    steps = [{"permission": "Go ahead?", "kind": kind}, {"set": {"mode": "auto"}}]
    fake.script({"times": 1, "steps": steps})
    with editor("fake") as client:
        session, shown = client.new(cwd)
        client.say(session, "one")
        shown = [shown, *map(pickers, client.updates("config_option_update"))][-1]
        client.say(session, "two")
    assert current(shown)["mode"] == fake.turns[-1].mode == mode


def test_a_form_is_passed_on_to_a_client_that_takes_forms(fake, cwd):
    form = {"type": "object", "properties": {"name": {"type": "string"}}}
    fake.script({"steps": [{"elicit": "Who?", "schema": form}]})
    filled_in = {"action": "accept", "content": {"name": "walrus"}}
    with editor("fake", capabilities={"elicitation": {"form": {}}}) as client:
        client.answerers[FORM] = lambda question: filled_in
        client.say(client.new(cwd)[0], "hi")
        asked = client.until(lambda message: message.get("method") == FORM)
        assert asked["params"]["requestedSchema"] == form
    assert fake.answers[-1]["result"] == filled_in


def test_attachments_reach_the_provider_or_are_refused(fake, cwd):
    picture = base64.b64encode(b"\x89PNG").decode()
    blocks = [
        text_block("Look."),
        {"type": "image", "data": picture, "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "walrus"}},
        {"type": "resource_link", "uri": "file:///b.txt", "name": "b.txt"},
    ]
    with editor("fake") as client:
        session, _ = client.new(cwd)
        client.call("session/prompt", sessionId=session, prompt=blocks)
        for bad in ([], [{"type": "audio", "data": "", "mimeType": "audio/wav"}], [{}], "hi"):
            with pytest.raises(Refused) as refused:
                client.call("session/prompt", sessionId=session, prompt=bad)
            assert refused.value.code == -32602
    assert [turn.prompt for turn in fake.turns] == [blocks]


def test_a_cancel_ends_the_running_turn_and_those_behind_it(fake, cwd):
    fake.script({"match": "one", "steps": [WRITE]})
    with editor("fake") as client:
        client.answerers.clear()
        session, _ = client.new(cwd)
        prompts = [client.ask(session, "one"), client.ask(session, "two")]
        question = client.until(is_question)
        client.notify("session/cancel", sessionId=session)
        assert [client.reply(number)["stopReason"] for number in prompts] == ["cancelled"] * 2
        withdrawal = client.until(lambda message: message.get("method") == "$/cancel_request")
        assert withdrawal["params"] == {"requestId": question["id"]}
        client.answer(question, pick("allow_once")(question["params"]))
        assert client.say(session, "three") == "fake-small heard: three"
    assert [turn.text for turn in fake.turns] == ["one", "three"]
    assert not (cwd / "notes.txt").exists()


def test_a_cancel_ends_a_turn_whose_provider_is_still_starting(fake, cwd):
    with editor("fake") as client:
        session, _ = client.new(cwd)
        fake.script({"on": "session/new", "steps": [{"touch": "starting"}, {"do": "hang"}]})
        prompt = client.ask(session, "one")
        wait_for(lambda: fake.reached("starting"))
        client.notify("session/cancel", sessionId=session)
        assert client.reply(prompt)["stopReason"] == "cancelled"
    assert not fake.turns


def test_a_failed_turn_is_an_error_and_only_a_missing_login_says_so(fake, cwd):
    fake.script({"match": "429", "api_error": 429}, {"match": "401", "api_error": 401})
    with editor("fake") as client:
        session, _ = client.new(cwd)
        for text, expected in [
            ("429", (-32603, "rate_limited")),
            ("401", (-32000, "auth_required")),
        ]:
            with pytest.raises(Refused) as refused:
                client.say(session, text)
            assert (refused.value.code, refused.value.kind) == expected
        assert client.say(session, "hi") == "fake-small heard: hi"


def test_a_cancel_ends_a_prompt_that_waits_behind_a_choice(fake, cwd):
    with editor("fake-claude") as client:
        session, _ = client.new(cwd)
        fake.script({"on": "initialize", "steps": [{"wait": "gate"}]})
        fields = {"configId": "model", "value": "fake-claude:claude-opus-4-1"}
        choice = client.send("session/set_config_option", sessionId=session, **fields)
        prompt = client.ask(session, "one")
        client.notify("session/cancel", sessionId=session)
        assert client.reply(prompt)["stopReason"] == "cancelled"
        fake.release("gate")
        client.reply(choice)
    assert not fake.turns


def test_an_approved_mode_does_not_follow_a_switch_to_another_provider(fake, cwd):
    steps = [{"permission": "Go ahead?", "kind": "switch_mode"}, {"set": {"mode": "auto"}}]
    fake.script({"times": 1, "steps": steps})
    with editor("fake", "fake-claude") as client:
        session, _ = client.new(cwd)
        prompt = client.ask(session, "one")
        client.choose(session, "model", "fake-claude:sonnet")
        client.reply(prompt)
        client.say(session, "two")
    assert fake.turns[-1].mode == "default"
