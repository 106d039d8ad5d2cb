"""Whether a provider can be held to a budget."""

from anyio.to_thread import run_sync

from acp_bridge._gateway import prices
from acp_bridge._model.budget import Budget
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import profile_of
from acp_bridge._runner.gateway import has_gateway


def own_cap(provider: Provider, budget: Budget | None) -> float | None:
    """The cost at which the provider is to stop itself, unless it is sure to have a gateway."""
    if budget and not has_gateway(provider) and profile_of(provider).caps_cost:
        return budget.cost
    return None


async def check_budget(
    provider: Provider, model: str | None, budget: Budget, *, behind_gateway: bool
) -> None:
    """Raises `unsupported` if it cannot be kept. Tool calls can always be counted."""
    needs_prices = budget.cost and not own_cap(provider, budget)
    if not behind_gateway and (budget.tokens or needs_prices):
        problem = (
            f"{provider.name} tells what it used only after the turn, so a budget of "
            f"{'tokens' if budget.tokens else 'cost'} needs the gateway."
        )
        if not profile_of(provider).base_url_variable:
            advice = "That needs the trait base_url_variable. Without it, limit the tool calls."
            raise BridgeError("unsupported", f"{problem} {advice}")
        advice = 'Set gateway="observe" on the provider.'
        raise BridgeError("unsupported", f"{problem} {advice}", remedy="turn_gateway_on")
    if needs_prices:
        routing = profile_of(provider).routing
        await run_sync(prices.require_price, model or "default", routing.same_model)
