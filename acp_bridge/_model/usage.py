"""Token counts with one meaning: parts that do not overlap, and their sum."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from acp_bridge._model.base import Value

Role = Literal["main", "subagent", "compaction", "side"]


class Usage(Value):
    """What one turn used. No token is in two parts. What a provider hides is None, never 0."""

    input_tokens: int | None = None
    """Input that was neither read from the cache nor written to it."""
    output_tokens: int | None = None
    """Output, without the thoughts where the provider tells them apart."""
    thought_tokens: int | None = None
    cached_read_tokens: int | None = None
    cached_write_tokens: int | None = None
    total_tokens: int | None = None
    """The sum of the five parts."""
    cost: float | None = None
    currency: str | None = None
    cost_estimated: bool | None = None
    """True if the bridge worked `cost` out from list prices."""
    context_used: int | None = None
    context_size: int | None = None


class ModelUse(Value):
    """The tokens that one model took in a turn, in one role."""

    model: str | None = None
    role: Role | None = None
    """None if the provider does not say what the model was used for."""
    usage: Usage = Field(default_factory=Usage)


_TOKENS = [name for name in Usage.model_fields if name.endswith("_tokens")]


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


def added(earlier: Usage, later: Usage) -> Usage:
    """Tokens and cost add up, though not across currencies. The context is the latest known."""
    fields = earlier.model_dump() | later.model_dump(exclude_none=True) | summed([earlier, later])
    if earlier.cost is not None and later.cost is not None:
        comparable = earlier.currency == later.currency
        fields["cost"] = round(earlier.cost + later.cost, 10) if comparable else earlier.cost
        fields["currency"] = earlier.currency
        fields["cost_estimated"] = earlier.cost_estimated or later.cost_estimated
    return Usage.model_validate(fields)


def by_model(uses: Iterable[ModelUse]) -> list[ModelUse]:
    """One entry for each model and role, from one for each request."""
    grouped: dict[tuple[str | None, Role | None], list[Usage]] = {}
    for use in uses:
        grouped.setdefault((use.model, use.role), []).append(use.usage)
    return [
        ModelUse(model=model, role=role, usage=Usage.model_validate(summed(usages)))
        for (model, role), usages in grouped.items()
    ]
