"""Whether a provider can be held to a budget."""

from importlib import import_module

from anyio.to_thread import run_sync

from acp_bridge._model.budget import Budget
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import profile_of
from acp_bridge._util.http import require_http


def own_cap(provider: Provider, budget: Budget | None) -> float | None:
    """The cost at which the provider is to stop itself, where no gateway will."""
    if budget and provider.gateway == "off" and profile_of(provider).caps_cost:
        return budget.cost
    return None


async def check_budget(provider: Provider, model: str | None, budget: Budget) -> None:
    """Raises `unsupported` if it cannot be kept. Tool calls can always be counted."""
    if provider.gateway == "off" and (budget.tokens or budget.cost != own_cap(provider, budget)):
        raise BridgeError(
            "unsupported",
            f"{provider.name} tells what it used only after the turn, so a budget of "
            f"{'tokens' if budget.tokens else 'cost'} needs the gateway. "
            'Set gateway="observe" on the provider.',
            remedy="turn_gateway_on",
        )
    if provider.gateway != "off" and budget.cost:
        require_http("A budget of cost", ["genai_prices"])
        prices = await run_sync(import_module, "acp_bridge._gateway.prices")
        routing = profile_of(provider).routing
        await run_sync(prices.require_price, model or "default", routing.same_model)
