"""Following an agent's own log, for what the wire leaves out of its tool calls."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from acp_bridge._acp.calls import CallReader, Reading
from acp_bridge._model.types import Launch

logger = logging.getLogger("acp_bridge")


class CallLog:
    """Owns how far each of the log's files has been read."""

    def __init__(self, reader: CallReader) -> None:
        self._reader = reader
        self._offsets: dict[Path, int] = {}
        self._unsettled: dict[str, Reading] = {}

    def read_on(self, launch: Launch, session_id: str) -> dict[str, Reading]:
        """The calls that were recorded since the last time, by their ids. It blocks."""
        found: dict[str, Reading] = {}
        try:
            if not self._offsets:
                self._offsets = dict.fromkeys(self._reader.logs(launch, session_id), 0)
            for path in self._offsets:
                for record in self._new_records(path):
                    news = dict(self._reader.in_record(record, self._unsettled))
                    if news:
                        found |= news
                        known = (self._unsettled | news).items()
                        self._unsettled = {id_: each for id_, each in known if each.is_in_log}
        except OSError as error:  # The calls are then left as the wire has them.
            logger.debug("Cannot read the agent's log of its tool calls: %s", error)
        return found

    def _new_records(self, path: Path) -> Iterator[Any]:
        if path.is_symlink() or not path.is_file():  # A command could have put anything there.
            return
        with path.open("rb") as file:
            file.seek(self._offsets[path])
            for line in file:
                if not line.endswith(b"\n"):  # It is still being written.
                    return
                self._offsets[path] += len(line)
                try:
                    yield from_json(line)
                except ValueError:
                    logger.debug("Passing over a line of %s that is not JSON.", path.name)
