"""The built-in providers by name. Each fake keeps the quirks of the CLI that it plays."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.traits import declared
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers.claude import Claude
from acp_bridge._providers.codex import Codex
from acp_bridge._providers.copilot import Copilot
from acp_bridge._providers.fake_files import FakeFiles
from acp_bridge._providers.gemini import Gemini
from acp_bridge._providers.kimi import Kimi
from acp_bridge._providers.opencode import OpenCode
from acp_bridge._providers.quirks import Ask, Folder, Quirks, Setup, Trust
from acp_bridge._providers.qwen import Qwen
from acp_bridge._providers.trait_observer import TraitObserver
from acp_bridge.events import Event, ToolCall


class _FakeObserver(TraitObserver):
    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        self.saw_model(dig(reply, "_meta", "fake/model"))
        return await super().conclude(reply, chosen, ask)


class _Fake(Quirks):
    observer = _FakeObserver

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return bool(dig(call.meta, "fake/mcp_server") == server)


class _FakeGemini(Gemini):
    """It has no business with the real one's home. Unless it is given one, it has an empty one."""

    def judge_folder(self, env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
        return super().judge_folder({"GEMINI_CLI_HOME": os.devnull, **env}, cwd, trust)

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        return launch

    def spare_terms(self, setup: Setup) -> object:
        if super().spare_terms(setup) is None:
            return None
        # What `shape` would have put into the launch.
        return setup.has_mcp_servers, setup.needs_mcp_servers, setup.additional_dirs, setup.folder

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        with tempfile.TemporaryDirectory(prefix="fake-gemini-") as scratch:
            launch = replace(launch, env={"GEMINI_CLI_HOME": scratch, **launch.env})
            yield super().shape(launch, replace(setup, cache_dir=Path(scratch), node=None))


def _as_fake(quirks: Quirks, profile: str) -> Quirks:
    quirks.package = None
    quirks.command = (sys.executable, "-P", "-m", "fake_providers", profile)
    quirks.variables = ("FAKE_PROVIDER_*", "PYTHONPATH")  # and so no real key
    quirks.stub_recipe = None
    quirks.conversation_files = quirks.conversation_files and FakeFiles
    return quirks.with_traits(declared(home_variable="FAKE_PROVIDER_HOME"))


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
    "opencode": OpenCode(),
    "copilot": Copilot(),
    "qwen": Qwen(),
    "kimi": Kimi(),
    **{name: _as_fake(quirks, name) for name, quirks in _FAKES.items()},
}
NO_BASE = Quirks()
