"""One host: python -m tests.chaos.host URL LEASE_SECONDS DIRECTORY SEED BACKEND.

It makes random calls until its input closes, and notes each in the journal before and after.
"""

import itertools
import json
import logging
import os
import random
import sys
import time
from pathlib import Path

import anyio

from acp_bridge import Bridge, BridgeError

# The conversation of `fake` stays behind when it moves, and that of `fake-codex` travels.
SESSIONS = {"a": "fake", "b": "fake-codex", "c": "fake-codex"}
MODELS = {"fake": ["fake-small", "fake-large"], "fake-codex": ["gpt-6.1-sol", "gpt-6.1-terra"]}


def as_this_host(url):
    """The witness in the database knows a writer by this name."""
    return f"{url}?application_name={os.getpid()}"


def note(directory, **entry):
    with open(directory / "journal", "ab", buffering=0) as journal:
        journal.write(json.dumps({"time": time.time(), **entry}).encode() + b"\n")


async def carry_out(session, method, arguments):
    if method == "submit":
        await session.result(await session.submit(*arguments, key=arguments[0]))
    else:
        await getattr(session, method)(*arguments)


async def use(bridge, name, directory, chance):
    for number in itertools.count():
        call_id = f"{name}-{os.getpid()}-{number}."
        calls = {
            "prompt": [call_id],
            "submit": [f"{name}-{int(time.time())}."],  # other hosts submit the same one
            "set_model": [chance.choice(MODELS[SESSIONS[name]])],
            "suspend": [],
        }
        [(method, arguments)] = chance.choices(list(calls.items()), [10, 4, 6, 1])
        call = {"session": name, "method": method, "arguments": arguments, "pid": os.getpid()}
        note(directory, id=call_id, **call)
        try:
            await carry_out(await bridge.open_session(name), method, arguments)
        except BridgeError as error:
            note(directory, id=call_id, outcome=error.kind, message=str(error))
        else:
            note(directory, id=call_id, outcome="ok")
        await anyio.sleep(chance.uniform(0, 0.4))


async def main(url, lease_seconds, directory, seed):
    bridge = Bridge(store=as_this_host(url), lease_seconds=float(lease_seconds))
    async with bridge, anyio.create_task_group() as group:
        for name in SESSIONS:
            group.start_soon(use, bridge, name, Path(directory), random.Random(seed + name))
        await anyio.wait_readable(sys.stdin.fileno())
        group.cancel_scope.cancel()


if __name__ == "__main__":
    logging.basicConfig(format="%(created).3f %(process)d %(message)s")
    anyio.run(main, *sys.argv[1:-1], backend=sys.argv[-1])
