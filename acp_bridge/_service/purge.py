"""Deleting a session's conversations from its providers' homes."""

from collections.abc import Sequence

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.identity import is_owner
from acp_bridge._model.provider import Provider
from acp_bridge._runner.erase import erase_conversations
from acp_bridge._service.sessions import Sessions
from acp_bridge._store.rows import Conversation


async def check_purge(sessions: Sessions, session_id: str, used: Sequence[Provider]) -> None:
    """Raise if a provider that the session has had is unknown here, and so its home is too."""
    record = (await sessions.store.get(session_id)).stored.record
    for conversation, needed_by in (await sessions.store.conversations(record)).items():
        if not needed_by:
            _provider_of(conversation, sessions, used)


async def purge_session(sessions: Sessions, session_id: str, used: Sequence[Provider]) -> None:
    """The session is closed. `used` are the providers that it ran on while it was open here."""
    lease, row = await sessions.store.acquire(session_id)  # No other host may start it meanwhile.
    try:
        record, by_provider = row.stored.record, dict[tuple[str, str], list[Conversation]]()
        for conversation, needed_by in (await sessions.store.conversations(record)).items():
            if needed_by:  # That session's purge is to delete it.
                await sessions.store.add_conversation(needed_by, conversation)
            else:
                key = conversation.provider, conversation.owner
                by_provider.setdefault(key, []).append(conversation)
        for conversations in by_provider.values():
            provider = _provider_of(conversations[-1], sessions, used)
            ids = [conversation.id for conversation in conversations]
            await erase_conversations(sessions.host, provider, record.cwd, session_id, ids)
    finally:
        await sessions.store.release(lease)


def _provider_of(
    conversation: Conversation, sessions: Sessions, used: Sequence[Provider]
) -> Provider:
    """The one that began it, or else the one that now has its name."""
    namesakes = [provider for provider in used if provider.name == conversation.provider]
    owners = [provider for provider in namesakes if is_owner(provider, conversation.owner)]
    if namesakes:
        return (owners or namesakes)[0]
    try:
        return sessions.providers.get(conversation.provider)
    except BridgeError:
        message = (
            f"The session has had a conversation on {quote(conversation.provider)}, which is not "
            "defined here. Define it, or delete the session without a purge."
        )
        raise BridgeError("invalid_argument", message, remedy="define_provider") from None
