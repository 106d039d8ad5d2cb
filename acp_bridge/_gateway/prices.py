"""Estimates of cost in US dollars, from the list prices that ship with genai-prices.

Importing this takes half a second, so only a cost budget does it, and in a thread.
"""

from collections.abc import Callable

import genai_prices
from genai_prices.data_snapshot import get_snapshot

from acp_bridge._gateway.ledger import no_price
from acp_bridge._model.usage import Usage


def estimate(model: str, usage: Usage) -> float | None:
    """None if the model has no known price."""
    cached, stored = usage.cached_read_tokens or 0, usage.cached_write_tokens or 0
    counts = genai_prices.Usage(
        input_tokens=(usage.input_tokens or 0) + cached + stored,
        cache_read_tokens=cached,
        cache_write_tokens=stored,
        output_tokens=(usage.output_tokens or 0) + (usage.thought_tokens or 0),
    )
    try:
        return float(genai_prices.calc_price(counts, model).total_price)
    except LookupError:
        return None


def require_price(chosen: str, same_model: Callable[[str, str], bool]) -> None:
    """Raises `unsupported` unless a choice, which may be an alias, can have a known price."""
    known = (model.id for provider in get_snapshot().providers for model in provider.models)
    if estimate(chosen, Usage()) is None and not any(same_model(chosen, id_) for id_ in known):
        raise no_price(chosen)
