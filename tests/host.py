"""A host for a test to signal: python -m tests.host BACKEND DIRECTORY [fork]."""

import logging
import os
import sys
import time

import anyio

from acp_bridge import Bridge


async def main(cwd, fork=None):
    async with Bridge(persist=False) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        async with session.stream("hi") as turn:
            await anext(turn)
            child = os.fork() if fork else None
            if child == 0:  # it has a copy of each of the host's pipes
                time.sleep(60)  # noqa: ASYNC251
                os._exit(0)
            logging.basicConfig(stream=sys.stdout, level=logging.WARNING)
            logging.getLogger("acp_bridge").setLevel(logging.DEBUG)
            print(child or 0, flush=True)
            await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
