"""The built-in providers by name. Each fake keeps the quirks of the CLI that it plays."""

import sys
from collections.abc import Mapping
from typing import Any

from acp_bridge._providers.claude import Claude
from acp_bridge._providers.codex import Codex
from acp_bridge._providers.gemini import Gemini
from acp_bridge._providers.quirks import Ask, Observer, Quirks, Setup
from acp_bridge._types import Launch
from acp_bridge._values import dig


class _FakeObserver(Observer):
    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> None:
        self.saw_model(dig(reply, "_meta", "fake/model"))


class _Fake(Quirks):
    observer = _FakeObserver


class _FakeGemini(Gemini):
    def shape(self, launch: Launch, setup: Setup) -> Launch:
        return launch  # it has no business with the real one's home


def _as_fake(quirks: Quirks, profile: str) -> Quirks:
    quirks.package = None
    quirks.command = (sys.executable, "-P", "-m", "fake_providers", profile)
    quirks.variables = ("FAKE_PROVIDER_*", "PYTHONPATH")  # and so no real key
    quirks.home_variable = "FAKE_PROVIDER_HOME"
    return quirks


_FAKES = {
    "fake": _Fake(),
    "fake-claude": Claude(),
    "fake-codex": Codex(),
    "fake-gemini": _FakeGemini(),
}
BASES: Mapping[str, Quirks] = {
    "claude": Claude(),
    "codex": Codex(),
    "gemini": Gemini(),
    **{name: _as_fake(quirks, name) for name, quirks in _FAKES.items()},
}
NO_BASE = Quirks()
