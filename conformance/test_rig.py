import pytest

from acp_bridge import Bridge


@pytest.mark.anyio
async def test_a_rigged_cli_reaches_its_stub_with_the_dummy_key(current_cli, monkeypatch):
    for name in ("ANTHROPIC_AUTH_TOKEN", "CODEX_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "the-hosts-own-key")
    with current_cli.rig() as rig:
        async with Bridge(persist=False) as bridge:
            session = await bridge.create_session(rig.provider, cwd=rig.cwd)
            assert (await session.prompt("hi")).text == "Hello from the stub."
        assert {turn.key for turn in rig.stub.turns} == {rig.key}
        assert "the-hosts-own-key" not in str([sent.headers for sent in rig.stub.requests])
    assert not rig.home.exists()
