"""One request to a model, from its arrival to the end of its reply."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from acp_bridge._gateway import prices
from acp_bridge._gateway.apis import Api, Share
from acp_bridge._gateway.names import is_another_model, is_file
from acp_bridge._gateway.reply import Reply
from acp_bridge._gateway.rule import Asked
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.usage import ModelUse, Usage, total, with_estimate
from acp_bridge.events import ModelRequest

logger = logging.getLogger("acp_bridge")


class Call:
    """No fault in reading or pricing the reply leaves this class: the reply must still flow."""

    def __init__(self, api: Api, asked: Asked, url: str, warn: Callable[[str], None]) -> None:
        """`url` is the API's address, which tells whose prices hold."""
        self.api = api
        self.asked = asked
        self.refusal: BridgeError | None = None
        self.status: int | None = None
        self._url = url
        self._warn = warn
        self._ended = anyio.Event()
        self._began = anyio.current_time()
        self._served: str | None = None
        self._reply = Reply(api)
        self._has_whole_body = False
        self._has_fault = False

    @property
    def failed(self) -> bool:
        return self.status != 200 or self._reply.failed

    @property
    def answered_by(self) -> str | None:
        return self._served or self._reply.model

    @property
    def stop_reason(self) -> str | None:
        """`end_turn`, `max_tokens` or `refusal`, once the reply has said why it stops."""
        return self._reply.stop_reason

    @property
    def is_uncounted(self) -> bool:
        """Whether the API answered in full, and we have no count of its tokens."""
        return self._has_whole_body and not self.failed and not self._reply.shares

    @property
    def is_counted(self) -> bool:
        """Whether all the tokens that it can have used are known."""
        if self._has_fault or self.status is None:
            return False
        shares = self._reply.shares
        if not shares:
            return self.status != 200
        has_ended = bool(self.stop_reason) or self._has_whole_body
        return has_ended and shares[0].usage.output_tokens is not None

    def responded(self, status: int, served: str | None = None) -> None:
        """`served` is the model that a header names, which outranks the body's."""
        self.status, self._served = status, served

    def received(self, chunk: bytes) -> None:
        with self._surviving():
            self._reply.feed(chunk)

    def completed(self) -> None:
        self._has_whole_body = True
        with self._surviving():
            self._reply.finish()

    def end(self) -> None:
        """Complete or not: a client that has had the whole body may hang up before we know."""
        with self._surviving():
            self._reply.finish()
        self._ended.set()

    async def wait(self) -> None:
        await self._ended.wait()

    def uses(self) -> list[ModelUse]:
        """What each model has used so far. The one that answers comes first."""
        model, role = self.answered_by or self.asked.model, self.asked.role
        uses = [
            ModelUse(model=share.model or model, role=share.role or role, usage=self._priced(share))
            for share in self._reply.shares
        ]
        if not (uses and self.is_counted):
            unknown = Usage(incomplete=not self.is_counted)
            uses.append(ModelUse(model=model, role=role, usage=unknown))
        return uses

    def event(self) -> ModelRequest:
        """What is known so far."""
        return ModelRequest(
            role=self.asked.role,
            model=self.asked.model,
            answered_by=self.answered_by,
            effort=self.asked.effort,
            status=self.status,
            refused=self.refusal is not None,
            usage=total(use.usage for use in self.uses()),
            seconds=anyio.current_time() - self._began,
        )

    def was_swapped(self) -> bool:
        """Whether the API is known to have answered with another model than it was asked for."""
        asked, answered = self.asked.model, self.answered_by
        with self._surviving():
            return bool(asked and answered and is_another_model(asked, answered))
        return False

    def lacks_price(self) -> bool:
        return self._priced(Share(Usage(input_tokens=1))).cost is None

    def _priced(self, share: Share) -> Usage:
        charged = self._reply.cost
        if charged is not None:  # It is for the whole request, so the other shares add nothing.
            cost = charged if share is self._reply.shares[0] else 0
            return share.usage.model_copy(update={"cost": cost, "currency": "USD"})
        names = [share.model] if share.model else [self.answered_by, self.asked.model]
        if is_file(names[0] or ""):  # It runs on someone's own machine, whatever it was asked for.
            return share.usage
        with self._surviving():
            for name in filter(None, names):
                estimate = prices.estimate(name, share.usage, share.terms, self._url)
                if estimate is not None:
                    return with_estimate(share.usage, estimate)
        return share.usage

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_fault:
                self._has_fault = True
                # Only its class is told, since its message may quote the reply.
                text = (
                    f"The gateway passed a reply on, but counting it raised {type(error).__name__}."
                    " The usage is incomplete."
                )
                logger.warning("%s", text)
                self._warn(text)
