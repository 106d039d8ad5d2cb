"""A session: settings in memory, and a conversation on disk."""

import fcntl
import json
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from ._home import Home, append, entries, new_id, read, replace
from ._wire import Json, encode

if TYPE_CHECKING:
    from ._call import Call

DOLLARS_PER_TURN = 0.25  # Exact in binary, so that sums and differences are too.


class Session:
    def __init__(self, home: Home, profile: str, cwd: str) -> None:
        self._home = home
        self._profile = profile
        self.id = new_id()
        # What a later process gets back. A conversation's file is never shortened or removed,
        # so the record can name a turn's history by a file and a length.
        self.saved: Json = {"cwd": cwd, "conversation": new_id(), "created": time.time()}
        self.values: dict[str, str | bool] = {}
        self.servers: list[Json] = []
        self.turn: Call | None = None
        self._cost = 0.0
        self.notes: Json = {}  # What a look-alike's quirks keep while the process lives.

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

    @classmethod
    def in_directory(cls, home: Home, profile: str, cwd: str | None) -> list[Self]:
        """With None, in any."""
        names = [name.split(".") for name in os.listdir(home.path("sessions"))]
        found = (cls.find(home, profile, name[1]) for name in names if name[-1] == "json")
        return [session for session in found if session and cwd in (None, session.saved["cwd"])]

    @property
    def _path(self) -> str:
        return self._home.path("sessions", f"{self._profile}.{self.id}.json")

    @property
    def conversation_file(self) -> str:
        return self._home.path("conversations", f"{self.saved['conversation']}.jsonl")

    @property
    def prompted(self) -> bool:
        return os.path.exists(self.conversation_file)

    def save(self, **changes: object) -> None:
        self.saved.update(changes)
        replace(self._path, encode(self.saved))

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path)

    def hold(self) -> bool:
        """Claim the session until this process ends. False if another has it."""
        descriptor = os.open(f"{self._path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        return True

    def charge(self) -> Json:
        """Add a turn's price, and return the cost so far."""
        self._cost += DOLLARS_PER_TURN
        return {"amount": self._cost, "currency": "USD"}

    def remember(self, role: str, text: str) -> int:
        """Add a message to the conversation, and return the size of what came before."""
        return append(self.conversation_file, encode({"role": role, "text": text}))

    def messages(self) -> list[Json]:
        return list(entries(read(self.conversation_file)))

    def summary(self) -> Json:
        updated = time.gmtime(os.path.getmtime(self.conversation_file))
        return {
            "sessionId": self.id,
            "cwd": self.saved["cwd"],
            "title": self.messages()[0]["text"][:80],
            "updatedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", updated),
        }

    def fork(self, cwd: str) -> Self:
        fork = type(self)(self._home, self._profile, cwd)
        fork.saved = {**self.saved, **fork.saved}
        if self.prompted:
            append(fork.conversation_file, read(self.conversation_file))
        return fork
