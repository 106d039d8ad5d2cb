"""Claude's log of a conversation, and the folder of tool results and sub-agents beside it."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from acp_bridge._model.values import dig, objects
from acp_bridge._providers.claude.settings import config_directory
from acp_bridge._providers.files import ConversationFiles, Found, files_in, is_id, newest
from acp_bridge._providers.homes import (
    blank_lines,
    record_of,
)

_LONGEST_SLUG = 200
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_SIDE_FILE = re.compile(r".*/(?:subagents/agent-|tool-results/)([\w-]+)\.[\w.]+")
# The rest of what it names after a conversation, from its home.
_BESIDE = (
    "debug/{}.txt",
    "file-history/{}",
    "session-env/{}",
    "tasks/{}",
    "todos/{}-*",
    "telemetry/*.{}.*",
)


class ClaudeFiles(ConversationFiles):
    @property
    def root(self) -> Path:
        return config_directory(self.launch.env) / "projects"

    def pattern(self) -> str:
        return rf"{self.id}(\.jsonl|/.+)"

    def directory(self) -> Path:
        return self.root / _slug(unicodedata.normalize("NFC", os.path.realpath(self.launch.cwd)))

    def search(self, since: float) -> Mapping[str, Found]:
        log: Path | None = self.directory() / f"{self.id}.jsonl"
        if log and not log.exists():  # begun in another directory, it goes on in that one's folder
            log = newest(self.root.glob(f"*/{log.name}"))
        return files_in(log.parent, [log, *(log.parent / self.id).rglob("*")]) if log else {}

    def begins_turn(self, line: bytes) -> bool:
        """A prompt is queued first. The end of a cancelled turn may be written after its reply."""
        record = record_of(line)
        if dig(record, "type") != "user":
            return dig(record, "type") in ("queue-operation", "system", None)
        blocks = objects(dig(record, "message", "content"))
        return not (blocks and all(map(_ends_turn, blocks)))

    def cited_as(self, name: str) -> str | None:
        found = _SIDE_FILE.fullmatch(name)
        return found[1] if found else None

    def as_duplicate(self, copy: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """It passes over a kind of line that it does not know, so the cost begins at nothing."""
        log = f"{self.id}.jsonl"
        return {
            **copy,
            log: re.sub(rb'(?m)^\{"type":"cost-state"', b'{"type":"cost-spent"', copy[log]),
        }

    def erase(self) -> None:
        """A conversation that has moved has files in the folder of each directory that it had."""
        home = self.root.parent
        self.remove_named(self.root, "*/{}", "*/{}.jsonl*")
        self.remove_named(home, *_BESIDE)
        if is_id(self.id):
            blank_lines(home, home / "history.jsonl", "sessionId", [self.id])


def _ends_turn(block: Mapping[str, object]) -> bool:
    is_interruption = str(block.get("text")).startswith("[Request interrupted by user")
    return is_interruption or block.get("type") == "tool_result"


def _slug(cwd: str) -> str:
    """As its JavaScript makes it: by UTF-16 units, with a 32-bit hash in base 36 if it is long."""
    units = memoryview(cwd.encode("utf-16", "surrogatepass")).cast("H")[1:]
    slug = re.sub(r"[^a-zA-Z0-9]", "-", "".join(map(chr, units)))
    if len(slug) <= _LONGEST_SLUG:
        return slug
    number, digits = 0, ""
    for unit in units:
        number = (number * 31 + unit) % 2**32
    number = min(number, 2**32 - number)
    while number:
        number, digit = divmod(number, 36)
        digits = _DIGITS[digit] + digits
    return f"{slug[:_LONGEST_SLUG]}-{digits or 0}"
