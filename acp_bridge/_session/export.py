"""Gathering a session for its archive."""

from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.files import read_file
from acp_bridge._providers.launch import secrets_of, usual_launch
from acp_bridge._session.archive import Archive, pack
from acp_bridge._session.conversation_copy import check_size
from acp_bridge._session.state import OpenSession
from acp_bridge._store.files import Copy, Index, entries_of


async def export(session: OpenSession) -> bytes:
    record = session.record
    await session.runtime.wait_for_ending()
    await record.flush()
    await record.refresh()
    # First, so that the files cover it even if another host is running turns.
    (transcript, turns), copy = await record.whole_history(), None
    if record.snapshot.keep_transcript and record.snapshot.provider_session_id:
        copy = await _conversation(session)
    if copy and record.snapshot.cut is not None:
        copy = await run_sync(_without_undone_turns, copy, record.snapshot, record.provider)
    archive = Archive(record.snapshot, transcript, copy, record.usage, turns)
    return await run_sync(pack, archive, session.limits.conversation_bytes)


async def _conversation(session: OpenSession) -> Copy | None:
    """The store's copy if there is one, or else what is in the provider's home."""
    record, runtime = session.record, session.runtime
    copy = await session.files.stored_copy()
    if copy:
        if not await run_sync(lambda: copy.is_whole):
            message = "The conversation changed while it was read, or is damaged. Try again."
            raise BridgeError("store_failed", message, retryable=True)
        return copy
    provider = record.provider
    if provider.around_process and profile_of(provider).files and not runtime.live:
        await runtime.warm_up()  # only a launch tells the home, and the keys to mask
    agent = runtime.live
    if agent:
        launch, secrets = agent.process.plan.launch, agent.secrets
    else:
        launch = usual_launch(provider, record.snapshot.cwd)
        secrets = secrets_of(provider, launch)
    conversation = record.snapshot.provider_session_id
    if not conversation:
        return None
    kind = profile_of(provider).files

    def read() -> Copy:
        found = kind(launch, conversation).find() if kind else {}
        check_size(found, session.limits.conversation_bytes)
        files = {name: secrets.mask_bytes(read_file(name, file)) for name, file in found.items()}
        index = Index(
            conversation=conversation,
            files=entries_of(files),
            messages=record.messages,
            ended=agent is None,
        )
        return Copy(index, files)

    try:
        return await run_sync(read)
    except OSError as error:
        message = f"Cannot read {provider.name}'s conversation: {error}. Check its home."
        raise BridgeError("provider_error", message) from error


def _without_undone_turns(copy: Copy, snapshot: Snapshot, provider: Provider) -> Copy | None:
    kind = profile_of(provider).files
    if not kind:
        return None
    conversation = kind(usual_launch(provider, snapshot.cwd), copy.index.conversation)
    files = conversation.cut(copy.files, snapshot.cut or "")
    return (
        Copy(copy.index.model_copy(update={"files": entries_of(files)}), files) if files else None
    )
