"""What all the sessions of one bridge share."""

from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from acp_bridge._providers.registry import Registry
from acp_bridge._session.slots import Slots
from acp_bridge._store.store import Store
from acp_bridge._transport.trace import Trace
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._types import Limits


@dataclass(frozen=True)
class Host:
    tasks: TaskGroup
    store: Store
    providers: Registry
    limits: Limits
    slots: Slots
    starting: anyio.Semaphore
    """Starts are heavy on the processor: unthrottled, a burst of them would all time out."""
    suspend_after: float | None
    may_install: bool
    watchdog: Watchdog
    trace: Trace | None
