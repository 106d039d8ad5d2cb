"""Qwen's log of a conversation.

As in its own forks, a copy has no sub-agent's log. Their answers are in the conversation's, and
each is resumed by a file that names an approval mode and an address.
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from acp_bridge._providers import folders
from acp_bridge._providers.files import ConversationFiles, Found, files_in, is_id, newest
from acp_bridge._providers.homes import (
    checked,
    plain_files,
    record_of,
    remove,
)
from acp_bridge._providers.qwen.settings import home_directory

_LOGS = ("projects/*/chats/**/{}.jsonl*", "projects/*/subagents/{}/*.jsonl")
_OWN = (
    *("projects/*/chats/**/{}.*", "projects/*/*/{}", "tmp/*/*/{}", "file-history/{}"),
    *("debug/{}.*", "plans/{}.*", "todos/{}.*"),
)
# A large output, in a folder that all of a directory's conversations share.
_OUTPUT = re.compile(rb"([0-9a-f]{64})[/\\]+(?:(tool-results)[/\\]+)?([\w.-]+\.(?:output|txt))")


class QwenFiles(ConversationFiles):
    @property
    def home(self) -> Path:
        return Path(self.launch.env.get("QWEN_RUNTIME_DIR") or home_directory(self.launch.env))

    @property
    def root(self) -> Path:
        return self.home / "projects"

    def pattern(self) -> str:
        return rf"chats/{self.id}\.jsonl"

    def search(self, since: float) -> Mapping[str, Found]:
        log = self._log_here()
        return files_in(log.parents[1], [log]) if log else {}

    def directory(self) -> Path:
        """Where it is already, since a fork's source may be at work there."""
        log = self._log_here()
        return log.parents[1] if log else checked(self.home, self._project())

    def begins_turn(self, line: bytes) -> bool:
        """A cancelled tool's result may come late."""
        record = record_of(line)
        return record.get("type") != "tool_result" and record.get("subtype") != "ui_telemetry"

    def renamed(self, copy: Mapping[str, bytes]) -> tuple[str, dict[str, bytes]]:
        """It numbers a prompt after those whose ids begin with the conversation's."""
        new_id, files = super().renamed(copy)
        old, new = (f'"{id_}########'.encode() for id_ in (self.id, new_id))
        return new_id, {name: data.replace(old, new) for name, data in files.items()}

    def follow_move(self) -> None:
        """Bring it to the launch's directory, since a resume looks nowhere else."""
        log, own = self._log_here(), self._project() / "chats" / f"{self.id}.jsonl"
        if not log:
            return
        if log != own:
            checked(self.home, own).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            log.replace(own)
        with own.open("rb") as lines:
            began_in = record_of(lines.readline()).get("cwd")
        status = own.with_suffix(".runtime.json")
        if began_in != self.launch.cwd:
            # It refuses a log that began elsewhere, unless this file says that it has moved.
            fields = {"schema_version": 1, "session_id": self.id, "work_dir": self.launch.cwd}
            no_process = {"pid": 0, "hostname": "", "started_at": 0, "qwen_version": None}
            folders.replace_file(status, json.dumps(fields | no_process).encode())

    def erase(self) -> None:
        if not is_id(self.id):
            return
        logs = plain_files(self.home, *(pattern.format(self.id) for pattern in _LOGS))
        outputs = self._outputs_in(logs)
        if outputs:  # A fork has its source's paths.
            every = plain_files(self.home, *(pattern.format("*") for pattern in _LOGS))
            outputs -= self._outputs_in(log for log in every if log not in logs)
        for output in outputs:
            remove(self.home, output)
        self.remove_named(self.home, *_OWN)

    def _log_here(self) -> Path | None:
        logs = f"projects/*/chats/{self.id}.jsonl"
        return newest(plain_files(self.home, logs)) if is_id(self.id) else None

    def _project(self) -> Path:
        """Its JavaScript makes a dash of each UTF-16 unit."""
        cwd = self.launch.cwd.lower() if sys.platform == "win32" else self.launch.cwd
        return self.root / re.sub(r"[^a-zA-Z0-9]", lambda c: "--" if c[0] > "\uffff" else "-", cwd)

    def _outputs_in(self, logs: Iterable[Path]) -> set[Path]:
        named = set()
        for log in logs:
            try:
                named |= set(_OUTPUT.findall(log.read_bytes()))
            except FileNotFoundError:  # Another conversation is being deleted too.
                continue
        return {self.home.joinpath("tmp", *map(bytes.decode, parts)) for parts in named}
