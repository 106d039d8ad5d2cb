"""The opt-in wire trace: one JSON object for each line sent or received."""

import errno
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

from acp_bridge._model.errors import BridgeError
from acp_bridge._transport.peer import Tap
from acp_bridge._util.descriptors import close_on_fork, limit_reached
from acp_bridge._util.secrets import Secrets
from acp_bridge._util.threads import off_loop

logger = logging.getLogger("acp_bridge")

_BACKLOG_BYTES = 256 * 1024 * 1024
_STALL_SECONDS = 1  # how long a close waits for a pipe's reader to take more
_READER_POLL_SECONDS = 0.05
_Entry = tuple[float, str, str, bytes, Secrets]


class Trace:
    def __init__(self, path: Path, file: BinaryIO | None) -> None:
        self._path = path
        self._file = file
        self._entries: list[_Entry] = []
        self._size = 0
        self._wake = anyio.Event()
        self._closing = False

    @classmethod
    async def open(cls, path: Path) -> "Trace":
        try:
            return cls(path, await off_loop(partial(_open_private, path)))
        except OSError as error:
            message = f"Cannot write the trace to {path}: {error.strerror}. Choose another file."
            raise limit_reached(error) or BridgeError("invalid_argument", message) from None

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
        """Write until closed. A trace that fails never fails a session."""
        try:
            with self._file or await self._wait_for_reader() as file:
                while self._entries or not self._closing:
                    await self._wake.wait()
                    if not self._closing:
                        self._wake = anyio.Event()
                    entries, self._entries, self._size = self._entries, [], 0
                    await self._write(file, await off_loop(partial(_render_all, entries)))
        except OSError as error:
            logger.error("The wire trace has stopped: %s", error)
            self.close()
            self._entries.clear()

    async def _wait_for_reader(self) -> BinaryIO:
        """Polls, because an `open` that waits for a FIFO's reader cannot be cancelled."""
        while not (file := await off_loop(partial(_open_private, self._path))):
            if self._closing:
                raise TimeoutError(f"nothing opened {self._path} to read it")
            await anyio.sleep(_READER_POLL_SECONDS)
        return file

    async def _write(self, file: BinaryIO, data: bytes) -> None:
        rest = memoryview(data)
        while rest := rest[await off_loop(partial(file.write, rest)) or 0 :]:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                continue
            with anyio.move_on_after(_STALL_SECONDS) as stall:
                await anyio.wait_writable(file)
            if stall.cancelled_caught and self._closing:
                raise TimeoutError(f"nothing is reading {self._path}")


def _open_private(path: Path) -> BinaryIO | None:
    """None for a FIFO that has no reader yet. Writing to the file never waits for one."""
    mode = 0
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
    if stat.S_ISREG(mode):  # not a terminal or a pipe
        os.chmod(path, 0o600)

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_NONBLOCK", 0), 0o600)

    try:
        return close_on_fork(open(path, "ab", 0, opener=opener))
    except OSError as error:
        if stat.S_ISFIFO(mode) and error.errno == errno.ENXIO:
            return None
        raise


def _render_all(entries: list[_Entry]) -> bytes:
    return "".join(_render(*entry) + "\n" for entry in entries).encode()


def _render(when: float, session_id: str, direction: str, line: bytes, secrets: Secrets) -> str:
    entry = {"time": when, "session_id": session_id, "direction": direction}
    text = line.decode(errors="replace")
    try:
        return json.dumps(entry | {"message": secrets.mask_json(json.loads(text))}, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(entry | {"text": secrets.mask(text)})
