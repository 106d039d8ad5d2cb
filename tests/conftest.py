import signal

import pytest

from acp_bridge import Bridge
from fake_providers import Fake
from tests.postgres import pgbouncer, pgbouncer_url, postgres, postgres_url  # noqa: F401
from tests.support import provider_for

# A background job or nohup leaves these ignored, and the processes that tests signal inherit that.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda number, frame: None)


@pytest.fixture
def anyio_backend():
    """asyncio. A module that must also hold on trio sets `pytestmark = both_backends`."""
    return "asyncio"


@pytest.fixture(autouse=True)
def private_directories(tmp_path, monkeypatch):
    """No test touches the user's sessions, or installs a provider by accident."""
    monkeypatch.setenv("ACP_BRIDGE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("ACP_BRIDGE_STORE", raising=False)
    monkeypatch.setenv("ACP_BRIDGE_NO_INSTALL", "1")
    monkeypatch.setenv("FAKE_PROVIDER_HOME", str(tmp_path / "fake"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def fake(tmp_path):
    """The agent behind the built-in `fake`, in this process and in any that a test starts."""
    return Fake(tmp_path / "fake")


@pytest.fixture
def cwd(tmp_path):
    (path := tmp_path / "project").mkdir()
    return path


@pytest.fixture
async def bridge(fake):
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        yield bridge


@pytest.fixture
async def session(bridge, cwd):
    return await bridge.create_session("fake", cwd=cwd)
