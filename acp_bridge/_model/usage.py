"""Token counts with one meaning: parts that do not overlap, and their sum."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from acp_bridge._model.base import Value

Role = Literal["main", "subagent", "compaction", "side"]


class Usage(Value):
    """The tokens and cost of a request, a turn or a session.

    Each field means the same on every agent, and no token is counted in two of the five parts. What
    an agent hides is None, and never 0.
    """

    input_tokens: int | None = None
    """Input that was neither read from the cache nor written to it."""
    output_tokens: int | None = None
    """Output. It includes the thoughts only where `thought_tokens` is None."""
    thought_tokens: int | None = None
    """Output that was spent on reasoning."""
    cached_read_tokens: int | None = None
    """Input that was read from the cache."""
    cached_write_tokens: int | None = None
    """Input that was written to the cache."""
    total_tokens: int | None = None
    """The sum of the five parts, or the agent's own total if that is greater."""
    cost: float | None = None
    """What it cost, in `currency`, if a price is known."""
    currency: str | None = None
    """The currency of `cost`, such as `USD`."""
    cost_estimated: bool | None = None
    """True if the bridge worked `cost` out from list prices, which know nothing of your plan."""
    incomplete: bool = False
    """True if the tokens or the cost are known to lack a part, so that the real sum is greater.

    That happens when a request was cancelled, for example, or a model has no price.
    """
    context_used: int | None = None
    """How many tokens the model's context holds now."""
    context_size: int | None = None
    """How many tokens the model's context can hold."""


class ModelUse(Value):
    """The tokens that one model took in a turn, in one role."""

    model: str | None = None
    """The model's id, if it is known."""
    role: Role | None = None
    """What the model was used for, or None if that is not known.

    It is `main` for the conversation, `subagent`, `compaction` for a summary, or `side` for such
    things as titles and routing.
    """
    usage: Usage = Field(default_factory=Usage)
    """What it used in that role."""


_TOKENS = [name for name in Usage.model_fields if name.endswith("_tokens")]
_CONTEXT = {"context_used", "context_size"}


def counted(**parts: object) -> Usage:
    """From parts that do not overlap, named as in `Usage`. What is not a count is unknown."""
    known = {name: count for name, count in parts.items() if type(count) is int and count >= 0}
    if "input_tokens" in known and "output_tokens" in known:
        known["total_tokens"] = sum(known.values())
    return Usage.model_validate(known)


def summed(usages: Iterable[Usage]) -> dict[str, int]:
    """The sum of each token count that any of them states."""
    sums: dict[str, int] = {}
    for usage in usages:
        for name in _TOKENS:
            if (count := getattr(usage, name)) is not None:
                sums[name] = sums.get(name, 0) + count
    return sums


def total(usages: Iterable[Usage]) -> Usage:
    """Tokens and cost add up, though not across currencies. It has no context."""
    parts = list(usages)
    fields: dict[str, object] = {**summed(parts)}
    incomplete = any(part.incomplete for part in parts)
    priced = [part for part in parts if part.cost is not None]
    if priced:
        currency = priced[0].currency
        alike = [part for part in priced if part.currency == currency]
        fields["cost"] = round(sum(part.cost or 0 for part in alike), 10)
        fields["currency"] = currency
        fields["cost_estimated"] = any(part.cost_estimated for part in alike) or None
        has_unpriced = any(part.total_tokens and part.cost is None for part in parts)
        incomplete = incomplete or has_unpriced or len(alike) < len(priced)
    return Usage.model_validate(fields | {"incomplete": incomplete})


def added(earlier: Usage, later: Usage) -> Usage:
    """Their total, with the latest context that is known."""
    context = earlier.model_dump(include=_CONTEXT)
    context |= later.model_dump(include=_CONTEXT, exclude_none=True)
    return total([earlier, later]).model_copy(update=context)


def with_estimate(usage: Usage, cost: float) -> Usage:
    """With a cost that the bridge worked out from list prices."""
    return usage.model_copy(
        update={"cost": round(cost, 10), "currency": "USD", "cost_estimated": True}
    )


def by_model(uses: Iterable[ModelUse]) -> list[ModelUse]:
    """One entry for each model and role, from one for each request."""
    grouped: dict[tuple[str | None, Role | None], list[Usage]] = {}
    for use in uses:
        grouped.setdefault((use.model, use.role), []).append(use.usage)
    return [
        ModelUse(model=model, role=role, usage=total(usages))
        for (model, role), usages in grouped.items()
    ]
