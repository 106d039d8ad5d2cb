"""The last message of a turn, as Qwen Code's log has it.

When a reply is cut, 0.24 may ask for it again from the start. On the wire the second reply follows
the first with nothing between them.
"""

from datetime import datetime
from pathlib import Path

from acp_bridge._model.values import dig, objects
from acp_bridge._providers.homes import Record, record_of


def last_message(log: Path, offset: int, since: datetime) -> tuple[str, int]:
    """The text after the last tool call of the turn that began then, and where to read on from."""
    began = since.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    replies: list[Record] = []
    with log.open("rb") as lines:
        lines.seek(offset)
        for record in (record_of(line) for line in lines if b'"assistant"' in line):
            if record.get("type") != "assistant" or str(record.get("timestamp")) < began:
                continue
            replies.append(record)
            if any("functionCall" in part for part in _parts(record)):
                replies.clear()
        offset = lines.tell()
    # A stream that broke off is not logged. A reply that reached the limit on output is, and then
    # the same request is sent once more with a higher limit. A request for the rest is longer.
    sizes = [dig(reply, "usageMetadata", "promptTokenCount") for reply in replies]
    if len(sizes) > 1 and sizes[0] and sizes[0] == sizes[1]:
        del replies[0]
    parts = [part for reply in replies for part in _parts(reply) if not part.get("thought")]
    return "".join(str(part.get("text") or "") for part in parts), offset


def _parts(record: Record) -> list[Record]:
    return list(objects(dig(record, "message", "parts")))
