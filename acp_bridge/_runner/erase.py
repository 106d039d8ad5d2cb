"""Deleting conversations from a provider's home."""

import logging
from collections.abc import Sequence

import anyio
from anyio.to_thread import run_sync

from acp_bridge._acp import verbs
from acp_bridge._acp.failures import session_is_gone
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Launch
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.launch import usual_launch
from acp_bridge._runner.listing import unowned_process
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.resources import Resources
from acp_bridge._util.waiting import Timeout

logger = logging.getLogger("acp_bridge")


async def erase_conversations(
    resources: Resources, provider: Provider, cwd: str, session_id: str, ids: Sequence[str]
) -> None:
    """No process may have them open. One that is gone already is no error."""
    if profile_of(provider).files and not provider.around_process:
        if not any([await is_in_home(provider, cwd, conversation) for conversation in ids]):
            logger.warning(
                "None of session %s's conversations is in the home that %s has here. If it ran "
                "with another home, or on another machine, they are still there.",
                session_id,
                provider.name,
            )
        await erase_files(provider, usual_launch(provider, cwd), ids)
        return
    async with unowned_process(resources, provider, session_id) as process:
        if process.agent.can("delete"):
            for conversation in ids:
                try:
                    with process.client.within(Timeout(provider.timeouts.call)):
                        await verbs.delete_session(process.client, conversation)
                except BridgeError as error:
                    if not session_is_gone(error):
                        raise
        elif not process.profile.files:
            logger.warning("%s cannot delete a conversation, so its files stay.", provider.name)
    await erase_files(provider, process.plan.launch, ids)


async def is_in_home(provider: Provider, cwd: str, conversation: str) -> bool:
    """True if that cannot be told without a process."""
    kind = profile_of(provider).files
    if not kind or provider.around_process:
        return True
    try:
        return await run_sync(kind(usual_launch(provider, cwd), conversation).mark) is not None
    except OSError as error:
        logger.debug("%s's home cannot be read: %s", provider.name, error)
        return False


async def discard(process: AgentProcess, conversation: str) -> None:
    """Erase a conversation that no session has. A failure must not hide the caller's outcome."""
    try:
        with anyio.CancelScope(shield=True):
            await erase_files(process.provider, process.plan.launch, [conversation])
    except BridgeError as error:
        logger.warning("The unused conversation %s is left behind: %s", conversation, error)


async def erase_files(provider: Provider, launch: Launch, ids: Sequence[str]) -> None:
    kind = profile_of(provider).files
    if not kind:
        return
    try:
        for conversation in ids:
            await run_sync(kind(launch, conversation).erase)
    except OSError as error:
        message = f"Cannot delete {provider.name}'s conversation: {error}. Check its home."
        raise BridgeError("provider_error", message) from error
