"""Ending the commands of a turn that was cut short.

No agent ends them all. Codex 2.13 leaves a command running, and the others end its process group,
which a child can leave.
"""

import logging
from typing import TYPE_CHECKING

from acp_bridge._runner.process import AgentProcess
from acp_bridge._transport.process import process_clock
from acp_bridge._util.threads import off_loop

if TYPE_CHECKING:
    from acp_bridge._transport.commands import Commands

logger = logging.getLogger("acp_bridge")


class TurnCommands:
    """Make one just before the prompt is sent."""

    def __init__(self, process: AgentProcess) -> None:
        self._process = process
        self._since = process_clock()
        self._found: Commands | None = None

    async def find(self) -> None:
        """Call it before the agent is told to stop: a shell that it kills links its children."""
        process = self._process
        tools = process.client.tools
        unfinished = [tools.calls[call_id] for call_id in tools.unfinished]
        # Other tools run commands too, as a sub-agent does. Looking for them delays the cancel.
        may_have_run_some = any(call.tool_kind != "edit" for call in unfinished)
        has_run_some = any(call.command for call in tools.calls.values())
        if self._found or not process.alive or not (has_run_some or may_have_run_some):
            return
        texts = [call.command for call in unfinished if call.command]
        servers = [[s.command, *s.args] for s in process.provider.mcp_servers if s.command]
        try:
            self._found = await process.client.child.find_commands(self._since, texts, servers)
        except OSError as error:
            self._give_up(error)

    async def end(self) -> bool:
        """Whether there was reason to look for any. They have gone when this returns."""
        await self.find()
        if not (self._found and self._process.alive):
            return False
        try:
            is_watched = self._process.client.tools.has_watched_job
            running = await off_loop(self._found.find) if is_watched else []
            if running:
                # The agent would see the job end and go back to work, with nobody to stop it.
                await self._process.stop()
            else:
                await self._process.client.child.end_commands(self._found)
        except OSError as error:
            self._give_up(error)
        return True

    def _give_up(self, error: OSError) -> None:
        name = self._process.provider.name
        logger.warning("Ending %s, whose commands cannot be told apart from it: %s", name, error)
        self._process.end()
