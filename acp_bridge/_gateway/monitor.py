"""Decides on each request of one process, and books it to the turn that is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from acp_bridge._gateway.apis import Api
from acp_bridge._gateway.call import Call
from acp_bridge._gateway.ledger import Ledger, Report
from acp_bridge._gateway.rule import Asked, Rule
from acp_bridge._model.budget import Budget
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge.events import Notice


class Monitor:
    """Owns the rule and the current ledger."""

    def __init__(self, provider: Provider, report: Report, url: str = "") -> None:
        """`report` takes the events that are no part of a turn. `url` is the API's address."""
        self._report = report
        self._url = url
        self.rule = Rule(provider)
        self._ledger = Ledger(report, None, lambda error: None)
        self._ledger.close(report)

    def begin_turn(
        self, report: Report, budget: Budget | None, stop: Callable[[BridgeError], object]
    ) -> Ledger:
        """`stop` ends the turn of an agent that will not take no for an answer."""
        self._ledger = Ledger(report, budget, stop)
        return self._ledger

    def end_turn(self) -> None:
        self._ledger.close(self._report)

    def warn(self, text: str) -> None:
        self._ledger.report(Notice(severity="warning", text=text))

    @contextmanager
    def watching(self, api: Api, asked: Asked) -> Iterator[Call]:
        """The request may be forwarded unless the call has a refusal."""
        ledger = self._ledger
        call = Call(api, asked, self._url, self.warn)
        call.refusal = self.rule.objection(asked) or ledger.objection(call)
        ledger.begin(call)
        if call.refusal and call.refusal.kind == "budget_exceeded":  # the turn may yet end well
            self.warn("The gateway refused a request, as the turn's budget is used up.")
        elif call.refusal:
            self.warn(call.refusal.message)
        try:
            yield call
        finally:
            ledger.end(call)
