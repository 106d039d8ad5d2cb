"""One turn's requests: what they used, whether its budget is spent, and what they prove."""

import re
from collections.abc import Callable, Sequence

import anyio

from acp_bridge._gateway.call import Call, Estimate, estimated
from acp_bridge._gateway.rule import Asked
from acp_bridge._model.budget import Budget, exceeded
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.usage import ModelUse, Role, Usage, summed
from acp_bridge.events import Event, ModelRequest

Report = Callable[[Event], object]

_SETTLE_SECONDS = 0.5
_MOST_RETRIES = 3
_VERSION = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{3,4}|latest)$")


class Ledger:
    """A request belongs to the turn in which it began.

    A ledger stays in use until the next turn has one, so that the budget also holds for a
    sub-agent that outlives its turn.
    """

    def __init__(
        self,
        report: Report,
        budget: Budget | None,
        estimate: Estimate | None,
        stop: Callable[[BridgeError], object],
    ) -> None:
        self.report = report
        self._budget = budget or Budget()
        self._estimate = estimate
        self._stop = stop
        self._refused_in_a_row = 0
        self._turn_runs = True
        self._halted: BridgeError | None = None
        self._running: list[Call] = []
        self._ended: list[ModelRequest] = []
        self._last: dict[Role | None, Call] = {}  # by role, in the order of their arrival

    def halt(self, error: BridgeError) -> None:
        """Refuse every further request of the turn."""
        self._halted = self._halted or error

    def objection(self, asked: Asked) -> BridgeError | None:
        """Why the budget does not allow one more request."""
        if not self._turn_runs and asked.role == "side":  # such as the check of a new model
            return None
        if self._halted:
            return self._halted
        budget = self._budget
        if budget.tokens is None and budget.cost is None:
            return None
        spent = _total(self._requests())
        if budget.tokens is not None and (spent.total_tokens or 0) >= budget.tokens:
            return exceeded("tokens", budget.tokens, spent.total_tokens)
        if budget.cost is not None and (spent.cost or 0) >= budget.cost:
            return exceeded("cost", budget.cost, spent.cost)
        if self._estimate and self._estimate(asked.model or "", Usage()) is None:
            return no_price(asked.model or "")
        return None

    def begin(self, call: Call) -> None:
        self._running.append(call)
        self._last.pop(call.asked.role, None)
        self._last[call.asked.role] = call
        if _is_main(call.asked.role):
            self._refused_in_a_row = self._refused_in_a_row + 1 if call.refusal else 0
            if call.refusal and self._turn_runs and self._refused_in_a_row > _MOST_RETRIES:
                self._stop(call.refusal)

    def end(self, call: Call) -> None:
        call.end()
        self._running.remove(call)
        event = call.event(self._estimate)
        self._ended.append(event)
        if call.uncounted and (self._budget.tokens or self._budget.cost):
            message = (
                f"The API stated no token counts for {quote(event.model or '')}, so the budget "
                "cannot be kept. Use an API that does, or a budget of tool calls."
            )
            self.halt(BridgeError("unsupported", message))
        self.report(event)

    async def settle(self) -> None:
        """The provider's reply can overtake the end of a stream, or the hang-up of a cancel."""
        with anyio.move_on_after(_SETTLE_SECONDS):
            for call in list(self._running):
                await call.wait()

    def close(self, report: Report) -> None:
        """The turn is over. What ends from now on goes to `report`."""
        self._turn_runs, self.report = False, report

    @property
    def saw_work(self) -> bool:
        """Whether any request but a side one came, which shows that the gateway is in the way."""
        return any(role != "side" for role in self._last)

    def fatal_refusal(self, *, turn_failed: bool) -> BridgeError | None:
        """The refusal that ended the turn. Some agents pass it off as an answer."""
        calls = [call for role, call in self._last.items() if role != "side"]
        mains = [call for call in calls if _is_main(call.asked.role)]
        if mains and (mains[-1].failed or not turn_failed):
            return mains[-1].refusal
        return calls[-1].refusal if calls else None

    @property
    def uses(self) -> list[ModelUse]:
        groups: dict[tuple[str | None, Role | None], list[ModelRequest]] = {}
        for request in self._of_the_turn():
            if not request.refused:
                key = (request.answered_by or request.model, request.role)
                groups.setdefault(key, []).append(request)
        return [
            ModelUse(model=model, role=role, usage=_total(requests))
            for (model, role), requests in groups.items()
        ]

    @property
    def cost(self) -> dict[str, object]:
        """The fields of a `Usage` for the turn's estimated cost. Only a cost budget has one."""
        cost = _total(self._of_the_turn()).cost
        return {} if cost is None else estimated(cost)

    def main_model(self, is_chosen: Callable[[str], bool]) -> tuple[str | None, bool]:
        """The model of the main conversation, and whether it is another than the chosen one.

        Of several, one that was not chosen is the news. If none answered, the one that was asked.
        """
        sent = [each for each in self._of_the_turn() if not each.refused]
        mains = [each for each in sent if _is_main(each.role)]
        sent = mains or [each for each in sent if each.role == "subagent"]  # such as a review
        found = []
        for request in [each for each in sent if each.status == 200] or sent:
            ran = request.answered_by or request.model
            if ran:
                # An API names the snapshot behind the id that it was given.
                name = request.model if _is_snapshot(ran, request.model) else None
                found.append((ran, not is_chosen(name or ran)))
        return next((each for each in found if each[1]), found[-1] if found else (None, False))

    def _of_the_turn(self) -> list[ModelRequest]:
        """A main request may outlast a cancel. Any other that still runs is background work."""
        mains = [call for call in self._running if _is_main(call.asked.role)]
        return [*self._ended, *(call.event(self._estimate) for call in mains)]

    def _requests(self) -> list[ModelRequest]:
        return [*self._ended, *(call.event(self._estimate) for call in self._running)]


def no_price(model: str) -> BridgeError:
    return BridgeError(
        "unsupported",
        f"There is no known price for {quote(model)}, so a cost budget cannot be kept. "
        "Use a budget of tokens, or upgrade genai-prices.",
    )


def _is_main(role: Role | None) -> bool:
    return role in ("main", None)


def _is_snapshot(ran: str, asked: str | None) -> bool:
    return asked is not None and _VERSION.sub("", ran) == asked.removesuffix("-latest")


def _total(requests: Sequence[ModelRequest]) -> Usage:
    costs = [each.usage.cost for each in requests if each.usage.cost is not None]
    tokens = summed(each.usage for each in requests)
    return Usage.model_validate({**tokens, **(estimated(sum(costs)) if costs else {})})
