"""A session: settings in memory, and a conversation on disk."""

import json
import os
import time
from typing import TYPE_CHECKING, Self

from ._home import Home, append, entries, new_id, read, replace
from ._wire import Json, encode

if TYPE_CHECKING:
    from ._call import Call


class Session:
    def __init__(self, home: Home, profile: str, cwd: str) -> None:
        self._home = home
        self._profile = profile
        self.id = new_id()
        # What a later process gets back. A conversation's file is never shortened or removed,
        # so the record can name a turn's history by a file and a length.
        self.saved: Json = {"cwd": cwd, "conversation": new_id(), "created": time.time()}
        self.values: dict[str, str | bool] = {}
        self.turn: Call | None = None
        self.cost = 0.0

    @classmethod
    def find(cls, home: Home, profile: str, session_id: str) -> Self | None:
        if len(session_id) > 64 or not session_id.replace("-", "").isalnum():
            return None
        session = cls(home, profile, "")
        session.id = session_id
        if not (data := read(session._path)):
            return None
        session.saved = json.loads(data)
        return session

    @property
    def _path(self) -> str:
        return self._home.path("sessions", f"{self._profile}.{self.id}.json")

    @property
    def _conversation(self) -> str:
        return self._home.path("conversations", f"{self.saved['conversation']}.jsonl")

    @property
    def prompted(self) -> bool:
        return os.path.exists(self._conversation)

    def save(self, **changes: object) -> None:
        self.saved.update(changes)
        replace(self._path, encode(self.saved))

    def delete(self) -> None:
        os.unlink(self._path)

    def remember(self, role: str, text: str) -> int:
        """Add a message to the conversation, and return the size of what came before."""
        return append(self._conversation, encode({"role": role, "text": text}))

    def messages(self) -> list[Json]:
        return list(entries(read(self._conversation)))

    def fork(self, cwd: str) -> Self:
        fork = type(self)(self._home, self._profile, cwd)
        fork.saved = {**self.saved, **fork.saved}
        if self.prompted:
            append(fork._conversation, read(self._conversation))
        return fork
