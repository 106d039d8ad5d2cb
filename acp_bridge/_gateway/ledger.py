"""One turn's requests: what they used, whether its budget is spent, and what they prove."""

from collections.abc import Callable

import anyio

from acp_bridge._gateway import prices
from acp_bridge._gateway.call import Call
from acp_bridge._model.budget import Budget, exceeded
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.usage import ModelUse, Role, Usage, by_model, total
from acp_bridge.events import Event

Report = Callable[[Event], object]

_SETTLE_SECONDS = 0.5
_MOST_RETRIES = 3


class Ledger:
    """Each request is reported once: in the turn's result, or after it as background work.

    A ledger stays in use until the next turn has one, so that the budget also holds for a
    sub-agent that outlives its turn.
    """

    def __init__(
        self, report: Report, budget: Budget | None, stop: Callable[[BridgeError], object]
    ) -> None:
        self.report = report
        self._budget = budget or Budget()
        self._stop = stop
        self._refused_in_a_row = 0
        self._last_sent: Call | None = None  # of the main conversation
        self._turn_runs = True
        self._halted: BridgeError | None = None
        self._running: list[Call] = []
        self._booked: list[Call] = []
        self._swapped: list[Call] = []
        self._spent = Usage()  # the sum of those, which a budget needs before each request
        self._last: dict[Role | None, Call] = {}  # by role, in the order of their arrival

    def halt(self, error: BridgeError) -> None:
        """Refuse every further request of the turn."""
        self._halted = self._halted or error

    def objection(self, call: Call) -> BridgeError | None:
        """Why the budget does not allow one more request."""
        if not self._turn_runs and call.asked.role == "side":  # such as the check of a new model
            return None
        if self._halted:
            return self._halted
        budget = self._budget
        if budget.tokens is None and budget.cost is None:
            return None
        spent = total([self._spent, *(each.event().usage for each in self._running)])
        if budget.tokens is not None and (spent.total_tokens or 0) >= budget.tokens:
            return exceeded("tokens", budget.tokens, spent.total_tokens)
        if budget.cost is not None and (spent.cost or 0) >= budget.cost:
            return exceeded("cost", budget.cost, spent.cost)
        if budget.cost is not None and call.lacks_price():
            return prices.no_price(call.asked.model or "")
        return None

    def begin(self, call: Call) -> None:
        self._running.append(call)
        self._last.pop(call.asked.role, None)
        self._last[call.asked.role] = call
        if _is_main(call.asked.role):
            self._refused_in_a_row = self._refused_in_a_row + 1 if call.refusal else 0
            if not call.refusal:
                self._last_sent = call
            elif self._last_sent and call.refusal.kind == "model_refused":
                call.refusal = _as_fallback(call.refusal, self._last_sent)
            if call.refusal and self._turn_runs and self._refused_in_a_row > _MOST_RETRIES:
                self._stop(call.refusal)

    def end(self, call: Call) -> None:
        call.end()
        if call in self._running:
            self._book(call)

    async def settle(self, *, interrupted: bool = False) -> None:
        """The provider's reply can overtake the end of a stream, or the hang-up of a cancel."""
        await prices.load()
        with anyio.move_on_after(_SETTLE_SECONDS):
            for call in list(self._running):
                await call.wait()
        for call in list(self._running):
            is_done = call.stop_reason and call.is_counted
            if is_done or (interrupted and _is_main(call.asked.role)):
                self._book(call)
        # This is done now, so that a notice of a fault in it can still join the turn.
        self._swapped = [call for call in self._of_the_conversation() if call.was_swapped()]

    def close(self, report: Report) -> None:
        """The turn is over. What ends from now on goes to `report`."""
        self._turn_runs, self.report = False, report

    @property
    def saw_work(self) -> bool:
        """Whether any request but a side one came, which shows that the gateway is in the way."""
        return any(role != "side" for role in self._last)

    @property
    def had_bad_request(self) -> bool:
        """Whether the API turned down a request of the conversation for what it held."""
        return any(call.status in (400, 413, 415, 422) for call in self._of_the_conversation())

    def fatal_refusal(self, *, turn_failed: bool) -> BridgeError | None:
        """The refusal that ended the turn. Some agents pass it off as an answer."""
        calls = [call for role, call in self._last.items() if role != "side"]
        mains = [call for call in calls if _is_main(call.asked.role)]
        if mains and (mains[-1].failed or not turn_failed):
            return mains[-1].refusal
        return calls[-1].refusal if calls else None

    @property
    def uses(self) -> list[ModelUse]:
        return by_model(use for call in self._sent() for use in call.uses())

    @property
    def stop_reason(self) -> str | None:
        """`max_tokens` or `refusal`, if the conversation's last reply stopped for that reason."""
        calls = self._of_the_conversation()
        reason = calls[-1].stop_reason if calls else None
        return None if reason == "end_turn" else reason

    def main_model(self, is_chosen: Callable[[str], bool]) -> tuple[str | None, bool]:
        """The model of the main conversation, and whether it is another than the chosen one.

        Of several, one that was not chosen is the news. If none answered, the one that was asked.
        """
        calls, found = self._of_the_conversation(), []
        for call in [each for each in calls if each.status == 200] or calls:
            asked, ran = call.asked.model, call.answered_by or call.asked.model
            if ran:
                differs = bool(asked and not is_chosen(asked)) or call in self._swapped
                found.append((ran, differs and not is_chosen(ran)))
        return next((each for each in found if each[1]), found[-1] if found else (None, False))

    def _book(self, call: Call) -> None:
        self._running.remove(call)
        self._booked.append(call)
        if call.is_uncounted and (self._budget.tokens or self._budget.cost):
            message = (
                f"The API stated no token counts for {quote(call.asked.model or '')}, so the "
                "budget cannot be kept. Use an API that does, or a budget of tool calls."
            )
            self.halt(BridgeError("unsupported", message))
        event = call.event()
        self._spent = total([self._spent, event.usage])
        self.report(event)

    def _sent(self) -> list[Call]:
        return [call for call in self._booked if not call.refusal]

    def _of_the_conversation(self) -> list[Call]:
        """The main requests, or else a sub-agent's, which are all that a review has."""
        sent = self._sent()
        mains = [call for call in sent if _is_main(call.asked.role)]
        return mains or [call for call in sent if call.asked.role == "subagent"]


def _as_fallback(refusal: BridgeError, earlier: Call) -> BridgeError:
    """If the chosen model has just failed, that is the cause, and the refusal only its effect."""
    status = earlier.status
    if status is None or status == 200:
        return refusal
    message = f"The API answered HTTP {status} for {quote(earlier.asked.model or '')}. "
    return BridgeError(
        refusal.kind,
        message + refusal.message,
        retryable=status == 429 or status >= 500,
        data=refusal.data,
        remedy=refusal.remedy,
    )


def _is_main(role: Role | None) -> bool:
    return role in ("main", None)
