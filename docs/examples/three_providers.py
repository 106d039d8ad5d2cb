"""Three providers answer one prompt at once. One that fails does not stop the others.

python three_providers.py "What does this project do?" [claude codex gemini]
"""

import argparse

import anyio

from acp_bridge import Bridge, BridgeError


async def ask(bridge, provider, prompt):
    try:
        session = await bridge.create_session(provider, cwd=".")
        result = await session.prompt(prompt)
    except BridgeError as error:
        print(f"{provider} failed ({error.kind}): {error}")
    else:
        print(f"{provider} ({result.model}): {result.text}")


async def main(prompt, providers):
    async with Bridge(persist=False) as bridge, anyio.create_task_group() as tasks:
        for provider in providers:
            tasks.start_soon(ask, bridge, provider, prompt)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument(
        "providers", nargs="*", default=["fake-claude", "fake-codex", "fake-gemini"]
    )
    arguments = parser.parse_args()
    anyio.run(main, arguments.prompt, arguments.providers)
