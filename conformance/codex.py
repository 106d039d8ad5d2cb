"""What the tests of the real codex share."""

import pytest

from acp_bridge.events import Notice
from conformance.versions import ALL
from fake_providers.stubs import ToolCall

every_codex = pytest.mark.parametrize("version", [cli.id for cli in ALL if cli.name == "codex"])


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def trust(folder):
    """The entry that codex's own prompt leaves in the user's `config.toml`."""
    return f'[projects."{folder}"]\ntrust_level = "trusted"\n'


def run(command):
    """A command that does not ask to leave the sandbox."""
    return ToolCall("exec_command", {"cmd": command})


async def notices_of(session, prompt):
    async with session.stream(prompt) as turn:
        return "\n".join([event.text async for event in turn if isinstance(event, Notice)])
