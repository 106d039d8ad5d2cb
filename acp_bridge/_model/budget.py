"""A limit on what one turn may use."""

from typing import Annotated, Literal

from pydantic import Field

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import Input


class Budget(Input):
    """What one turn may use before it is stopped with `budget_exceeded`. None is no limit.

    Tokens and cost are checked before each request to the model, so the last one can go over. A
    budget that cannot be kept is `unsupported`, before the prompt is sent.
    """

    tokens: Annotated[int, Field(gt=0, strict=True)] | None = None
    """The turn's `total_tokens` on every model, cached input included. It needs the gateway."""
    cost: Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)] | None = None
    """The turn's cost in US dollars. It needs the gateway, except on claude."""
    tool_calls: Annotated[int, Field(ge=0, strict=True)] | None = None
    """How many tools the turn may call. It works on every agent."""


def exceeded(
    what: Literal["tokens", "cost", "tool_calls"], limit: float, used: float | None
) -> BridgeError:
    def amount(number: float) -> str:
        return f"${number:.4g}" if what == "cost" else f"{number:,}"

    unit = {"tokens": " tokens", "cost": "", "tool_calls": " tool calls"}[what]
    reached = "" if used is None else f" at {amount(used)}"
    return BridgeError(
        "budget_exceeded",
        f"The turn was stopped{reached}, with a budget of {amount(limit)}{unit}. "
        "Raise the budget, or prompt again to go on.",
        data={"budget": what, "limit": limit, "used": used},
    )
