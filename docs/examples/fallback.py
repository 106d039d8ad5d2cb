"""When a provider is rate limited or down, go on with the next. The conversation follows.

python fallback.py "First prompt" "Second prompt" [--providers claude codex gemini]
"""

import argparse
import sys

from acp_bridge import BridgeError
from acp_bridge.sync import Bridge

UNAVAILABLE = {
    "auth_required",
    "provider_crashed",
    "provider_error",
    "provider_not_installed",
    "rate_limited",
    "timeout",
}


def prompt_with_fallback(session, prompt, providers):
    spares = [provider for provider in providers if provider != session.provider]
    switch_to = None
    while True:
        try:
            if switch_to:  # this can fail too: a live session starts the new provider at once
                session.switch_provider(switch_to)
            return session.prompt(prompt)
        except BridgeError as error:
            # After a tool has run, sending the prompt again could do its work twice.
            has_acted = error.partial and error.partial.tool_calls
            if error.kind not in UNAVAILABLE or has_acted or not spares:
                raise
            switch_to = spares.pop(0)
            print(f"{error.kind}: trying {switch_to}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prompts", nargs="+")
    parser.add_argument(
        "--providers", nargs="+", default=["fake-claude", "fake-codex", "fake-gemini"]
    )
    arguments = parser.parse_args()
    with Bridge(persist=False) as bridge:
        session = bridge.create_session(arguments.providers[0], cwd=".")
        for prompt in arguments.prompts:
            result = prompt_with_fallback(session, prompt, arguments.providers)
            print(f"{session.provider}: {result.text}")
