"""Which model an id means to Kimi Code, and where its requests go."""

from collections.abc import Sequence

from acp_bridge._providers.kimi.settings import FROM_VARIABLES
from acp_bridge._providers.routing import Routing


class KimiRouting(Routing):
    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        # Only a launch changes what that id stands for. A listed model would go to the address
        # in the user's settings.
        return None if FROM_VARIABLES in offered else super().offered_as(model, offered)

    def same_model(self, chosen: str, ran: str) -> bool:
        return FROM_VARIABLES in (chosen, ran) or super().same_model(chosen, ran)
