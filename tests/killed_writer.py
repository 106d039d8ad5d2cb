"""For each delay on stdin: fork a host that counts, kill it, and print its last acknowledgement.

Forking saves an interpreter's start for each of the kills.
"""

import os
import signal
import sys
import time

import anyio

from acp_bridge import Bridge


async def count(acknowledgements, forever=True):
    async with Bridge() as bridge:
        session = await bridge.open_session("work")
        while forever:
            n = str(int(session.model) + 1)
            await session.configure(model=n, config_options={"n": n})
            os.write(acknowledgements, f"{n}\n".encode())


anyio.run(count, None, False)  # builds the validators once
for delay in sys.stdin:
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        anyio.run(count, writing)
    os.close(writing)
    with open(reading) as lines:
        first = lines.readline()
        time.sleep(float(delay))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        print(int([first, *lines][-1]), flush=True)
