"""Another host, for a test to kill: python -m tests.other_host STORE POLICY PROMPT...

It opens the session "s", submits each prompt under its own text as key, prints the ids, and stays.
"""

import sys

import anyio

from acp_bridge import Bridge


async def main(store, permissions, *prompts):
    async with Bridge(store=store or None, lease_seconds=2) as bridge:
        session = await bridge.open_session("s", permissions=permissions)
        ids = [await session.submit(prompt, key=prompt) for prompt in prompts]
        print(" ".join(ids), end="", flush=True)  # in one write
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
