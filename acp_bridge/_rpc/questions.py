"""A session's callbacks, carried out as messages to the client.

A submitted turn's questions go to the log instead.
"""

from typing import Any

from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Elicitation, PermissionRequest
from acp_bridge._rpc.outbox import Outbox
from acp_bridge._rpc.requests import Requests
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.policy import Ask


class Questions:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.requests = Requests(outbox, self._withdraw)

    def callbacks(self, permissions: Any, on_change: bool, on_elicitation: bool) -> Callbacks:
        """A callback in the place of each hook that a request asked for."""
        return Callbacks(
            permissions=Ask(self._permission) if permissions == "ask" else permissions,
            on_change=self._on_change if on_change else None,
            on_elicitation=Ask(self._elicitation) if on_elicitation else None,
        )

    async def _permission(self, request: PermissionRequest) -> Any:
        return await self.requests.ask("request_permission", request, refusal=False)

    async def _elicitation(self, request: Elicitation) -> Any:
        return await self.requests.ask("request_elicitation", request, refusal=None)

    def _on_change(self, snapshot: Snapshot) -> None:
        self._outbox.notify("snapshot_changed", {"session_id": snapshot.id, "snapshot": snapshot})

    def _withdraw(self, request_id: str) -> None:
        self._outbox.notify("question_withdrawn", {"id": request_id})
