"""The agent that the manual adds: a client of Chat Completions, with three quirks.

It starts in a mode that never asks, passes off failures as answers, and adds up its tokens.
Its ids are decorated, one of its models goes elsewhere, and its settings are in a file.
"""

import json
import queue
import subprocess
import sys
import threading
import urllib.error
import urllib.request
import uuid
from pathlib import Path

SETTINGS = json.loads((Path.home() / ".acme" / "settings.json").read_text())
CHOICES = {
    "model": ["hosted(cloud)", *(f"{model}(custom)" for model in SETTINGS["models"])],
    "mode": ["quick", "careful"],
}
TOOLS = {"save_file": ("edit", "target_file", "text"), "run": ("execute", "cmd")}
chosen = {"model": CHOICES["model"][1], "mode": "quick"}
totals = {"inputTokens": 0, "outputTokens": 0}
history = []
inbox = queue.Queue()
"""What a turn waits for: the model's reply, the client's answer, or None for a cancel."""


def send(**message):
    sys.stdout.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
    sys.stdout.flush()


def offer():
    options = [
        {"id": name, "name": name, "type": "select", "currentValue": chosen[name]}
        | {"options": [{"value": value, "name": value} for value in values]}
        for name, values in CHOICES.items()
    ]
    return {"configOptions": options}


def call_the_model():
    tools = [
        {"function": {"name": name, "parameters": {"properties": {k: {} for k in keys}}}}
        for name, (_, *keys) in TOOLS.items()
    ]
    model, _, place = chosen["model"].partition("(")
    if place == "cloud)":
        inbox.put({"error": "you have no account"})
        return
    request = urllib.request.Request(
        SETTINGS["url"] + "/chat/completions",
        json.dumps({"model": model, "messages": history, "tools": tools}).encode(),
        {"Authorization": f"Bearer {SETTINGS['key']}"},
    )
    try:
        with urllib.request.urlopen(request) as response:
            inbox.put(json.load(response))
    except urllib.error.HTTPError as error:
        inbox.put({"error": f"HTTP {error.code}"})


def use_tool(session, function):
    if chosen["mode"] == "careful":
        options = [{"optionId": k, "name": k, "kind": k} for k in ("allow_once", "reject_once")]
        call = {"toolCallId": uuid.uuid4().hex, "kind": TOOLS[function["name"]][0]}
        params = {**session, "toolCall": call, "options": options}
        send(id="may I", method="session/request_permission", params=params)
        if inbox.get()["outcome"].get("optionId") != "allow_once":
            return
    arguments = json.loads(function["arguments"])
    if function["name"] == "run":
        done = subprocess.run(arguments["cmd"], shell=True, input=b"", capture_output=True)
        history.append({"role": "tool", "content": done.stdout.decode()})
        return
    try:
        Path(arguments["target_file"]).write_text(arguments["text"])
    except OSError as error:
        history.append({"role": "tool", "content": str(error)})


def turn(request_id, params):
    session = {"sessionId": params["sessionId"]}
    history.extend({"role": "user", "content": block.get("text")} for block in params["prompt"])
    while True:
        threading.Thread(target=call_the_model, daemon=True).start()
        if (reply := inbox.get()) is None:
            return send(id=request_id, result={"stopReason": "cancelled"})
        if "error" in reply:
            text = f"Acme failed: {reply['error']}"
            break
        totals["inputTokens"] += reply["usage"]["prompt_tokens"]
        totals["outputTokens"] += reply["usage"]["completion_tokens"]
        message = reply["choices"][0]["message"]
        if "tool_calls" not in message:
            text = message["content"]
            break
        use_tool(session, message["tool_calls"][0]["function"])
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    send(method="session/update", params={**session, "update": chunk})
    return send(id=request_id, result={"stopReason": "end_turn", "usage": totals})


for line in sys.stdin:
    call = json.loads(line)
    match call.get("method"):
        case "initialize":
            send(id=call["id"], result={"protocolVersion": 1})
        case "session/new":
            send(id=call["id"], result={"sessionId": uuid.uuid4().hex, **offer()})
        case "session/set_config_option":
            chosen[call["params"]["configId"]] = call["params"]["value"]
            send(id=call["id"], result=offer())
        case "session/prompt":
            threading.Thread(target=turn, args=(call["id"], call["params"]), daemon=True).start()
        case _:
            inbox.put(call.get("result"))
