"""Requests from the server to its client."""

import itertools
import logging
from collections.abc import Callable
from typing import Any

from acp_bridge._rpc.outbox import Outbox
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")


class Requests:
    """Owns those that wait for a reply. `withdraw` is given the id of each that gives up."""

    def __init__(self, outbox: Outbox, withdraw: Callable[[str], None]) -> None:
        self._outbox = outbox
        self._withdraw = withdraw
        self._numbers = itertools.count(1)
        self._replies: dict[str, dict[str, Any] | None] = {}
        self._changed = Signal()
        self._input_ended = False

    async def ask(self, method: str, params: Any, refusal: Any = None) -> Any:
        """The client's result, or `refusal` if it answers with an error or has gone."""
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
                self._withdraw(question)
        return reply.get("result", refusal) if reply and not reply.get("error") else refusal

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
