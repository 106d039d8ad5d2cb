"""Which model an id means to Kimi Code, and where its requests go."""

from collections.abc import Mapping, Sequence
from typing import Any

from acp_bridge._model.usage import Role
from acp_bridge._providers.kimi.settings import FROM_VARIABLES
from acp_bridge._providers.prompts import last_prompt, system_prompt
from acp_bridge._providers.routing import Routing


class KimiRouting(Routing):
    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        # Only a launch changes what that id stands for. A listed model would go to the address
        # in the user's settings.
        return None if FROM_VARIABLES in offered else super().offered_as(model, offered)

    def same_model(self, chosen: str, ran: str) -> bool:
        return FROM_VARIABLES in (chosen, ran) or super().same_model(chosen, ran)

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        # 2.1 sends no header that tells. A sub-agent that the user wrote may lack these words.
        if last_prompt(body).startswith("You are about to run out of context. Create a handoff"):
            return "compaction"
        if "You are now running as a subagent." in system_prompt(body):
            return "subagent"
        return super().role(path, headers, body)
