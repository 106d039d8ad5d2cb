"""A real CLI that was started in another directory must serve a session as its own would."""

import json
import re

import pytest

from acp_bridge import Bridge
from conformance.real import models_of
from fake_providers.stubs import Shell
from tests.support import until

pytestmark = pytest.mark.anyio

INSTRUCTIONS = {"claude": "CLAUDE.md", "codex": "AGENTS.md", "gemini": "GEMINI.md"}


def give_gemini_a_hook(rig):
    """One of the user's own, which runs only if gemini trusts the session's folder."""
    path = rig.home / ".gemini" / "settings.json"
    hooks = {"BeforeAgent": [{"hooks": [{"type": "command", "command": "echo >> hook-ran"}]}]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hooks": hooks}))


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
async def test_a_spare_has_the_sessions_folder_model_and_conversation(find_cli, name, caplog):
    caplog.set_level("INFO", "acp_bridge")
    cli = find_cli(name)
    model, model_id = models_of(cli)[0]
    gateway = "enforce" if name == "codex" else "off"
    with cli.rig(gateway=gateway) as rig:
        (rig.cwd / INSTRUCTIONS[cli.name]).write_text("Mind the walrus.")
        async with Bridge(persist=False, providers=[rig.provider], spares={cli.name: 1}) as bridge:
            session = await bridge.create_session(
                cli.name, cwd=rig.cwd, model=model, permissions=lambda request: True
            )
            await until(lambda: "for no session" in caplog.text, 60)
            if cli.name == "gemini":  # instructions need trust, which is part of its launch
                give_gemini_a_hook(rig)
            await session.start()  # Spares follow this start's folder and policy.
            await session.suspend()
            await until(lambda: caplog.text.count("for no session") == 2, 60)
            spares = caplog.text.count("for no session")

            rig.stub.script(Shell("pwd > where"))
            first = await session.prompt("Say where you are.")
            await until(lambda: caplog.text.count("for no session") > spares, 60)
            await session.suspend()
            await session.prompt("And now?")

        assert len(re.findall("took the spare", caplog.text)) == 2
        assert (rig.cwd / "where").read_text().strip() == str(rig.cwd)
        assert all(turn.model.startswith(model_id) for turn in rig.stub.turns)
        assert all("Mind the walrus." in turn.text for turn in rig.stub.turns)
        assert not any("cache/empty" in turn.text for turn in rig.stub.turns)
        assert "Say where you are." in rig.stub.turns[-1].text
        assert (first.model_evidence == "witnessed") == (gateway == "enforce")
        assert (rig.cwd / "hook-ran").exists() == (cli.name == "gemini")
