"""Which model an id means to OpenCode, and where its requests go."""

from collections.abc import Mapping, Sequence
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._model.values import dig
from acp_bridge._providers import folders
from acp_bridge._providers.opencode.settings import CONFIG
from acp_bridge._providers.prompts import system_prompt
from acp_bridge._providers.routing import Routing
from acp_bridge._providers.setup import Setup

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class OpenCodeRouting(Routing):
    guesses_role = False

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        return model.removeprefix("endpoint/") or model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        ours = f"endpoint/{model}"
        return ours if ours in offered else super().offered_as(model, offered)

    def aliases(self, launch: Launch, setup: Setup) -> Mapping[str, str]:
        config = folders.parse_json(launch.env.get(CONFIG, ""), CONFIG)
        models = dig(config, "provider", "endpoint", "models") or {}
        return {name: str(entry["id"]) for name, entry in models.items() if dig(entry, "id")}

    def same_effort(self, chosen: str, sent: str | None) -> bool:
        # Its effort is a variant of the model, which the user's settings may define as they like.
        return chosen not in _EFFORTS or sent in (chosen, None)

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        if body.get("tools"):
            return "subagent" if "x-parent-session-id" in headers else "main"
        compacts = system_prompt(body).startswith("You are a context summarization agent")
        return "compaction" if compacts else "side"
