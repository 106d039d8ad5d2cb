"""Which model an id means to OpenCode, and where its requests go."""

from collections.abc import Mapping, Sequence
from typing import Any

from acp_bridge._model.usage import Role
from acp_bridge._providers.prompts import system_prompt
from acp_bridge._providers.routing import Routing


class OpenCodeRouting(Routing):
    guesses_role = False

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        return model.removeprefix("endpoint/") or model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        ours = f"endpoint/{model}"
        return ours if ours in offered else super().offered_as(model, offered)

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        if body.get("tools"):
            return "subagent" if "x-parent-session-id" in headers else "main"
        compacts = system_prompt(body).startswith("You are a context summarization agent")
        return "compaction" if compacts else "side"
