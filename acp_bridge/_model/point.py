"""Where a provider's conversation stood before a turn, and taking a record back there. No I/O.

Going back changes no file of the provider's. The record only borrows a conversation and says where
to cut it, and the next start makes itself a copy of that much.
"""

from typing import Self

from pydantic import NonNegativeInt

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.values import Value


class Point(Value):
    """Apart from `mark`, its fields are those of the record as it was then."""

    mark: str | None
    """The end of the conversation, as the provider's `files` name it. None if they cannot."""
    owner: str
    provider_session_id: str | None
    copy_of: str | None
    system_prompt_sent: bool
    instructions_digest: str
    has_history: bool
    history_start: NonNegativeInt

    @classmethod
    def of(cls, record: Snapshot, mark: str | None) -> Self:
        names = cls.model_fields.keys() - {"mark"}
        return cls(mark=mark, **{name: getattr(record, name) for name in names})

    @property
    def original(self) -> str | None:
        """See `snapshot.original_of`."""
        return self.copy_of or self.provider_session_id

    def within(self, record: Snapshot | None) -> Self:
        """For a point that may not be trusted: a mark only in this record's own conversation."""
        if record and record.copy_of and record.copy_of == self.original:
            fields = {"provider_session_id": record.provider_session_id, "copy_of": self.original}
            return self.model_copy(update=fields)
        return self.model_copy(update={"mark": None})


def gone_back(record: Snapshot, provider: Provider, point: Point | None, messages: int) -> Snapshot:
    """The record at a turn's end, with its present choices. `messages` of the transcript remain.

    Raises `unsupported` if neither the provider nor the transcript can bring the earlier turns.
    """
    start = min((point or record).history_start, messages)
    record = steps.changed(record, history_start=start, has_history=messages > start)
    source = _source(record, point) if point else None
    if point and source:
        is_owed = point.owner != record.owner and bool(provider.system_prompt)
        return steps.changed(
            record,
            conversation="borrowed",
            provider_session_id=source,
            copy_of=point.original,
            cut=point.mark,
            cost_total=None,
            has_history=True,
            system_prompt_sent=point.system_prompt_sent and not is_owed,
            instructions_digest=point.instructions_digest,
        )
    had_history = point.has_history if point else not record.keep_transcript
    if had_history and not record.has_history:
        raise BridgeError(
            "unsupported",
            f"{provider.name} cannot go back to that turn by itself, and there is no transcript to "
            "give it. Go back to the start, or keep the transcript.",
        )
    return steps.without_conversation(record)


def at_start(record: Snapshot, provider: Provider, point: Point | None) -> Snapshot:
    """The record before its first turn, which for an adopted conversation is not an empty one."""
    if point and _source(record, point):
        return gone_back(record, provider, point, 0)
    return steps.cleared(record, 0)


def _source(record: Snapshot, point: Point) -> str | None:
    """A conversation that has the point. The present one is best, since it is on every host."""
    if point.mark is None:
        return None
    if point.original == steps.original_of(record):
        return record.provider_session_id
    return point.provider_session_id if point.owner == record.owner else None
