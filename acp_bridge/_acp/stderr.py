"""A child's stderr in the log, a line at a time."""

import codecs
import logging

from acp_bridge._acp.failures import printable
from acp_bridge._util.secrets import Secrets

logger = logging.getLogger("acp_bridge.stderr")

_LONGEST_LINE = 16 * 1024


class StderrLog:
    """Holds back the end of what was read, which may be the first half of a secret."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._rest = ""
        self._enabled = logger.isEnabledFor(
            logging.DEBUG
        )  # once, or it might begin inside a secret

    def write(self, data: bytes, secrets: Secrets) -> None:
        if not self._enabled:
            return
        *lines, rest = secrets.mask(self._rest + self._decode(data)).split("\n")
        while len(rest) > _LONGEST_LINE + secrets.longest:
            lines.append(rest[:_LONGEST_LINE])
            rest = rest[_LONGEST_LINE:]
        self._rest = rest
        for line in lines:
            if text := secrets.mask(printable(line)).rstrip():
                logger.debug("%s: %s", self._label, text)
