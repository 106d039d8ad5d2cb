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

SESSIONS = ["a", "b", "c"]
MODELS = ["fake-small", "fake-large"]


def note(directory, **entry):
    with open(directory / "journal", "ab", buffering=0) as journal:
        journal.write(json.dumps({"time": time.time(), **entry}).encode() + b"\n")


async def use(bridge, name, directory, chance):
    for number in itertools.count():
        call_id = f"{name}-{os.getpid()}-{number}"
        method = chance.choices(["prompt", "set_model", "suspend"], [6, 3, 1])[0]
        arguments = {"prompt": [call_id], "set_model": [chance.choice(MODELS)]}.get(method, [])
        call = {"session": name, "method": method, "arguments": arguments, "pid": os.getpid()}
        note(directory, id=call_id, **call)
        try:
            await getattr(await bridge.open_session(name), method)(*arguments)
        except BridgeError as error:
            note(directory, id=call_id, outcome=error.kind, message=str(error))
        else:
            note(directory, id=call_id, outcome="ok")
        await anyio.sleep(chance.uniform(0, 0.4))


async def main(url, lease_seconds, directory, seed):
    # The witness in the database knows a writer by this name.
    store = f"{url}?application_name={os.getpid()}"
    bridge = Bridge(store=store, lease_seconds=float(lease_seconds))
    async with bridge, anyio.create_task_group() as group:
        for name in SESSIONS:
            group.start_soon(use, bridge, name, Path(directory), random.Random(seed + name))
        await anyio.wait_readable(sys.stdin.fileno())
        group.cancel_scope.cancel()


if __name__ == "__main__":
    logging.basicConfig(format="%(created).3f %(process)d %(message)s")
    anyio.run(main, *sys.argv[1:-1], backend=sys.argv[-1])
