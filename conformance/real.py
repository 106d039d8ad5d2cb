"""What the tests of the real CLIs share."""

import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from acp_bridge import Bridge
from acp_bridge.testing._trial import read_until
from fake_providers.stubs import Stall

ANSWER = "Hello from the stub."
KEY_VARIABLE = {
    "claude": "ANTHROPIC_API_KEY",
    "codex": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
}
# Two listed models: as they are chosen, and how the id that reaches the API begins.
MODELS = {
    "claude": [("sonnet", "claude-sonnet"), ("haiku", "claude-haiku")],
    "codex": [("gpt-5.5", "gpt-5.5"), ("gpt-5.6-sol", "gpt-5.6-sol")],
    "gemini": [("gemini-2.5-pro", "gemini-2.5-pro"), ("gemini-3-flash-preview", "gemini-3-flash")],
}


def models_of(cli):
    return MODELS[cli.name]


@asynccontextmanager
async def session_on(rig, provider=None, **arguments):
    async with Bridge(persist=False) as bridge:
        yield await bridge.create_session(provider or rig.provider, cwd=rig.cwd, **arguments)


async def cancelled_turn(rig, session):
    """The result of a turn that is cancelled while the API is silent."""
    rig.stub.script(Stall())
    before = len(rig.stub.turns)
    async with session.stream("Take your time.") as turn:
        assert await read_until(turn, lambda: len(rig.stub.turns) > before)
        await session.cancel()
        async for _ in turn:
            pass
    return turn.result


def processes_in(rig):
    """The CLI and its tools, found by their directory, so that orphans are found too."""
    found = psutil.process_iter(["cwd", "name", "status"])
    return [p for p in found if p.info["cwd"] == str(rig.cwd) and p.info["status"] != "zombie"]


def files_holding(text, *folders):
    found = []
    for parent, _, names in (entry for folder in folders for entry in os.walk(folder)):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # a live CLI's files come and go
                if path.is_file() and text.encode() in path.read_bytes():
                    found.append(path)
    return found
