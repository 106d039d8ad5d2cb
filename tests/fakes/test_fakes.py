"""What the generic fake does, by itself and under a script."""

import hashlib
import os
import signal
import subprocess

import pytest

from tests import raw_client
from tests.raw_client import current

connect = raw_client.connect


def test_a_turn_runs_on_the_chosen_settings_and_is_recorded(fake, connect):
    booleans = {"session": {"configOptions": {"boolean": {}}}}
    client = connect(fake, "--acp", capabilities=booleans, KEY="hunter2")
    for name, value in {"model": "fake-large", "effort": "high", "verbose": True}.items():
        assert current(client.set(name, value))[name] == value
    assert client.set("model", "nope")["error"]["code"] == -32602
    assert client.prompt("hello")["result"]["_meta"] == {"fake/model": "fake-large"}
    assert client.text == "fake-large heard: hello"
    [turn], [start] = fake.turns, fake.starts
    assert (turn.model, turn.effort, turn.mode) == ("fake-large", "high", "default")
    assert (turn.text, turn.options["verbose"], turn.pid) == ("hello", True, client.process.pid)
    assert start.env["KEY"] == hashlib.sha256(b"hunter2").hexdigest()
    assert "hunter2" not in (fake.home / "record.jsonl").read_text()


@pytest.mark.parametrize("how", ["load", "resume", "fork"])
def test_a_conversation_survives_a_kill_and_its_settings_do_not(fake, connect, how):
    first = connect(fake)
    first.set("model", "fake-large")
    first.prompt("one")
    first.process.kill()
    with (fake.home / "record.jsonl").open("a") as record:
        record.write('{"type": "tu')
    second = connect(fake, session=False)
    assert current(second.open(how, first.session))["model"] == "fake-small"
    assert second.text == ("fake-large heard: one" if how == "load" else "")
    second.prompt("two")
    assert [turn.history for turn in fake.turns] == [[], ["one", "fake-large heard: one"]]
    assert len(fake.starts) == 2
    assert second.open(how, "../missing")["error"]["code"] == -32002


def test_a_fork_and_its_source_do_not_see_each_other(fake, connect):
    fake.script({"steps": [{"say": "ok"}]})
    source, fork = connect(fake), connect(fake, session=False)
    source.prompt("shared")
    fork.open("fork", source.session)
    for client, text in [(fork, "a"), (source, "b"), (fork, "c")]:
        client.prompt(text)
    assert [turn.history[::2] for turn in fake.turns[2:]] == [["shared"], ["shared", "a"]]


def test_rules_are_counted_across_processes_and_anew_for_a_new_script(fake, connect):
    clients = [connect(fake), connect(fake)]
    for _ in range(2):
        fake.script({"match": "x", "skip": 1, "times": 2, "steps": [{"say": "rule"}]})
        played = []
        for index, text in enumerate("xyxxx"):
            clients[index % 2].prompt(text)
            played.append(clients[index % 2].text == "rule")
        assert played == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("offer", "keys"),
    [
        ("configOptions", {"configOptions"}),
        ("models", {"models", "modes"}),
        ("both", {"configOptions", "models", "modes"}),
        ("neither", set()),
    ],
)
def test_only_the_offered_way_to_switch_works(fake, connect, offer, keys):
    fake.script(offer=offer)
    client = connect(fake)
    assert set(client.offer["result"]) == {"sessionId", *keys}
    assert ("result" in client.set("model", "fake-large")) == ("configOptions" in keys)
    older = client.call("session/set_model", modelId="fake-large")
    assert ("result" in older) == ("models" in keys)


def test_settings_reshape_the_agent(fake, connect):
    fake.script(models={"tiny": {"effort": None}}, without=["fork", "image"], auth_required=True)
    client = connect(fake)
    can = client.hello["agentCapabilities"]
    assert "fork" not in can["sessionCapabilities"] and not can["promptCapabilities"]["image"]
    assert client.offer["error"]["code"] == -32000
    client.call("authenticate", methodId="fake-login")
    client.open()
    client.set("effort", "high")
    assert current(client.set("model", "tiny")) == {"model": "tiny", "mode": "default"}
    assert current(client.set("model", "fake-large"))["effort"] == "low"
    assert client.open("fork", client.session)["error"]["code"] == -32601


def test_a_switch_can_be_ignored_or_fail_after_taking_effect(fake, connect):
    on = "session/set_config_option"
    fake.script(
        {"on": on, "times": 1, "steps": [{"do": "skip"}]},
        {"on": on, "steps": [{"do": "apply"}, {"error": {"code": 1, "message": "no"}}]},
        {"match": "lie", "run": "other", "report": "fake-large"},
    )
    client = connect(fake)
    assert current(client.set("model", "fake-large"))["model"] == "fake-small"
    client.prompt()
    assert client.set("model", "fake-large")["error"]["code"] == 1
    client.prompt()
    assert client.prompt("lie")["result"]["_meta"] == {"fake/model": "fake-large"}
    assert [turn.model for turn in fake.turns] == ["fake-small", "fake-large", "other"]


@pytest.mark.parametrize(
    ("mode", "choice", "written"),
    [("default", "a", False), ("default", "b", True), ("auto", "a", True)],
)
def test_a_file_is_written_only_with_leave(fake, connect, mode, choice, written):
    options = [{"optionId": "a", "kind": "reject_once"}, {"optionId": "b", "kind": "allow_once"}]
    step = {"permission": "Write", "write": "out.txt", "options": options}
    fake.script({"steps": [step]}, request_ids="client")
    client = connect(fake)
    client.choice = choice
    client.set("mode", mode)
    client.prompt()
    assert (fake.home / "out.txt").exists() == written
    assert [a["id"] for a in fake.answers] == ([] if mode == "auto" else [client.last_id])


def test_a_gate_holds_a_turn_until_released_or_cancelled(fake, connect):
    fake.script({"steps": [{"touch": "here"}, {"say": "a"}, {"wait": "gate"}, {"say": "b"}]})
    client = connect(fake)
    client.start_prompt()
    client.read()
    assert fake.reached("here")
    client.cancel()
    assert (client.reply()["result"]["stopReason"], client.text) == ("cancelled", "")
    client.start_prompt()
    fake.release("gate")
    assert (client.reply()["result"]["stopReason"], client.text) == ("end_turn", "ab")


def test_output_can_follow_a_cancel_and_the_reply(fake, connect):
    steps = [{"say": "a"}, {"do": "stall"}, {"reply": {"stopReason": "end_turn"}}, {"say": "late"}]
    fake.script({"steps": steps})
    client = connect(fake)
    client.start_prompt()
    client.read()
    client.cancel()
    assert client.reply()["result"]["stopReason"] == "end_turn"
    assert client.read()["params"]["update"]["content"]["text"] == "late"


def test_every_kind_of_update_and_question_arrives_in_order(fake, connect):
    steps = [
        *({"think": "t"}, {"plan": ["p"]}, {"tool": "T", "output": "o", "grow": 2, "open": True}),
        *({"elicit": "?"}, {"request": "x/y"}, {"update": {"sessionUpdate": "novel"}}),
        *({"set": {"model": "fake-large"}}, {"delay": 0.01}, {"say": "${n},", "count": 3000}),
    ]
    fake.script({"steps": steps})
    client = connect(fake)
    client.prompt()
    kinds = [m["params"].get("update", {}).get("sessionUpdate", m["method"]) for m in client.seen]
    assert list(dict.fromkeys(kinds)) == [
        *("agent_thought_chunk", "plan", "tool_call", "tool_call_update", "elicitation/create"),
        *("x/y", "novel", "config_option_update", "agent_message_chunk", "usage_update"),
    ]
    assert client.updates("tool_call_update")[-1]["content"][0]["content"]["text"] == "oo"
    assert client.text == "".join(f"{n}," for n in range(3000))


def test_bad_bytes_reach_the_pipe_as_written(fake, connect):
    raw = {"raw": "\xff ${id} ${session}\n", "encoding": "latin-1", "split": 8}
    fake.script({"steps": [raw, {"say": ["\ud83d", "é"]}, {"nest": 5000}]})
    client = connect(fake)
    client.start_prompt()
    lines = [client.process.stdout.readline() for _ in range(4)]
    assert lines[0] == b"\xff %d %s\n" % (client.last_id, client.session.encode())
    assert rb'"\ud83d"' in lines[1] and '"é"'.encode() in lines[2] and b"[" * 5000 in lines[3]


def test_a_crash_can_leave_a_grandchild_in_another_session(fake, connect):
    fake.script({"steps": [{"spawn": "detached"}, {"stderr": "a", "repeat": 3}, {"crash": -9}]})
    client = connect(fake)
    client.start_prompt()
    assert (client.process.wait(), client.process.stderr.read()) == (-9, b"aaa")
    [child] = fake.children
    leader = os.getsid(child)
    os.kill(child, signal.SIGKILL)
    assert leader == child


def test_end_of_input_and_sigterm_end_the_agent_unless_ignored(fake, connect):
    polite = connect(fake).process
    polite.stdin.close()
    assert polite.wait() == 0
    fake.script(ignore=["eof", "sigterm"])
    stubborn = connect(fake).process
    stubborn.stdin.close()
    stubborn.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        stubborn.wait(0.3)


def test_an_agent_starts_without_heavy_imports(fake):
    env = {**fake.env, "PYTHONPROFILEIMPORTTIME": "1"}
    run = subprocess.run(fake.command, env=env, input="", capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "fake_providers._server" in imported
    assert not imported & {"asyncio", "dataclasses", "subprocess", "acp_bridge"}
