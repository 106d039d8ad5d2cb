"""Estimates of cost in US dollars, from the list prices that ship with genai-prices.

Loading them takes half a second, so it is done in a thread. Until then nothing has a price.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.usage import Usage

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

logger = logging.getLogger("acp_bridge")

# Such as Ollama's `:8b` or OpenRouter's `:free`, for which the maker's price does not hold.
_TAG = re.compile(r":\S*[a-zA-Z]")

_catalogue: "DataSnapshot | None" = None


@dataclass(frozen=True)
class Terms:
    """What sets a request's price, beside its model and its tokens."""

    hour_long_writes: int = 0
    """How many of the tokens that were written to the cache stay there for an hour."""
    web_searches: int = 0
    service: Mapping[str, str] = field(default_factory=dict)
    """Its `speed` and `service_tier`."""


async def load() -> None:
    """No turn needs the prices in order to run, so a failure is only logged."""
    if _catalogue:
        return
    try:
        with anyio.CancelScope(shield=True):
            await run_sync(_load)
    except Exception:
        logger.exception("The prices could not be loaded, so no cost is estimated.")


def _load() -> "DataSnapshot":
    global _catalogue
    from genai_prices.data_snapshot import get_snapshot

    _catalogue = get_snapshot()  # This reads the package's own data, and fetches nothing.
    return _catalogue


def estimate(model: str, usage: Usage, terms: Terms | None = None, url: str = "") -> float | None:
    """The cost of one request to the API at `url`. None if the model has no known price."""
    found = next(_listings(model, url), None)
    if not found:
        return None
    import genai_prices

    (seller, listing), terms = found, terms or Terms()
    cached, stored = usage.cached_read_tokens or 0, usage.cached_write_tokens or 0
    counts = genai_prices.Usage(
        input_tokens=(usage.input_tokens or 0) + cached + stored,
        cache_read_tokens=cached,
        cache_write_tokens=stored,
        cache_write_1h_tokens=min(terms.hour_long_writes, stored),
        output_tokens=(usage.output_tokens or 0) + (usage.thought_tokens or 0),
        web_searches=terms.web_searches,
    )
    return float(listing.calc_price(counts, seller, price_context=terms.service).total_price)


def listed_as(model: str) -> str | None:
    """The id under which the model's own maker lists it. Its aliases have the same one."""
    for _, listing in _listings(model.rpartition("/")[2], url=""):
        return listing.id
    return None


def _listings(model: str, url: str) -> Iterator[tuple["Provider", "ModelInfo"]]:
    """The API's own price comes first, then the maker's, and then a reseller's."""
    if not _catalogue:
        return
    vendor, _, name = model.rpartition("/")
    places: list[tuple[str, str | None, str | None]] = [(model, None, url)] if url else []
    if not _TAG.search(name):
        places.append((name, None, None))
    if vendor:
        places.append((model, "openrouter", None))
    for id_, seller, address in places:
        with suppress(LookupError):
            yield _catalogue.find_provider_model(id_, None, seller, address)


def require_price(chosen: str, same_model: Callable[[str, str], bool]) -> None:
    """Raises `unsupported` unless a choice, which may be an alias, can have a known price.

    It loads the prices, and so must run in a thread.
    """
    known = (model.id for seller in _load().providers for model in seller.models)
    if estimate(chosen, Usage()) is None and not any(same_model(chosen, id_) for id_ in known):
        raise no_price(chosen)


def no_price(model: str) -> BridgeError:
    return BridgeError(
        "unsupported",
        f"There is no known price for {quote(model)}, so a cost budget cannot be kept. "
        "Use a budget of tokens, or upgrade genai-prices.",
    )
