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
from contextlib import nullcontext
from pathlib import Path

import anyio

from acp_bridge import Bridge, BridgeError
from tests.asgi.support import served

# The conversation of `fake` stays behind when it moves, and that of `fake-codex` travels.
SESSIONS = {"a": "fake", "b": "fake-codex", "c": "fake-codex"}
MODELS = {"fake": ["fake-small", "fake-large"], "fake-codex": ["gpt-6.1-sol", "gpt-6.1-terra"]}
SERVED = "p"  # the session of the HTTP clients
# A restored snapshot may name a conversation that is in another host's home.
CREATION = {"provider": "fake", "cwd": ".", "name": SERVED, "on_lost": "transcript"}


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


class HttpUser:
    """A client of this host's server. Each call that may give a policy names it in the journal."""

    def __init__(self, client, directory):
        self._client, self._directory = client, directory
        self._numbers = itertools.count()

    async def take_turns(self, chance):
        while True:
            text = f"{SERVED}-{os.getpid()}-{next(self._numbers)} (served)."
            if chance.random() < 0.5:
                await self._call("prompt", content=text)
            elif submitted := await self._call("submit", content=text):
                await self._call("result", **submitted)
            await anyio.sleep(chance.uniform(0, 0.4))

    async def change_policies(self, chance):
        weights = {"open": 12, "restore": 2, "delete": 1, "close": 1, "suspend": 1}
        while True:
            [change] = chance.choices(list(weights), list(weights.values()))
            policy = chance.choice(["all", "read", "deny"])
            if change == "open":
                await self._call("open_session", permissions=policy)
            elif change == "restore" and (snapshot := await self._call("snapshot")):
                restoring = {"snapshot": snapshot, "replace": True, "permissions": policy}
                await self._send("restore_session", restoring)
            elif change == "delete":
                await self._call("delete_session")
            elif change in ("close", "suspend"):
                await self._call(change)
            # Whoever comes first mends what a close or a deletion has left.
            if change in ("delete", "close") or not await self._call("get_session"):
                created = await self._send("create_session", CREATION | {"permissions": policy})
                if not created:
                    await self._call("open_session")
            await anyio.sleep(chance.uniform(0, 1.5))

    async def _call(self, method, **params):
        return await self._send(method, {"session_id": SERVED, **params})

    async def _send(self, method, params):
        """The result, or None if it was refused."""
        call_id = f"{SERVED}-{os.getpid()}-{next(self._numbers)}"
        call = {"session": SERVED, "method": method, "pid": os.getpid()}
        given = {"policy": params.get("permissions"), "arguments": [params.get("content")]}
        note(self._directory, id=call_id, **call, **given)
        reply = await self._client.reply(method, **params)
        if error := reply.get("error"):
            note(
                self._directory, id=call_id, outcome=error["data"]["kind"], message=error["message"]
            )
        else:
            note(self._directory, id=call_id, outcome="ok")
        return reply.get("result")


async def main(url, lease_seconds, directory, seed, backend):
    bridge = Bridge(store=as_this_host(url), lease_seconds=float(lease_seconds))
    # The server does not run on trio.
    server = served(bridge, directory, allow_writes=True) if backend == "asyncio" else nullcontext()
    async with bridge, server as client, anyio.create_task_group() as group:
        if client:
            user = HttpUser(client, Path(directory))
            group.start_soon(user.take_turns, random.Random(seed + "turns"))
            group.start_soon(user.change_policies, random.Random(seed + "policies"))
        for name in SESSIONS:
            group.start_soon(use, bridge, name, Path(directory), random.Random(seed + name))
        await anyio.wait_readable(sys.stdin.fileno())
        group.cancel_scope.cancel()


if __name__ == "__main__":
    logging.basicConfig(format="%(created).3f %(process)d %(message)s")
    anyio.run(main, *sys.argv[1:], backend=sys.argv[-1])
