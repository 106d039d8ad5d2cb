"""Asking a provider for the conversations that it has, in a process that serves only that."""

import logging
from contextlib import AsyncExitStack

from acp_bridge._acp import verbs
from acp_bridge._agent.host import Host, Nobody
from acp_bridge._agent.process import AgentProcess
from acp_bridge._errors import BridgeError
from acp_bridge._providers.launch import empty_directory, plan_launch
from acp_bridge._providers.provider import Provider
from acp_bridge._types import ProviderSession

logger = logging.getLogger("acp_bridge")


async def list_conversations(
    host: Host, provider: Provider, cwd: str | None
) -> list[ProviderSession]:
    plan = await plan_launch(
        provider,
        await empty_directory(provider),
        None,
        may_install=host.may_install,
        watchdog=host.watchdog,
        report=logger.warning,
    )
    async with AsyncExitStack() as held, host.starting:
        slot = held.enter_context(host.pool.reserve(borrow=True))  # it is soon given back
        process = AgentProcess(host, plan, Nobody(), slot, held.pop_all())
        try:
            await process.initialize()
            if not process.agent.can("list"):
                message = f"{provider.name} cannot list its conversations. Ask its own command."
                raise BridgeError("unsupported", message)
            with process.starting():
                return await verbs.list_sessions(process.client, cwd)
        finally:
            await process.stop()
