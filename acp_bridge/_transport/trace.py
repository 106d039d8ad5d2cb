"""The opt-in wire trace: one JSON object for each line sent or received."""

import json
import logging
import os
import stat
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge._secrets import Secrets
from acp_bridge._threads import off_loop
from acp_bridge._transport.peer import Tap

logger = logging.getLogger("acp_bridge")

_BACKLOG_BYTES = 256 * 1024 * 1024
_Entry = tuple[float, str, str, bytes, Secrets]


class Trace:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._entries: list[_Entry] = []
        self._size = 0
        self._wake = anyio.Event()
        self._closing = False

    @classmethod
    async def open(cls, path: Path) -> "Trace":
        try:
            return cls(await off_loop(partial(_open_private, path)))
        except OSError as error:
            message = f"Cannot write the trace to {path}: {error.strerror}. Choose another file."
            raise BridgeError("invalid_argument", message) from None

    def tap(self, session_id: str, secrets: Secrets) -> Tap:
        def record(direction: str, line: bytes) -> None:
            if self._closing:
                return
            if self._size > _BACKLOG_BYTES:
                logger.error("The wire trace has stopped: its file cannot keep up.")
                self.close()
                return
            self._entries.append((time.time(), session_id, direction, line, secrets))
            self._size += len(line)
            self._wake.set()

        return record

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    async def run(self) -> None:
        """Write in a thread until closed. A trace that fails never fails a session."""
        with self._file:
            while self._entries or not self._closing:
                await self._wake.wait()
                if not self._closing:
                    self._wake = anyio.Event()
                entries, self._entries, self._size = self._entries, [], 0
                try:
                    await off_loop(partial(self._write, entries))
                except OSError as error:
                    logger.error("The wire trace has stopped: %s", error)
                    self.close()

    def _write(self, entries: list[_Entry]) -> None:
        rest = memoryview("".join(_render(*entry) + "\n" for entry in entries).encode())
        while rest:
            rest = rest[self._file.write(rest) :]


def _open_private(path: Path) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        with suppress(FileNotFoundError):
            if stat.S_ISREG(os.stat(name).st_mode):  # not a terminal or a pipe
                os.chmod(name, 0o600)
        return os.open(name, flags, 0o600)

    return open(path, "ab", 0, opener=opener)


def _render(when: float, session_id: str, direction: str, line: bytes, secrets: Secrets) -> str:
    entry = {"time": when, "session_id": session_id, "direction": direction}
    text = line.decode(errors="replace")
    try:
        return json.dumps(entry | {"message": secrets.mask_json(json.loads(text))}, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(entry | {"text": secrets.mask(text)})
