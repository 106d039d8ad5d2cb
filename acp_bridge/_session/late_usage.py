"""What a process uses between turns, such as for a background sub-agent or a late title."""

import logging
from functools import partial

from anyio.abc import TaskGroup

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.usage import Usage
from acp_bridge._runner.cost import stated_cost
from acp_bridge._runner.session import AgentSession
from acp_bridge._session.record import Record, worth_adding
from acp_bridge._store.rows import Stored
from acp_bridge._util.jobs import in_background

logger = logging.getLogger("acp_bridge")


def add_witnessed(record: Record, tasks: TaskGroup, usage: Usage) -> None:
    """For a request that the gateway saw end."""
    if worth_adding(usage):
        record.add_late_usage(usage)
        in_background(tasks, partial(_save, record, None))


def add_stated(record: Record, tasks: TaskGroup, usage: Usage, agent: AgentSession) -> None:
    """For what the agent says that it used. A gateway has counted that already."""
    if not agent.process.monitor:
        record.add_late_usage(usage.model_copy(update=stated_cost(agent)))
        in_background(tasks, partial(_save, record, agent))


async def _save(record: Record, agent: AgentSession | None) -> None:
    def with_running_cost(stored: Stored) -> Stored:
        """Or the first turn of the next process would count that cost again."""
        if not agent or stored.record.provider_session_id != agent.id:
            return stored
        return stored._replace(record=steps.changed(stored.record, cost_total=agent.lasting_cost))

    try:
        await record.save_late_usage()
        if agent:
            await record.ensure(with_running_cost)
    except BridgeError as error:
        logger.warning("What session %s used between turns is not yet saved: %s", record.id, error)
