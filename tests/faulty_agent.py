"""A small ACP agent that calls an OpenAI-style API. Its argument names the one thing it gets wrong.

It shares nothing with the fakes, so that only a stub can witness it.
"""

import json
import os
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

FAULT = sys.argv[1]
CHOICES = {"model": ["acme/small", "acme/large"], "effort": ["low", "high"]}
shown = {name: values[0] for name, values in CHOICES.items()}
used = dict(shown)
totals = {"inputTokens": 0, "outputTokens": 0}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def offer():
    options = [
        {"id": name, "name": name, "type": "select", "currentValue": shown[name]}
        | {"options": [{"value": value, "name": value} for value in values]}
        for name, values in CHOICES.items()
    ]
    return {"configOptions": options}


def initialize(params):
    if FAULT == "leaves a daemon":
        leave_a_daemon()
    can = {"sessionCapabilities": {"resume": {}, "fork": {}}}
    return {"protocolVersion": 1, "agentCapabilities": can}


def leave_a_daemon():
    """An orphan with no variables, which lasts as long as the working directory."""
    wait = "import os, sys, time\nwhile os.path.exists(sys.argv[1]): time.sleep(0.1)"
    if child := os.fork():
        os.waitpid(child, 0)
        return
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]
    command = [sys.executable, "-IS", "-c", wait, os.getcwd()]
    os.setsid()
    os.posix_spawn(sys.executable, command, {}, file_actions=quiet)
    os._exit(0)


def new(params):
    (history := Path.home() / uuid.uuid4().hex).touch()
    return {"sessionId": history.name, **offer()}


def resume(params):
    if FAULT == "forgets on resume":
        (Path.home() / params["sessionId"]).write_text("")
    return offer()


def fork(params):
    source, copy = Path.home() / params["sessionId"], Path.home() / uuid.uuid4().hex
    if FAULT == "shares a fork's history":
        copy.symlink_to(source)
    else:
        copy.write_text(source.read_text())
    return {"sessionId": copy.name, **offer()}


def set_config_option(params):
    name = params["configId"]
    shown[name] = params["value"]
    if not (
        f"ignores the {name}" == FAULT or (FAULT == "ignores the switch" and any(totals.values()))
    ):
        used[name] = params["value"]
    return offer()


def prompt(params):
    history = Path.home() / params["sessionId"]
    history.write_text(text := history.read_text() + params["prompt"][-1]["text"])
    try:
        counts = call_the_model(text)
    except urllib.error.HTTPError:
        if FAULT != "hides API errors":
            raise
        return {"stopReason": "end_turn"}
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "Done."}}
    send(method="session/update", params={"sessionId": params["sessionId"], "update": chunk})
    usage = {"inputTokens": counts["input_tokens"], "outputTokens": counts["output_tokens"]}
    totals.update({name: totals[name] + usage[name] for name in totals})
    return {"stopReason": "end_turn", "usage": totals if FAULT == "adds up its usage" else usage}


def call_the_model(text):
    body = {"model": used["model"].removeprefix("acme/"), "reasoning": {"effort": used["effort"]}}
    request = urllib.request.Request(
        os.environ["ACME_URL"] + "/responses",
        json.dumps(body | {"input": text}).encode(),
        {"Authorization": f"Bearer {os.environ['ACME_KEY']}"},
    )
    with urllib.request.urlopen(request) as response:
        last = response.read().decode().rpartition("data: ")[2]
    return json.loads(last)["response"]["usage"]


for line in sys.stdin:
    call = json.loads(line)
    if "id" in call:
        try:
            send(id=call["id"], result=globals()[call["method"].split("/")[-1]](call["params"]))
        except urllib.error.HTTPError as error:
            send(id=call["id"], error={"code": -32603, "message": str(error)})
