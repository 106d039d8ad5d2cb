"""What a turn cost: the API's word first, then list prices or the agent's word."""

import logging
import math
from typing import Any

from acp_bridge._gateway import prices
from acp_bridge._model.types import ModelUse, Result, Usage
from acp_bridge._model.usage import total, with_estimate
from acp_bridge._providers.confinement import is_fake
from acp_bridge._runner.session import AgentSession

logger = logging.getLogger("acp_bridge")

_BELOW_ANY_TIER = 100_000  # tokens in one request


def stated_cost(session: AgentSession) -> dict[str, Any]:
    """The fields of a `Usage` for what the agent's running total has gained."""
    stated = session.take_cost()
    # OpenCode 1.19 states 0 for a model that it has no price for, as at a base URL.
    has_address = session.process.plan.launch.env.get(session.profile.base_url_variable or "")
    return {} if stated.get("cost") == 0 and has_address else stated


async def with_cost(session: AgentSession, result: Result) -> Result:
    """At list prices, for a turn whose cost neither a gateway nor the agent has given."""
    is_settled = session.process.monitor or result.usage.cost is not None
    command = session.provider.command or session.profile.command
    if is_settled or not result.usage.total_tokens or is_fake(command):
        return result
    await prices.load()
    try:
        uses = [_priced(use, result) for use in result.models]
    except Exception:
        logger.exception("The cost of a turn of %s was not estimated.", session.provider.name)
        return result
    whole = total(use.usage for use in uses)
    if whole.cost is None:
        return result
    usage = with_estimate(result.usage, whole.cost)
    usage = usage.model_copy(update={"incomplete": usage.incomplete or whole.incomplete})
    return result.model_copy(update={"models": tuple(uses), "usage": usage})


def _priced(use: ModelUse, result: Result) -> ModelUse:
    """An agent adds its requests up, and that sum must not be priced as one long prompt."""
    tokens = use.usage.total_tokens
    if not (use.model and tokens):
        return use
    requests = math.ceil(tokens / max(result.usage.context_used or 0, _BELOW_ANY_TIER))
    counts = use.usage.model_dump(exclude_none=True)
    each = {name: count // requests for name, count in counts.items() if name.endswith("_tokens")}
    cost = prices.estimate(use.model, Usage.model_validate(each))
    if cost is None:
        return use
    return use.model_copy(update={"usage": with_estimate(use.usage, cost * requests)})
