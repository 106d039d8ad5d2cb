"""Bad input ends nothing, and the client's leaving ends everything."""

import io
import json
import signal

import pytest

from tests.as_agent.editor import Refused, editor
from tests.cli_support import COMMAND, cli, config_file, json_lines, wait_for
from tests.support import survivors

BAD_LINES = {
    b"{": -32700,
    b"\xff": -32700,
    b"[]": -32600,
    b"7": -32600,
    b'{"id": 90, "method": "initialize"}': -32600,
    b'{"jsonrpc": "2.0", "id": [], "method": "initialize"}': -32600,
    b'{"jsonrpc": "2.0", "id": 91, "method": "session/nwe"}': -32601,
    b'{"jsonrpc": "2.0", "id": 92, "method": "session/new", "params": []}': -32602,
    b'{"jsonrpc": "2.0", "id": 93, "method": "session/new"}': -32602,
}


def test_a_bad_line_gets_an_error_and_ends_nothing(cwd):
    with editor("fake") as client:
        for line, code in BAD_LINES.items():
            client.write(line)
            assert client.read()["error"]["code"] == code, line
        client.notify("_unknown/notification")
        client.notify("session/cancel", sessionId="unknown")
        client.write(b'\r\n{"jsonrpc": "2.0", "id": "unasked", "result": {}}')
        assert client.say(client.new(cwd)[0], "hi") == "fake-small heard: hi"
        assert not any("error" in message for message in client.received)


def test_a_session_that_cannot_be_as_asked_is_refused_and_not_saved(cwd):
    secret = {"name": "KEY", "value": "dummy-secret-value"}
    with editor("fake") as client:
        for params, words in [
            ({"cwd": "."}, "absolute"),
            ({"cwd": str(cwd / "absent")}, "absent"),
            ({"additionalDirectories": ["/"]}, "additionalDirectories"),
            ({"mcpServers": [{"name": "a", "env": [secret]}]}, "command or a url"),
            ({"mcpServers": [{"name": "a", "command": "a", "env": secret}]}, "env"),
        ]:
            with pytest.raises(Refused, match=words) as refused:
                client.call("session/new", **{"cwd": str(cwd), "mcpServers": []} | params)
            assert refused.value.code == -32602 and secret["value"] not in str(refused.value)
        assert client.call("session/list") == {"sessions": []}


@pytest.mark.parametrize("how", ["closes its input", "stops reading", "sends SIGTERM"])
def test_when_the_client_goes_every_provider_ends(fake, cwd, how):
    flood = {"say": "x" * 1000, "count": 5000}
    steps = [{"spawn": "detached"}, {"touch": "running"}, flood, {"do": "hang"}]
    fake.script({"match": "two", "steps": steps}, ignore=["eof"])
    config_file(cwd.parent, "[providers.fake.timeouts]\ncancel = 0.3\nstop = 0.3\n")
    with editor("fake") as client:
        idle, busy = client.new(cwd)[0], client.new(cwd)[0]
        client.say(idle, "one")
        client.ask(busy, "two")
        wait_for(lambda: fake.reached("running"))
        assert len(survivors(fake)) == 3
        if how == "closes its input":
            client.process.stdin.close()
        elif how == "stops reading":
            client.process.stdout.close()
        else:
            client.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not survivors(fake))
        client.process.stdout.close()
        client.process.stdout = io.BytesIO()  # The last line may have been cut short.


def test_a_script_gets_the_replies_to_its_last_lines():
    request = {"jsonrpc": "2.0", "id": 1, "method": "session/list", "params": {}}
    done = cli("agent", "fake", stdin=json.dumps(request).encode())
    assert json.loads(done.stdout)["result"] == {"sessions": []}


def test_an_unknown_provider_is_refused_at_once():
    assert 'Did you mean "claude"' in cli("agent", "cluade", status=2).stderr


@pytest.mark.slow
def test_verify_passes_with_the_bridge_as_the_agent(tmp_path):
    config_file(
        tmp_path, f"[providers.bridge]\ncommand = {json.dumps([*COMMAND, 'agent', 'fake'])}"
    )
    *verdicts, _ = json_lines("verify", "bridge")
    passed = {verdict["scenario"] for verdict in verdicts if verdict["outcome"] == "pass"}
    assert passed >= {"first turn", "live switch", "options", "resume", "fork", "permissions"}
    assert passed >= {"cancel", "usage", "API errors", "command output", "attachments", "shutdown"}


@pytest.mark.slow
def test_a_request_that_the_end_of_input_cuts_short_gets_an_error(fake, cwd):
    fake.script({"on": "initialize", "steps": [{"do": "hang"}]})
    request = {"jsonrpc": "2.0", "id": 1, "method": "session/new", "params": {"cwd": str(cwd)}}
    done = cli("agent", "fake", stdin=json.dumps(request).encode())
    assert json.loads(done.stdout)["error"]["code"] == -32800 and not survivors(fake)
