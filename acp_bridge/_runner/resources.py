"""What a process is given: the bridge's shared resources, and the session that it works for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from acp_bridge._model.types import ElicitationCallback, Limits, Permissions
from acp_bridge._providers.setup import Rights
from acp_bridge._runner.grants import Grants
from acp_bridge._runner.pool import Pool
from acp_bridge._transport.trace import Trace
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge.events import Event


@dataclass(frozen=True)
class Resources:
    tasks: TaskGroup
    limits: Limits
    pool: Pool
    starting: anyio.Semaphore
    """Starts are heavy on the processor: unthrottled, a burst of them would all time out."""
    suspend_after: float | None
    may_install: bool
    watchdog: Watchdog
    trace: Trace | None
    hidden: Sequence[Path]
    """The bridge's own files, which no agent may read."""


class Owner(Protocol):
    """The session that a process works for. Its callbacks may change while the process lives."""

    @property
    def session_id(self) -> str: ...
    @property
    def permissions(self) -> Permissions: ...
    @property
    def rights(self) -> Rights: ...
    @property
    def grants(self) -> Grants: ...
    @property
    def on_elicitation(self) -> ElicitationCallback | None: ...
    async def confirm_lease(self) -> None:
        """Raise if another host may have the session by now."""

    def publish(self, event: Event) -> None:
        """Take an event that belongs to no turn."""


class Nobody:
    """The owner of a process that works for no session. It grants nothing."""

    session_id = ""
    permissions: Permissions = "deny"
    rights: Rights = "read"
    grants = Grants()
    on_elicitation: ElicitationCallback | None = None

    def publish(self, event: Event) -> None:
        pass

    async def confirm_lease(self) -> None:
        pass
