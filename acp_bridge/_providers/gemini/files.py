"""Gemini's log of a conversation, with its large tool outputs and its sub-agents' logs."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from acp_bridge._model.values import dig, objects
from acp_bridge._providers.files import ConversationFiles, Found, files_in, is_id, newest
from acp_bridge._providers.gemini.home import real_home
from acp_bridge._providers.homes import (
    editing,
    record_of,
    remove,
)

_MARKER = ".project_root"
"""Says which working directory a folder is for. Gemini takes any folder that is so marked."""
_LONG_AGO = "chats/session-2000-01-01T00-00"
_RESULT = re.compile(rb'"result"(?=:\[\{"functionResponse":\{"id":"([^"]*)")')
_BESIDE = ("*/{}", "*/chats/{}", "*/tool-outputs/session-{}", "*/logs/session-{}.jsonl")


class GeminiFiles(ConversationFiles):
    _own: Path | None = None

    @cached_property
    def root(self) -> Path:
        return real_home(self.launch.env) / ".gemini" / "tmp"

    def pattern(self) -> str:
        log = rf"chats/session-[\w-]+-{self.id[:8]}\.jsonl"
        return rf"{log}|(chats/|tool-outputs/session-){self.id}/.+"

    def directory(self) -> Path:
        folder = self._marked()
        if not folder:
            cwd = os.fsencode(self.launch.cwd)
            folder = self.root / f"project-{hashlib.sha256(cwd).hexdigest()[:12]}"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / _MARKER).unlink(missing_ok=True)  # The agent could have left a link there.
            (folder / _MARKER).write_bytes(cwd)
        return folder

    def search(self, since: float) -> Mapping[str, Found]:
        folder = self._marked()
        if not (folder and _logs_of(self.id, [folder])):
            log = newest(_logs_of(self.id, self.root.glob("*")))
            if not log:
                return {}
            folder = log.parents[1]
        sides = (folder / "chats" / self.id, folder / "tool-outputs" / f"session-{self.id}")
        beside = [path for side in sides for path in side.rglob("*")]
        return files_in(folder, [*_logs_of(self.id, [folder]), *beside])

    def log_among(self, names: Iterable[str]) -> str | None:
        """A load by 0.47 begins a second log, and goes on in the first."""
        return min((name for name in names if name.startswith("chats/session-")), default=None)

    def cited_as(self, name: str) -> str | None:
        """A trimmed output is cited by its path. A sub-agent's log is neither cited nor needed."""
        return None if name.startswith("chats/session-") else Path(name).stem

    def as_duplicate(self, copy: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """A load by 0.47 empties the log that has the present minute in its name."""
        sides = {name: data for name, data in copy.items() if self.cited_as(name)}
        log = _with_each_result_once(copy[str(self.log_among(copy))])
        return {**sides, f"{_LONG_AGO}-{self.id[:8]}.jsonl": log}

    def erase(self) -> None:
        """A conversation that has moved has files in the folder of each directory that it had."""
        if not is_id(self.id):
            return
        self.remove_named(self.root, *_BESIDE)
        for path in self.root.glob("*/logs.json"):
            _drop_prompts(self.root, path, self.id)
        for log in _logs_of(self.id, self.root.glob("*")):
            remove(self.root, log)

    def new_id(self, old: str) -> str:
        return str(uuid.uuid4())  # A log's name has only the start, so that must differ too.

    def new_name(self, name: str, new_ids: Mapping[str, str]) -> str:
        old, new = (f"-{id_[:8]}.jsonl" for id_ in (self.id, new_ids[self.id]))
        return super().new_name(name, new_ids).replace(old, new)

    def _marked(self) -> Path | None:
        if not self._own:
            cwd = os.path.normcase(self.launch.cwd)
            markers = sorted(self.root.glob(f"*/{_MARKER}"))
            ours = (m.parent for m in markers if os.fsdecode(m.read_bytes()).strip() == cwd)
            self._own = next(ours, None)
        return self._own


def rescue_first_prompt(home: Path, session_id: str) -> None:
    """Mend a conversation's log so that 0.72 loads all of it.

    When it trims large tool outputs, it merges the first prompt into the message that describes the
    session. A load drops that message and writes a fresh one, and the first prompt goes with it.
    The log is only ever appended to, so the repair is two more lines: they part the two again.
    """
    for log in _logs_of(session_id, (home / ".gemini" / "tmp").glob("*")):
        _mend(log)


def _with_each_result_once(log: bytes) -> bytes:
    """A result is logged with its call and as a message, and 0.47 would give the model both."""
    answered = set()
    for record in map(record_of, log.splitlines()):
        for message in (record, *objects(dig(record, "$set", "messages"))):
            parts = objects(dig(message, "content")) if dig(message, "type") == "user" else []
            answered |= {str(dig(part, "functionResponse", "id")).encode() for part in parts}
    return _RESULT.sub(lambda found: b'"repeat"' if found[1] in answered else found[0], log)


def _drop_prompts(top: Path, path: Path, session_id: str) -> None:
    """Its terminal keeps a list of all prompts, which an adopted conversation has some in."""
    with editing(top, path) as file:
        try:
            prompts = objects(json.load(file)) if file else []
        except ValueError:  # Gemini too takes a damaged list for an empty one.
            return
        others = [prompt for prompt in prompts if prompt.get("sessionId") != session_id]
        if file and len(others) < len(prompts):
            file.seek(0)
            file.write(json.dumps(others, indent=2).encode())
            file.truncate()


def _logs_of(session_id: str, folders: Iterable[Path]) -> list[Path]:
    """A log's name has only the start of its id."""
    logs = (log for folder in folders for log in folder.glob("chats/session-*.jsonl"))
    named = (log for log in logs if log.stem.endswith(f"-{session_id[:8]}"))
    return [log for log in named if _session_of(log) == session_id]


def _mend(log: Path) -> None:
    merged = _messages(log)
    first = next(iter(merged), None)
    message = None if first is None else merged[first]
    if not message:
        return
    context, *prompt = message["content"]
    rescued = {**message, "id": str(uuid.uuid4()), "type": "user", "content": prompt}
    order = [first, rescued["id"], *list(merged)[1:]]
    patch = {"$patch": {"updates": [{"id": first, "content": [context]}], "orderIds": order}}
    with log.open("a", encoding="utf-8") as file:  # its last line may be half written
        file.write(f"\n{json.dumps(rescued)}\n{json.dumps(patch)}\n")


def _messages(log: Path) -> dict[str, dict[str, Any] | None]:
    """The ids in their order, each with its message if that is a merged one."""
    messages: dict[str, dict[str, Any] | None] = {}
    for record in _records(log):
        patch, replacement = record.get("$patch"), dig(record, "$set", "messages")
        if isinstance(patch, dict):
            for update in (patch, *objects(patch.get("updates"))):
                if update.get("id") in messages and "content" in update:
                    messages[update["id"]] = _if_merged(update)
            for id_ in patch.get("removeIds", ()):
                messages.pop(id_, None)
            for id_ in patch.get("orderIds", ()):
                if id_ in messages:
                    messages[id_] = messages.pop(id_)
        elif "id" in record:
            messages[record["id"]] = _if_merged(record)
        elif replacement is not None:
            messages = {message["id"]: _if_merged(message) for message in objects(replacement)}
    return messages


def _if_merged(message: dict[str, Any]) -> dict[str, Any] | None:
    parts = objects(message.get("content"))
    merged = len(parts) > 1 and str(parts[0].get("text")).startswith("<session_context>")
    return message if merged else None


def _session_of(log: Path) -> object:
    with log.open("rb") as file:
        return dig(record_of(file.readline()), "sessionId")


def _records(log: Path) -> Iterator[dict[str, Any]]:
    with log.open("rb") as file:
        yield from map(record_of, file)
