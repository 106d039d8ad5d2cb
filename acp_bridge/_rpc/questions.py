"""A session's callbacks, carried out as messages to the client.

A submitted turn's questions go to the log instead.
"""

import itertools
import logging
from typing import Any

from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Elicitation, PermissionRequest
from acp_bridge._rpc.outbox import Outbox
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.policy import Ask
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")


class Questions:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._numbers = itertools.count(1)
        self._replies: dict[str, dict[str, Any] | None] = {}
        self._changed = Signal()
        self._input_ended = False

    def callbacks(self, permissions: Any, on_change: bool, on_elicitation: bool) -> Callbacks:
        """A callback in the place of each hook that a request asked for."""
        return Callbacks(
            permissions=Ask(self._permission) if permissions == "ask" else permissions,
            on_change=self._on_change if on_change else None,
            on_elicitation=Ask(self._elicitation) if on_elicitation else None,
        )

    def on_reply(self, reply: dict[str, Any]) -> None:
        """Never answered, or two peers could trade errors for ever."""
        question = reply.get("id")
        if isinstance(question, str) and question in self._replies:
            self._replies[question] = self._replies[question] or reply
            self._changed.wake()
        else:
            logger.info("Ignored a response to no open question.")

    def on_end_of_input(self) -> None:
        self._input_ended = True
        self._changed.wake()

    async def _permission(self, request: PermissionRequest) -> Any:
        return await self._ask("request_permission", request, refusal=False)

    async def _elicitation(self, request: Elicitation) -> Any:
        return await self._ask("request_elicitation", request, refusal=None)

    def _on_change(self, snapshot: Snapshot) -> None:
        self._outbox.notify("snapshot_changed", {"session_id": snapshot.id, "snapshot": snapshot})

    async def _ask(self, method: str, params: Any, refusal: Any) -> Any:
        await self._outbox.room()
        if self._input_ended:
            return refusal
        question = f"question-{next(self._numbers)}"
        self._replies[question] = None
        self._outbox.send({"jsonrpc": "2.0", "id": question, "method": method, "params": params})
        try:
            while not self._replies[question] and not self._input_ended:
                await self._changed.wait()
        finally:
            reply = self._replies.pop(question)
            if not reply:
                self._outbox.notify("question_withdrawn", {"id": question})
        return reply.get("result", refusal) if reply and not reply.get("error") else refusal
