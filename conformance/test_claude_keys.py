"""Which key the real Claude Code sends, where it sends it, and who else sees it."""

import pytest

from conformance.claude_support import every_claude, write
from conformance.real import session_on
from fake_providers.stubs import AnthropicStub, Shell

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(240)]


@every_claude
@pytest.mark.parametrize("rival", ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"])
async def test_the_callers_key_and_address_beat_the_users_settings(cli, rival, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "rival-of-the-host")
    with cli.rig() as rig, AnthropicStub() as elsewhere:
        env = {
            rival: "rival-of-the-file",
            "ANTHROPIC_BASE_URL": elsewhere.url,
            "CLAUDE_CODE_EFFORT_LEVEL": "low",
            "CLAUDE_CODE_USE_FOUNDRY": "1",
            "ANTHROPIC_FOUNDRY_BASE_URL": elsewhere.url,
            "CLAUDE_CODE_SKIP_FOUNDRY_AUTH": "1",
        }
        settings = {"env": env, "apiKeyHelper": "echo rival-of-the-helper"}
        write(rig.home, {".claude/settings.json": settings})
        given = {name: v for name, v in rig.provider.env.items() if name != "ANTHROPIC_AUTH_TOKEN"}
        provider = rig.provider.model_copy(update={"env": given})
        rig.stub.script(Shell("printenv"))
        async with session_on(rig, provider, model="sonnet", permissions="all") as session:
            await session.prompt("Show the variables of your shell.")
            shown = rig.stub.turns[-1]
            await session.set_config_option("effort", "high")
            await session.prompt("Think harder.")
        assert elsewhere.requests == []
        assert {request.key for request in rig.stub.requests} == {rig.key}
        assert not any("rival" in str(request.headers) for request in rig.stub.requests)
        assert "DISABLE_TELEMETRY=1" in shown.text
        assert rig.key not in shown.text
        assert rig.stub.turns[-1].effort == "high"
        # No title is asked for, so no other model sees the first prompt.
        assert {request.model[:13] for request in rig.stub.requests} == {"claude-sonnet"}


@every_claude
async def test_the_hosts_vertex_switch_brings_its_region(cli, monkeypatch):
    with cli.rig() as rig:
        host = {
            "CLAUDE_CODE_USE_VERTEX": "1",
            "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
            "CLOUD_ML_REGION": "europe-west1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "a-project",
            "ANTHROPIC_VERTEX_BASE_URL": rig.stub.url,
        }
        for name, value in host.items():
            monkeypatch.setenv(name, value)
        # An address that the caller gives would turn the host's switch off.
        monkeypatch.setenv("ANTHROPIC_BASE_URL", rig.stub.url)
        env = {name: v for name, v in rig.provider.env.items() if name != "ANTHROPIC_BASE_URL"}
        provider = rig.provider.model_copy(update={"env": env})
        async with session_on(rig, provider, model="sonnet") as session:
            await session.prompt("Hello.")
        assert "/projects/a-project/locations/europe-west1/" in rig.stub.turns[-1].path
        assert "claude-sonnet" in rig.stub.turns[-1].path
