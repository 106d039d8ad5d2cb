"""Asking a provider for the conversations that it has, in a process that serves only that."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from acp_bridge._acp import verbs
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import ProviderSession
from acp_bridge._providers.launch import empty_directory, plan_launch
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.resources import Nobody, Resources

logger = logging.getLogger("acp_bridge")


async def list_conversations(
    resources: Resources, provider: Provider, cwd: str | None
) -> list[ProviderSession]:
    async with unowned_process(resources, provider) as process:
        if not process.agent.can("list"):
            message = f"{provider.name} cannot list its conversations. Ask its own command."
            raise BridgeError("unsupported", message)
        with process.starting():
            return await verbs.list_sessions(process.client, cwd)


@asynccontextmanager
async def unowned_process(
    resources: Resources, provider: Provider, session_id: str | None = None
) -> AsyncIterator[AgentProcess]:
    """One that opens no conversation. `session_id` is for `around_process` to see."""
    plan = await plan_launch(
        provider,
        await empty_directory(provider),
        None,
        hidden=resources.hidden,
        session_id=session_id,
        may_install=resources.may_install,
        watchdog=resources.watchdog,
        report=logger.warning,
    )
    async with AsyncExitStack() as held, resources.starting:
        slot = held.enter_context(resources.pool.reserve(borrow=True))  # it is soon given back
        process = AgentProcess(resources, plan, Nobody(), slot, held.pop_all())
        try:
            await process.initialize()
            yield process
        finally:
            await process.stop()
