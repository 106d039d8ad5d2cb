"""Keeping an attachment that the model's API has refused out of later prompts."""

import re

from acp_bridge._acp.failures import cause_of
from acp_bridge._model import snapshot as steps
from acp_bridge._model.content import Block, media_type_of
from acp_bridge._model.errors import BridgeError
from acp_bridge._session.state import OpenSession
from acp_bridge._store.rows import Stored

_OF_MEDIA = re.compile(r"image|vision|modal|media|audio|pdf|document|attach|mime", re.IGNORECASE)
_OF_SETTINGS = re.compile(
    r"temperature|top_[pk]|max_\w*tokens|effort|reasoning|tool|model.{0,80}not (found|exist)",
    re.IGNORECASE,
)


async def leave_behind(session: OpenSession, prompt: list[Block], error: Exception) -> None:
    """Give up the conversation if this failed prompt may have spoiled it.

    Agents keep a refused prompt, and send it again with each later one. So one image for a model
    that takes none would fail them all. The transcript has no attachments.
    """
    if not isinstance(error, BridgeError) or error.kind != "provider_error" or error.retryable:
        return
    record = session.record
    if not any(map(media_type_of, prompt)):
        return
    cause = cause_of(error)
    if _OF_SETTINGS.search(cause) and not _OF_MEDIA.search(cause):
        return  # The API has named another cause. Often it names none.
    if record.snapshot.has_history and record.messages <= record.snapshot.history_start:
        return  # No transcript could make up for the conversation.
    await session.runtime.stop()
    await record.update(lambda old: Stored(steps.without_conversation(old.record), old.offered))
    error.message += (
        "\nIf the model refused an attachment, go on without it. The next prompt starts a new "
        "conversation, which is given the transcript."
    )
