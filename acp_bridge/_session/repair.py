"""The second prompt of a turn whose answer did not fit `output=`. No I/O."""

from acp_bridge._budget import Budget, exceeded
from acp_bridge._content import Block, to_blocks
from acp_bridge._types import ModelUse, Result, Usage
from acp_bridge._usage import Role, added


def request(problem: str) -> list[Block]:
    return to_blocks(f"Your last message cannot be used. {problem} Send it again, corrected.")


def budget_left(budget: Budget | None, first: Result) -> Budget | None:
    """Raises `budget_exceeded` if the first prompt has used it up."""
    if not budget:
        return None
    tokens, cost, calls = first.usage.total_tokens or 0, first.usage.cost or 0, first.tool_calls
    if budget.tokens and tokens >= budget.tokens:
        raise exceeded("tokens", budget.tokens, tokens)
    if budget.cost and cost >= budget.cost:
        raise exceeded("cost", budget.cost, cost)
    return Budget(
        tokens=budget.tokens and budget.tokens - tokens,
        cost=budget.cost and budget.cost - cost,
        tool_calls=budget.tool_calls and max(budget.tool_calls - len(calls), 0),
    )


def joined(first: Result, second: Result) -> Result:
    """The two as one turn. If either ran on another model than the chosen, that is the news."""
    uses: dict[tuple[str | None, Role | None], Usage] = {}
    for use in (*first.models, *second.models):
        uses[use.model, use.role] = added(uses.get((use.model, use.role), Usage()), use.usage)
    ran = first if first.substituted else second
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
