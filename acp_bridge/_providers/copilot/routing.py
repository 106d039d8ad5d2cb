"""What each of Copilot CLI's requests is for."""

from collections.abc import Mapping
from typing import Any

from acp_bridge._model.usage import Role
from acp_bridge._providers.routing import Routing

# 1.0.102 sends none with the main conversation's request that follows a tool call.
_ROLES: dict[str | None, Role] = {
    None: "main",
    "conversation-user": "main",
    "conversation-agent": "main",
    "conversation-subagent": "subagent",
    "conversation-compaction": "compaction",
}


class CopilotRouting(Routing):
    guesses_role = False

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        role = _ROLES.get(headers.get("x-interaction-type"), "side")
        return super().role(path, headers, body) if role == "main" else role
