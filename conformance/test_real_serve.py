"""The JSON-RPC face, from a config file to the model's API."""

import json
import os
import subprocess
import sys

import pytest

from conformance.real import ANSWER, models_of, processes_in


def line(request_id, method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def config_for(provider):
    env = [f"{name} = {json.dumps(v)}" for name, v in provider.env.items() if v is not None]
    table = f"providers.{provider.name}"
    return "\n".join(
        [f"[{table}]", f"command = {json.dumps(provider.command)}", f"[{table}.env]", *env]
    )


@pytest.mark.parametrize("at_once", [False, True], ids=["one by one", "at once"])
def test_choices_made_before_the_first_turn_reach_the_api(current_cli, tmp_path, at_once):
    model, model_id = models_of(current_cli)[0]
    option = ("mode", "plan") if current_cli.name == "gemini" else ("effort", "high")
    command = [sys.executable, "-m", "acp_bridge", "serve", "--config", tmp_path / "config.toml"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    results, events = {}, []

    def send(*lines):
        print(*lines, sep="\n", file=server.stdin, flush=True)
        expected = len(results) + len(lines)
        while len(results) < expected:
            message = json.loads(server.stdout.readline())
            assert "error" not in message
            if "id" in message:
                results[message["id"]] = message["result"]
            else:
                events.append(message["params"]["event"])

    with current_cli.rig() as rig:
        (tmp_path / "config.toml").write_text(config_for(rig.provider))
        # TOML cannot unset a variable, so the server must not have those that the rig unsets.
        env = {name: v for name, v in os.environ.items() if rig.provider.env.get(name, v)}
        with subprocess.Popen(command, env=env, **pipes) as server:
            send(line(1, "create_session", provider=current_cli.name, cwd=str(rig.cwd)))
            session = {"session_id": results[1]["session_id"]}
            rest = [
                line(2, "has_live_session", **session),
                line(3, "set_model", **session, model=model),
                line(4, "set_config_option", **session, config_id=option[0], value=option[1]),
                line(5, "prompt", **session, content="hi"),
            ]
            for lines in [rest] if at_once else zip(rest):
                send(*lines)
        assert (server.returncode, processes_in(rig)) == (0, [])
        [sent] = rig.stub.turns

    assert results[2] is False
    assert results[3]["status"] == results[4]["status"] == "deferred"
    assert (results[5]["text"], results[5]["stop_reason"]) == (ANSWER, "end_turn")
    assert [event["text"] for event in events if event["kind"] == "text"] == [ANSWER]
    assert sent.model == results[5]["model"] and sent.model.startswith(model_id)
    if current_cli.name == "gemini":
        assert "exit_plan_mode" in sent.tools
    else:
        assert sent.effort == "high"
