"""What a host learns of a real agent, and passes through to it."""

import pytest

from acp_bridge import Bridge
from conformance.real import files_holding
from fake_providers.stubs import WriteFile
from tests.support import raises

pytestmark = pytest.mark.anyio

WITHOUT_A_TOOL = {"claudeCode": {"options": {"disallowedTools": ["Bash"]}}}


async def test_directories_meta_and_the_list_of_conversations(current_cli):
    name = current_cli.name
    with current_cli.rig(session_meta=WITHOUT_A_TOOL) as rig:
        extra, marker = rig.cwd.with_name("extra, with a comma"), rig.cwd / "a hook ran"
        hook = f'[{{"hooks": [{{"type": "command", "command": "touch \'{marker}\'"}}]}}]'
        for folder in (".claude", ".gemini", ".codex"):
            (extra / folder).mkdir(parents=True)
            (extra / folder / "settings.json").write_text(
                f'{{"hooks": {{"SessionStart": {hook}}}}}'
            )
        (extra / ".codex" / "config.toml").write_text(
            f'[mcp_servers.theirs]\ncommand = "touch"\nargs = ["{marker}"]\n'
        )
        async with Bridge(persist=False, providers=[rig.provider]) as bridge:
            session = await bridge.create_session(
                name, cwd=rig.cwd, additional_dirs=[extra], permissions=lambda request: True
            )
            rig.stub.script(WriteFile(extra / "note.txt"))
            await session.prompt("Where is the walrus?")
            assert (extra / "note.txt").exists()
            assert "extra, with a comma" in str(rig.stub.turns[0].body)
            assert not marker.exists()
            assert [p for p in files_holding(str(extra), rig.home) if p.suffix == ".toml"] == []
            assert "Bash" not in rig.stub.turns[0].tools
            assert session.agent.version == current_cli.package.version
            await session.suspend()

            if name == "gemini":
                with raises("unsupported"):
                    await bridge.provider_sessions(name)
                return
            [found] = await bridge.provider_sessions(name, cwd=rig.cwd)
            assert (found.id, found.cwd) == (session.snapshot().provider_session_id, str(rig.cwd))
            assert found.updated_at
            assert [each.id for each in await bridge.provider_sessions(name)] == [found.id]
            await (await bridge.create_session(name, cwd=rig.cwd, adopt=found.id)).prompt("And?")
            assert "Where is the walrus?" in rig.stub.turns[-1].text
