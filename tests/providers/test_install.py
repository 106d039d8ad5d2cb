"""Finding or installing a provider, against stand-ins for node and npm."""

import sys

import anyio
import pytest

from acp_bridge import Bridge
from tests.support import raises

pytestmark = pytest.mark.anyio
AGENT = """
import os, sys
os.execv(sys.executable, [sys.executable, "-m", "fake_providers", "fake-claude"])
"""
NPM = """
import pathlib, sys
here = pathlib.Path(__file__).parent
with open(here / "npm.log", "a") as log:
    print(sys.argv[-1], file=log)
bin = pathlib.Path(sys.argv[sys.argv.index("--prefix") + 1], "node_modules/.bin")
bin.mkdir(parents=True)
(bin / "claude-agent-acp").symlink_to(here / "agent")
if (here / "offline").exists():
    sys.exit("npm error ENOTFOUND")
"""


def program(path, code):
    path.write_text(f"#!{sys.executable}\n{code}")
    path.chmod(0o755)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    program(tools / "node", "print('v24.1.0')")
    program(tools / "npm", NPM)
    program(tools / "agent", AGENT)
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ACP_BRIDGE_NO_INSTALL")
    return tools


async def ask_claude(cwd, **settings):
    async with Bridge(**settings) as bridge:
        session = await bridge.create_session("claude", cwd=cwd)
        await session.prompt("hi")
    return [event.text async for event in session.events() if event.kind == "notice"]


async def test_hosts_that_start_at_once_install_the_pinned_version_once(tools, cwd):
    notices = await anyio.gather(*(ask_claude(cwd) for _ in range(3)))
    assert (tools / "npm.log").read_text() == "@agentclientprotocol/claude-agent-acp@0.101.0\n"
    assert str(notices).count("Installing @agentclientprotocol") == 1
    assert await ask_claude(cwd, install=False) == []


async def test_an_installed_binary_comes_first(tools, cwd):
    (tools / "claude-agent-acp").symlink_to(tools / "agent")
    await ask_claude(cwd)
    assert not (tools / "npm.log").exists()


async def test_installing_can_be_forbidden(tools, cwd, monkeypatch):
    with raises("provider_not_installed", "npm install -g"):
        await ask_claude(cwd, install=False)
    monkeypatch.setenv("ACP_BRIDGE_NO_INSTALL", "1")
    with raises("provider_not_installed", "turned off"):
        await ask_claude(cwd)
    assert not (tools / "npm.log").exists()


async def test_a_failed_install_says_why_and_is_not_taken_for_a_whole_one(tools, cwd):
    (tools / "offline").touch()
    with raises("provider_not_installed", "ENOTFOUND"):
        await ask_claude(cwd)
    (tools / "offline").unlink()
    await ask_claude(cwd)
    assert len((tools / "npm.log").read_text().splitlines()) == 2


@pytest.mark.parametrize("installed", [False, True])
async def test_a_missing_or_old_node_is_named(tools, cwd, installed):
    if installed:
        (tools / "package.json").write_text('{"name": "agent", "engines": {"node": ">=22"}}')
        (tools / "claude-agent-acp").write_text("#!/usr/bin/env node\n")
        (tools / "claude-agent-acp").chmod(0o755)
    program(tools / "node", "print('v20.3.1')")
    with raises("provider_not_installed", r"Node.js 22 or later, and .*node is version 20.3.1"):
        await ask_claude(cwd)
    (tools / "node").unlink()
    with raises("provider_not_installed", "Node.js 22 or later, and PATH has none"):
        await ask_claude(cwd)
