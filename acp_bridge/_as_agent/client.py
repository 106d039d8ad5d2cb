"""The ACP client: what it can show, and the way to ask it something."""

from typing import Any

from acp_bridge._model.values import dig
from acp_bridge._rpc.outbox import Outbox
from acp_bridge._rpc.requests import Requests


class Client:
    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.requests = Requests(outbox, self._withdraw)
        self.capabilities: Any = None
        """As its `initialize` stated them."""

    @property
    def takes_booleans(self) -> bool:
        return self._has("session", "configOptions", "boolean")

    @property
    def takes_notices(self) -> bool:
        return self._has("session", "notices")

    @property
    def takes_forms(self) -> bool:
        return self._has("elicitation", "form")

    def _has(self, *path: str) -> bool:
        return isinstance(dig(self.capabilities, *path), dict)

    def _withdraw(self, request_id: str) -> None:
        self.outbox.notify("$/cancel_request", {"requestId": request_id})
