"""Whether a provider can be held to a budget."""

from acp_bridge._budget import Budget
from acp_bridge._errors import BridgeError
from acp_bridge._providers.provider import Provider


async def check_budget(provider: Provider, model: str | None, budget: Budget) -> None:
    """Raises `unsupported` if it cannot. Tool calls can always be counted."""
    if budget.tokens or budget.cost:
        raise BridgeError(
            "unsupported",
            f"{provider.name} tells what it used only after the turn, so a budget of "
            f"{'tokens' if budget.tokens else 'cost'} needs the gateway. "
            'Set gateway="observe" on the provider.',
        )
