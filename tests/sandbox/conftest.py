import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from acp_bridge import Bridge, Provider, Traits
from tests.sandbox.support import PYTHON, choose_backend, put


@pytest.fixture(params=["bubblewrap", "landlock"])
def backend(request, tmp_path, monkeypatch):
    return choose_backend(request.param, tmp_path, monkeypatch)


@pytest.fixture
def bwrap(tmp_path, monkeypatch):
    return choose_backend("bubblewrap", tmp_path, monkeypatch)


@pytest.fixture
def no_backend(tmp_path, monkeypatch):
    return choose_backend("none", tmp_path, monkeypatch)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    put(home / "secret.txt", "the-secret")
    put(home / ".gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def shell_agent(tmp_path):
    """Makes the provider. Its script is a copy, so that it brings no project along."""
    (tmp_path / "agent").mkdir()
    script = shutil.copy(Path(__file__).with_name("shell_agent.py"), tmp_path / "agent")

    def provider(*arguments, **fields):
        command = [PYTHON, script, *arguments]
        traits = Traits(state_paths=["~/.shell-agent"])
        return Provider(**{"name": "shell", "command": command, "traits": traits} | fields)

    return provider


@pytest.fixture
def shell(shell_agent, cwd):
    """`async with shell(permissions) as run`, where `await run(command)` gives its output.

    The output ends in the exit status, as in `[0]`. `run.session` and `run.bridge` are there too.
    """

    @asynccontextmanager
    async def opened(permissions=None, *, provider=None, bridge=(), **arguments):
        async def run(command):
            run.result = await run.session.prompt(command)
            return run.result.text

        async with Bridge(**dict(bridge)) as run.bridge:
            run.session = await run.bridge.create_session(
                provider or shell_agent(), **{"cwd": cwd, "permissions": permissions} | arguments
            )
            yield run

    return opened
