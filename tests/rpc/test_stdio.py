"""`acp-bridge serve` as a process: on pipes, files and a terminal, and how it stops."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from acp_bridge._rpc.wire import LINE_BYTES
from tests.docs.pages import blocks
from tests.rpc.test_serve import STALL, request
from tests.support import ROOT, survivors, until

DOCS = ROOT / "docs"
SERVE = [sys.executable, "-m", "acp_bridge", "serve"]
[EXCHANGE] = blocks("guides/server.md", "jsonl")
CREATE = request(1, "create_session", provider="fake", cwd=".", name="s")


@contextmanager
def serving(cwd, **streams):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | streams
    with subprocess.Popen(SERVE, cwd=cwd, **streams) as server:
        try:
            yield server
        finally:
            server.kill()


def write(server, *messages):
    server.stdin.write(b"".join(json.dumps(message).encode() + b"\n" for message in messages))
    server.stdin.flush()


def read_until(server, words):
    return json.loads(next(line for line in server.stdout if words in line))


def results(output):
    return {m["id"]: m["result"] for m in map(json.loads, output.splitlines()) if "id" in m}


def check_exchange(output, fake):
    answers = results(output)
    assert answers.keys() == {1, 2, 3, 4, 5, 6} and answers[2] is False
    assert answers[3]["status"] == answers[4]["status"] == "deferred"
    assert answers[5]["model"] == "fake-large"
    assert [(turn.model, turn.effort) for turn in fake.turns] == [("fake-large", "high")]
    assert not survivors(fake)


@pytest.mark.slow
def test_the_manuals_exchange_runs_from_a_pipe(fake, cwd):
    done = subprocess.run(SERVE, input=EXCHANGE.encode(), cwd=cwd, capture_output=True, check=True)
    check_exchange(done.stdout, fake)
    assert not done.stderr


@pytest.mark.slow
def test_the_exchange_runs_from_a_file_saved_on_windows_into_a_file(fake, cwd):
    (cwd / "in").write_text("\n" + EXCHANGE.strip(), encoding="utf-8-sig", newline="\r\n")
    with open(cwd / "in") as given, open(cwd / "out", "w") as output:
        subprocess.run(SERVE, stdin=given, stdout=output, cwd=cwd, check=True)
    check_exchange((cwd / "out").read_text(), fake)


@pytest.mark.parametrize("ending", ["Ctrl-D", "SIGINT"])
@pytest.mark.slow
def test_it_serves_a_terminal(cwd, ending):
    ours, theirs = os.openpty()
    with open(ours, "r+b", 0) as terminal, serving(cwd, stdin=theirs, stdout=theirs) as server:
        os.close(theirs)
        terminal.write(json.dumps(CREATE).encode() + b"\n")
        reply = next(line for line in terminal if b'"result"' in line)
        assert json.loads(reply)["result"]["name"] == "s"
        terminal.write(b"\x04") if ending == "Ctrl-D" else server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0


@pytest.mark.slow
def test_a_line_over_the_limit_is_refused_and_the_next_is_served(cwd):
    with serving(cwd) as server:
        for _ in range(LINE_BYTES // 2**20 + 1):
            server.stdin.write(b"x" * 2**20)
        output, _ = server.communicate(b"\n" + json.dumps(CREATE).encode())
    refusal, reply = map(json.loads, output.splitlines())
    assert refusal["error"]["data"]["kind"] == "limit_exceeded" and reply["result"]["name"] == "s"


@pytest.mark.parametrize(("number", "input_ended"), [("SIGTERM", True), ("SIGINT", False)])
@pytest.mark.slow
def test_a_signal_fails_the_turn_and_leaves_no_process(fake, cwd, number, input_ended):
    fake.script({"steps": [{"spawn": "detached"}, {"say": "working"}, {"do": "hang"}]})
    with serving(cwd) as server:
        write(server, CREATE, request(2, "prompt", session_id="s", content="hi"))
        if input_ended:
            server.stdin.close()
        read_until(server, b"working")
        server.send_signal(signal.Signals[number])
        assert read_until(server, b'"id":2')["error"]["data"]["kind"] == "session_closed"
        assert server.wait(30) == 0
    assert fake.children and not survivors(fake)


@pytest.mark.slow
def test_turns_that_sigterm_cuts_say_that_the_server_stopped(fake, cwd):
    fake.script(STALL)
    with serving(cwd) as server:
        write(server, CREATE, request(2, "prompt", session_id="s", content="stall"))
        read_until(server, b"working")
        queued = request(3, "prompt", session_id="s", content="queued")
        write(server, queued, request(4, "submit", session_id="s", content="submitted"))
        submitted = read_until(server, b'"id":4')["result"]
        server.terminate()
        errors = {m["id"]: m["error"] for m in map(json.loads, server.stdout) if "error" in m}
    asked = json.dumps(request(5, "result", session_id="s", **submitted))
    later = subprocess.run(SERVE, input=asked.encode(), cwd=cwd, capture_output=True, check=True)
    errors[5] = json.loads(later.stdout)["error"]
    said = {
        number: error["message"].startswith("The server stopped")
        for number, error in errors.items()
    }
    assert said == {2: True, 3: True, 5: True}, errors
    assert [turn.text for turn in fake.turns] == ["stall"]


@pytest.mark.anyio
@pytest.mark.slow
async def test_sigterm_ends_a_server_whose_client_does_not_read(fake, cwd):
    steps = [{"say": "x", "repeat": 2_000_000}, {"touch": "said"}, {"do": "stall"}]
    fake.script({"steps": steps})
    with serving(cwd) as server:
        write(server, CREATE, request(2, "prompt", session_id="s", content="hi"))
        await until(lambda: fake.reached("said"), 60)
        server.terminate()
        assert server.wait(30) == 0
    assert not survivors(fake)


@pytest.mark.slow
def test_a_client_that_has_gone_ends_the_server(fake, cwd):
    fake.script(STALL)
    with serving(cwd) as server:
        write(server, CREATE, request(2, "prompt", session_id="s", content="stall"))
        read_until(server, b"working")
        server.stdout.close()
        write(server, request(3, "has_live_session", session_id="s"))
        assert server.wait(30) == 0
    assert not survivors(fake)


def run_node_client(cwd, *arguments):
    if not (node := shutil.which("node")):
        pytest.skip("Node is not installed.")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [node, DOCS / "examples" / "serve_client.mjs", *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_the_node_client_chooses_a_model_and_answers_a_question(fake, cwd):
    fake.script({"steps": [{"permission": "Write notes", "write": "notes", "content": "hi"}]})
    done = run_node_client(cwd)
    assert (done.returncode, done.stdout) == (0, "fake-large heard: Hello\n"), done.stderr
    assert 'Refused: "Write notes"' in done.stderr and not (cwd / "notes").exists()
    assert [turn.model for turn in fake.turns] == ["fake-large"] and not survivors(fake)


@pytest.mark.slow
def test_the_node_client_reports_an_error_by_its_kind(fake, cwd):
    done = run_node_client(cwd, "fake", "fake-lrage")
    assert done.returncode == 1 and "unknown_model: " in done.stderr and not fake.turns
