"""Copilot's folder for a conversation: its events, sub-agents' too, and the model's own notes.

A copy has neither `workspace.yaml`, which copilot writes anew, nor `session.db`. That database
cannot be cut at a turn, and holds workflows that a resume may run.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from acp_bridge._providers.copilot.settings import config_file
from acp_bridge._providers.databases import (
    clear_unused_space,
    connect,
    delete_rows,
    tables_of,
)
from acp_bridge._providers.files import ConversationFiles, Found, files_in
from acp_bridge._providers.homes import (
    Record,
    blanked,
    checked,
    is_behind_link,
    plain_files,
    record_of,
    remove,
)

_LATE = ("abort", "assistant.", "permission.", "session.usage_record", "subagent.", "tool.")
# A resume would restore these: grants, modes that do not ask, and prompts that run by themselves.
_STANDING = ("permission.", "session.permission", "session.schedule_")


class CopilotFiles(ConversationFiles):
    @property
    def home(self) -> Path:
        return config_file(self.launch.env).parent

    @property
    def root(self) -> Path:
        return self.home / "session-state"

    def pattern(self) -> str:
        return rf"{self.id}/(events\.jsonl|plan\.md|(checkpoints|files|research)/.+)"

    def search(self, since: float) -> Mapping[str, Found]:
        folder = self.root / self.id
        return {} if is_behind_link(self.home, folder) else files_in(self.root, folder.rglob("*"))

    def directory(self) -> Path:
        return checked(self.home, self.root)

    def log_among(self, names: Iterable[str]) -> str | None:
        log = f"{self.id}/events.jsonl"
        return log if log in names else None

    def begins_turn(self, line: bytes) -> bool:
        return not str(record_of(line).get("type")).startswith(_LATE)

    def cut(self, copy: Mapping[str, bytes], mark: str) -> dict[str, bytes] | None:
        """A checkpoint is a compaction's summary, which would tell of the later turns."""
        kept, log = super().cut(copy, mark), f"{self.id}/events.jsonl"
        if kept and b'"session.compaction_complete"' in copy[log][len(kept[log]) :]:
            return {n: data for n, data in kept.items() if n.split("/")[1] != "checkpoints"}
        return kept

    def renamed(self, copy: Mapping[str, bytes]) -> tuple[str, dict[str, bytes]]:
        """The notes keep their names and their text."""
        log, new_id = f"{self.id}/events.jsonl", self.new_id(self.id)
        files = dict(copy)
        if log in files:
            old, new = (f'"{id_}"'.encode() for id_ in (self.id, new_id))
            files[log] = blanked(files[log].replace(old, new), _stand_in)
        return new_id, {new_id + name.removeprefix(self.id): data for name, data in files.items()}

    def erase(self) -> None:
        if not self.allows(f"{self.id}/events.jsonl"):
            return
        for path in (self.id, f".session-operation-locks/{self.id}.lock"):
            remove(self.home, self.root / path)
        for index in plain_files(self.home, "session-store.db"):  # It searches all conversations.
            with connect(index, "rw") as database:
                delete_rows(database, [self.id], "sessions", ["session_id"])
                if database.total_changes and "search_index" in tables_of(database):
                    # Its words stay until it is merged.
                    database.execute("INSERT INTO search_index(search_index) VALUES ('optimize')")
                clear_unused_space(database, index)


def _stand_in(record: Record) -> Record | None:
    if not str(record.get("type")).startswith(_STANDING):
        return None
    place = {key: record.get(key) for key in ("id", "timestamp", "parentId")}
    return {"type": "omitted", "data": {}, **place}
