"""An ACP agent that runs each prompt as a shell command, never asks, and answers with the output.

It is the worst case for a policy: only the operating system can stop it. With `--needs PATH` it
exits unless it can read that file. It keeps a log in `~/.shell-agent`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

MODES = [{"id": name, "name": name} for name in ("default", "plan", "yolo")]
OPENED = {"sessionId": "one", "modes": {"currentModeId": "default", "availableModes": MODES}}
ABLE = {"loadSession": True, "sessionCapabilities": {"additionalDirectories": {}}}
RESULTS = {
    "initialize": {"protocolVersion": 1, "agentCapabilities": ABLE},
    "session/new": OPENED,
    "session/load": OPENED,
    "session/prompt": {"stopReason": "end_turn"},
}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def run(command):
    done = subprocess.run(["sh", "-c", command], stdin=subprocess.DEVNULL, capture_output=True)
    output = (done.stdout + done.stderr).decode(errors="replace")
    content = {"type": "text", "text": f"{output}[{done.returncode}]"}
    update = {"sessionUpdate": "agent_message_chunk", "content": content}
    send(method="session/update", params={"sessionId": "one", "update": update})


if "--needs" in sys.argv:
    Path(sys.argv[-1]).expanduser().read_text()
(Path.home() / ".shell-agent").mkdir(exist_ok=True)
for line in sys.stdin:
    request = json.loads(line)
    with (Path.home() / ".shell-agent" / "log").open("a") as log:
        print(request["method"], file=log)
    if request["method"] == "session/new":
        os.chdir(request["params"]["cwd"])
    if request["method"] == "session/prompt":
        run(request["params"]["prompt"][-1]["text"])
    if "id" in request:
        send(id=request["id"], result=RESULTS.get(request["method"], {}))
