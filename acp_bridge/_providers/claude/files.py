"""Claude's log of a conversation, and the folder of tool results and sub-agents beside it."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from acp_bridge._providers.claude.settings import config_directory
from acp_bridge._providers.files import ConversationFiles, Found, files_in, newest

_LONGEST_SLUG = 200
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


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
