"""An ACP agent that is never the bottleneck: its output is encoded once and written in blocks.

The prompt is "STREAM COUNT", where STREAM is small, mixed, large, paced or stamped.
"""

import json
import os
import sys
import time
from functools import cache

SECONDS_BETWEEN_PACED_CHUNKS = 0.02


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


def update(kind, /, **fields):
    params = {"sessionId": "bench", "update": {"sessionUpdate": kind, **fields}}
    return line(method="session/update", params=params)


def text(words):
    return {"type": "text", "text": words}


CHUNK = update("agent_message_chunk", content=text("a few words "))
PLAN = [
    {
        "content": "Read the code that parses the settings",
        "priority": "high",
        "status": "completed",
    },
    {"content": "Fix how quoted paths are split", "priority": "high", "status": "in_progress"},
    {"content": "Add a test for a path with a tab", "priority": "medium", "status": "pending"},
    {"content": "Run the whole suite", "priority": "low", "status": "pending"},
]
SOURCE_LINES = (
    'def load(path):\n\tif "\\\\" in path:  # not on Windows\n\t\treturn read(path, "utf-8")\n'
)
RESULT_CHARACTERS = 600
EVENTS_PER_STEP = 20


def step(number):
    """What an agent sends as it thinks, edits a file and tells of it. No two steps are alike."""
    call = {"toolCallId": f"toolu_01{number:022x}"}
    path = f"/home/dev/project/src/module_{number}.py"
    source = f"# {number}\n{SOURCE_LINES * 10}"[:RESULT_CHARACTERS]
    return [
        *[update("agent_thought_chunk", content=text("let me think "))] * 3,
        update("plan", entries=PLAN),
        update(
            "tool_call",
            **call,
            title=f"Edit {path}",
            kind="edit",
            status="pending",
            rawInput={"path": path},
            locations=[{"path": path, "line": 1}],
        ),
        update("tool_call_update", **call, status="in_progress"),
        update(
            "tool_call_update",
            **call,
            status="completed",
            content=[
                {"type": "content", "content": text(source)},
                {"type": "diff", "path": path, "oldText": source, "newText": source},
            ],
        ),
        *[CHUNK] * 12,
        update("usage_update", used=1000 + number, size=200_000),
    ]


@cache
def output(stream, count):
    if stream == "large":
        return update("agent_message_chunk", content=text("x" * count))
    if stream == "mixed":
        return b"".join(each for number in range(count // EVENTS_PER_STEP) for each in step(number))
    return CHUNK * count


def write_stamped(out, count):
    """Paced by the clock, so that the rate holds under load. Each has its number and its time."""
    while not os.path.exists("go"):
        time.sleep(0.25)
    began, chunk = time.monotonic(), update("agent_message_chunk", content=text("%d %.6f;"))
    for number in range(count):
        time.sleep(max(0, began + number * SECONDS_BETWEEN_PACED_CHUNKS - time.monotonic()))
        out.write(chunk % (number, time.monotonic()))
        out.flush()


def main():
    results = {"initialize": {"protocolVersion": 1}, "session/new": {"sessionId": "bench"}}
    with open(sys.stdout.fileno(), "wb") as out:
        for request in map(json.loads, sys.stdin.buffer):
            if request["method"] == "session/prompt":
                stream, count = request["params"]["prompt"][-1]["text"].split()
                if stream == "paced":
                    for _ in range(int(count)):
                        out.write(CHUNK)
                        out.flush()
                        time.sleep(SECONDS_BETWEEN_PACED_CHUNKS)
                elif stream == "stamped":
                    write_stamped(out, int(count))
                else:
                    out.write(output(stream, int(count)))
            if "id" in request:
                result = results.get(request["method"], {"stopReason": "end_turn"})
                out.write(line(id=request["id"], result=result))
                out.flush()


if __name__ == "__main__":
    main()
