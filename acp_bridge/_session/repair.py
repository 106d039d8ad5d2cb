"""The second prompt of a turn whose answer did not fit `output=`. No I/O."""

from typing import Any

from acp_bridge._model.budget import Budget, exceeded
from acp_bridge._model.content import Block, to_blocks
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import ModelUse, Result, Usage
from acp_bridge._model.usage import Role, added
from acp_bridge._model.values import dig


def request(problem: str) -> list[Block]:
    return to_blocks(f"Your last message cannot be used. {problem} Send it again, corrected.")


def budget_left(budget: Budget | None, first: Result) -> Budget | None:
    """Raises `budget_exceeded` if the first prompt has used it up."""
    if not budget:
        return None
    tokens, cost, calls = _used(first).values()
    if budget.tokens and tokens >= budget.tokens:
        raise exceeded("tokens", budget.tokens, tokens)
    if budget.cost and cost >= budget.cost:
        raise exceeded("cost", budget.cost, cost)
    return Budget(
        tokens=budget.tokens and budget.tokens - tokens,
        cost=budget.cost and budget.cost - cost,
        tool_calls=budget.tool_calls and max(budget.tool_calls - calls, 0),
    )


def for_whole_turn(error: BridgeError, budget: Budget | None, turn: Result) -> BridgeError:
    """The error with the caller's own limit, and not what was left of it for the repair."""
    what: Any = dig(error.data, "budget") if error.kind == "budget_exceeded" else None
    limit = getattr(budget, what or "", None)
    if limit is None:
        return error
    return exceeded(what, limit, _used(turn)[what])


def _used(result: Result) -> dict[str, Any]:
    tokens, cost = result.usage.total_tokens or 0, result.usage.cost or 0
    return {"tokens": tokens, "cost": cost, "tool_calls": len(result.tool_calls)}


def joined(first: Result, second: Result) -> Result:
    """The two as one turn. If either ran on another model than the chosen, that is the news."""
    uses: dict[tuple[str | None, Role | None], Usage] = {}
    for use in (*first.models, *second.models):
        uses[use.model, use.role] = added(uses.get((use.model, use.role), Usage()), use.usage)
    ran = first if first.substituted or not second.model else second
    return second.model_copy(
        update={
            "text": first.text + second.text,
            "model": ran.model,
            "model_evidence": ran.model_evidence,
            "substituted": ran.substituted,
            "models": tuple(ModelUse(model=m, role=r, usage=u) for (m, r), u in uses.items()),
            "usage": added(first.usage, second.usage),
            "tool_calls": first.tool_calls + second.tool_calls,
            "denied": first.denied + second.denied,
            "notices": first.notices + second.notices,
            "seconds": first.seconds + second.seconds,
        }
    )
