"""The pytest fixtures, which pytest finds once the package is installed.

Each fixture imports what it needs, so that other test runs pay nothing.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from acp_bridge import Bridge, Provider
    from fake_providers import Fake


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest refuses a module that is loaded twice: by its entry point's name, and by its own.
    for name in ("acp_bridge", __name__):
        if not pluginmanager.has_plugin(name):
            pluginmanager.set_blocked(name)


@pytest.fixture
def acp_fake(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Fake:
    """A `Fake` with a home of its own, to script and to ask what it saw.

    It plays `fake`. For a look-alike, parametrize it indirectly with a profile, such as
    `"fake-claude"`, or with a profile and a version, such as `("fake-gemini", "0.47.0")`.
    """
    from fake_providers import Fake

    wanted = getattr(request, "param", "fake")
    return Fake(tmp_path_factory.mktemp("fake"), *[wanted] if isinstance(wanted, str) else wanted)


@pytest.fixture
def acp_provider(acp_fake: Fake) -> Provider:
    """The `Provider` that runs `acp_fake`, named after its profile, for a bridge of your own."""
    from acp_bridge import Provider

    return Provider(name=acp_fake.profile, command=acp_fake.command, env=acp_fake.env)


@pytest.fixture
async def acp_bridge(acp_fake: Fake, acp_provider: Provider) -> AsyncIterator[Bridge]:
    """An open async `Bridge` with a store of its own, in which claude, codex and gemini are fakes.

    All three follow the script of `acp_fake`, and add to its record. The bridge also has
    `acp_provider`. Mark the test with `pytest.mark.anyio`.
    """
    from acp_bridge import Bridge, Provider
    from fake_providers import Fake

    providers = {acp_provider.name: acp_provider}
    for name in ("claude", "codex", "gemini"):
        profile = f"fake-{name}"
        fake = acp_fake if acp_fake.profile == profile else Fake(acp_fake.home, profile)
        providers[name] = Provider(name=name, base=profile, command=fake.command, env=fake.env)
    state_dir = acp_fake.home / "bridge"
    async with Bridge(state_dir=state_dir, providers=[*providers.values()]) as bridge:
        yield bridge
