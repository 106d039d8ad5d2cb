"""A look-alike's conversation, which travels as that of the CLI that it plays."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers.files import ConversationFiles, Found, files_in
from acp_bridge._providers.quirks import user_home


class FakeFiles(ConversationFiles):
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
