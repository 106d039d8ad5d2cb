"""One request to a model, from its arrival to the end of its reply."""

from collections.abc import Callable

import anyio

from acp_bridge._gateway.apis import Api
from acp_bridge._gateway.reply import Reply
from acp_bridge._gateway.rule import Asked
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.usage import Usage
from acp_bridge.events import ModelRequest

Estimate = Callable[[str, Usage], float | None]


class Call:
    def __init__(self, api: Api, asked: Asked, refusal: BridgeError | None) -> None:
        self.api = api
        self.asked = asked
        self.refusal = refusal
        self.uncounted = False
        """Whether the API answered in full, and stated no tokens."""
        self._ended = anyio.Event()
        self._began = anyio.current_time()
        self._status: int | None = None
        self._served: str | None = None
        self._reply = Reply(api)

    @property
    def failed(self) -> bool:
        return self._status != 200 or self._reply.failed

    def responded(self, status: int, served: str | None = None) -> None:
        """`served` is the model that a header names, which outranks the body's."""
        self._status, self._served = status, served

    def received(self, chunk: bytes) -> None:
        self._reply.feed(chunk)

    def completed(self) -> None:
        self._reply.finish()
        self.uncounted = self._status == 200 and self._reply.is_uncounted

    def end(self) -> None:
        """Complete or not: a client that has had the whole body may hang up before we know."""
        self._reply.finish()
        self._ended.set()

    async def wait(self) -> None:
        await self._ended.wait()

    def event(self, estimate: Estimate | None) -> ModelRequest:
        """What is known so far."""
        usage, answered_by = self._reply.usage, self._served or self._reply.model
        if estimate and usage.total_tokens is not None:
            costs = (estimate(model, usage) for model in (answered_by, self.asked.model) if model)
            cost = next((each for each in costs if each is not None), None)
            if cost is not None:
                usage = usage.model_copy(update=estimated(cost))
        return ModelRequest(
            role=self.asked.role,
            model=self.asked.model,
            answered_by=answered_by,
            effort=self.asked.effort,
            status=self._status,
            refused=self.refusal is not None,
            usage=usage,
            seconds=anyio.current_time() - self._began,
        )


def estimated(cost: float) -> dict[str, object]:
    """The fields of a `Usage` for a cost that we worked out."""
    return {"cost": round(cost, 10), "currency": "USD", "cost_estimated": True}
