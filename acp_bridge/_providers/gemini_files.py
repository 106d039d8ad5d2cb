"""Gemini's log of a conversation, with its large tool outputs and its sub-agents' logs."""

import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from acp_bridge._providers.files import ConversationFiles, Found, files_in, newest
from acp_bridge._providers.gemini_history import logs_of
from acp_bridge._providers.gemini_home import real_home

_MARKER = ".project_root"
"""Says which working directory a folder is for. Gemini takes any folder that is so marked."""


class GeminiFiles(ConversationFiles):
    _own: Path | None = None

    @cached_property
    def root(self) -> Path:
        return real_home(self.launch.env) / ".gemini" / "tmp"

    def pattern(self) -> str:
        log = rf"chats/session-[\w-]+-{self.id[:8]}\.jsonl"
        return rf"{log}|(chats/|tool-outputs/session-){self.id}/.+"

    def directory(self) -> Path:
        if not (folder := self._marked()):
            cwd = os.fsencode(self.launch.cwd)
            folder = self.root / f"project-{hashlib.sha256(cwd).hexdigest()[:12]}"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / _MARKER).unlink(missing_ok=True)  # The agent could have left a link there.
            (folder / _MARKER).write_bytes(cwd)
        return folder

    def search(self, since: float) -> Mapping[str, Found]:
        folder = self._marked()
        if not (folder and logs_of(self.id, [folder])):
            if not (log := newest(logs_of(self.id, self.root.glob("*")))):
                return {}
            folder = log.parents[1]
        sides = (folder / "chats" / self.id, folder / "tool-outputs" / f"session-{self.id}")
        beside = [path for side in sides for path in side.rglob("*")]
        return files_in(folder, [*logs_of(self.id, [folder]), *beside])

    def _marked(self) -> Path | None:
        if not self._own:
            cwd = os.path.normcase(self.launch.cwd)
            markers = sorted(self.root.glob(f"*/{_MARKER}"))
            ours = (m.parent for m in markers if os.fsdecode(m.read_bytes()).strip() == cwd)
            self._own = next(ours, None)
        return self._own
