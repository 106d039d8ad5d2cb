"""What Qwen Code means by its output."""

from typing import Any

from acp_bridge._acp.usage import read_usage
from acp_bridge._model.types import ModelUse
from acp_bridge._model.usage import Role, by_model
from acp_bridge._model.values import dig
from acp_bridge._providers.observer import Interpreted, TraitObserver
from acp_bridge.events import Event, Text, ToolCall


class QwenObserver(TraitObserver):
    """Each request's token counts come in an empty piece of the answer."""

    _requests: tuple[ModelUse, ...] = ()

    def interpret(self, event: Event) -> Interpreted:
        stated = dig(event.meta, "usage") if type(event) is Text else None
        if stated:
            role: Role = "subagent" if dig(event.meta, "parentToolCallId") else "main"
            self._requests += (ModelUse(role=role, usage=read_usage(stated)),)
        return super().interpret(event)

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        uses = by_model(self._requests)
        return [u.model_copy(update={"model": model}) if u.role == "main" else u for u in uses]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return str(dig(call.meta, "toolName")).startswith(f"mcp__{server}__")
