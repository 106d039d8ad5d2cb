"""An ACP agent that is never the bottleneck: its output is encoded once and written in blocks.

The prompt is "STREAM COUNT", where STREAM is small, mixed, large, paced or stamped.
"""

import json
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
STEP = {"content": "Read the code", "priority": "high", "status": "in_progress"}
MIXED = [
    *[update("agent_thought_chunk", content=text("let me think "))] * 3,
    update("plan", entries=[STEP] * 3),
    update("tool_call", toolCallId="1", title="Read", kind="read", rawInput={"path": "a.py"}),
    update("tool_call_update", toolCallId="1", status="in_progress"),
    update(
        "tool_call_update",
        toolCallId="1",
        status="completed",
        content=[{"type": "content", "content": text("print('hello')\n" * 20)}],
    ),
    *[CHUNK] * 12,
    update("usage_update", used=1000, size=200_000),
]


@cache
def output(stream, count):
    if stream == "large":
        return update("agent_message_chunk", content=text("x" * count))
    return b"".join(MIXED) * (count // len(MIXED)) if stream == "mixed" else CHUNK * count


def write_stamped(out, count):
    """Paced by the clock, so that the rate holds under load. Each has its number and its time."""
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
