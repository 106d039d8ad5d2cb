"""The fakes' profiles. A look-alike keeps the profile of the CLI that it plays."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers import claude, codex, gemini
from acp_bridge._providers.files import ConversationFiles, Found, files_in, is_log
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.gemini.folder import GeminiFolderRules
from acp_bridge._providers.gemini.launch import GeminiLauncher
from acp_bridge._providers.homes import remove
from acp_bridge._providers.observer import Ask, TraitObserver
from acp_bridge._providers.profile import Profile
from acp_bridge._providers.setup import Folder, FolderQuery, Setup
from acp_bridge.events import Event, ToolCall


class _FakeObserver(TraitObserver):
    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        self.saw_model(dig(reply, "_meta", "fake/model"))
        return await super().conclude(reply, chosen, ask)

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return bool(dig(call.meta, "fake/mcp_server") == server)


class _FakeFiles(ConversationFiles):
    """A look-alike's conversation, which travels as that of the CLI that it plays."""

    @property
    def root(self) -> Path:
        env = self.launch.env
        state = env.get("XDG_STATE_HOME") or user_home(env) / ".local" / "state"
        usual = os.path.join(state, "fake-providers")
        return Path(self.launch.cwd, env.get("FAKE_PROVIDER_HOME") or usual)

    def pattern(self) -> str:
        return rf"sessions/[\w-]+\.{self.id}\.json|conversations/[\w-]+\.jsonl"

    def search(self, since: float) -> Mapping[str, Found]:
        sessions = list(self.root.glob(f"sessions/*.{self.id}.json"))
        names = (json.loads(session.read_bytes())["conversation"] for session in sessions)
        logs = [self.root / "conversations" / f"{name}.jsonl" for name in names]
        return files_in(self.root, [*sessions, *logs])

    def as_duplicate(self, copy: Mapping[str, bytes]) -> Mapping[str, bytes]:
        saved = {name: json.loads(data) for name, data in copy.items() if not is_log(name)}
        changes = {"cost": 0, "backdated": True}  # as in the copies of claude and of gemini
        return {**copy, **{name: json.dumps(saved[name] | changes).encode() for name in saved}}

    def erase(self) -> None:
        """The log goes to the record, from which a test reads what each turn was given."""
        for name, file in self.find().items():
            if is_log(name):
                (self.root / "erased").mkdir(mode=0o700, exist_ok=True)
                file.path.replace(self.root / "erased" / file.path.name)
            remove(self.root, file.path)


class _FakeGeminiFolderRules(GeminiFolderRules):
    def judge(self, query: FolderQuery) -> Folder:
        return super().judge(replace(query, env={"GEMINI_CLI_HOME": os.devnull, **query.env}))

    def spare_terms(self, setup: Setup) -> object:
        if super().spare_terms(setup) is None:
            return None
        # What `shape` would have put into the launch.
        return setup.has_mcp_servers, setup.needs_mcp_servers, setup.additional_dirs, setup.folder


class _FakeGeminiLauncher(GeminiLauncher):
    """It has no business with the real one's home. Unless it is given one, it has an empty one."""

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        return launch

    @contextmanager
    def lifetime(self, launch: Launch, setup: Setup) -> Iterator[Launch]:
        with tempfile.TemporaryDirectory(prefix="fake-gemini-") as scratch:
            launch = replace(launch, env={"GEMINI_CLI_HOME": scratch, **launch.env})
            yield super().shape(launch, replace(setup, cache_dir=Path(scratch), node=None))


def _playing(name: str, profile: Profile, **parts: object) -> Profile:
    changes = {
        "package": None,
        "command": (sys.executable, "-P", "-m", "fake_providers", name),
        "variables": ("FAKE_PROVIDER_*", "PYTHONPATH"),  # So it is given no real key.
        "home_variable": "FAKE_PROVIDER_HOME",
        "files": _FakeFiles if profile.files else None,
    }
    return profile.model_copy(update=changes | parts)


PROFILES = {
    "fake": _playing("fake", Profile(output=_FakeObserver)),
    "fake-claude": _playing("fake-claude", claude.PROFILE),
    "fake-codex": _playing("fake-codex", codex.PROFILE),
    "fake-gemini": _playing(
        "fake-gemini", gemini.PROFILE, launch=_FakeGeminiLauncher(), folder=_FakeGeminiFolderRules()
    ),
}
