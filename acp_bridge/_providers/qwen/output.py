"""What Qwen Code means by its output."""

import re
from typing import Any

from acp_bridge._acp.usage import read_usage
from acp_bridge._model.types import ModelUse
from acp_bridge._model.usage import Role, by_model
from acp_bridge._model.values import dig
from acp_bridge._providers.observer import Interpreted, Stray, TraitObserver, from_sub_agent
from acp_bridge.events import Event, Notice, Text, ToolCall

_COMPACTED = re.compile(r"IMPORTANT: This conversation .* A compressed context will be sent ")
# 0.24 sends each of these as one piece of the answer, with nothing to mark it.
_WARNINGS = (
    "Automatic continuation stopped because the same tool execution failure",
    "Background result retained after repeated start failures.",
    "Cron jobs and loop wakeups disabled for the rest of this session",
    "Session token limit exceeded: ",
    "\u2717 **PreToolUse blocked**: ",
    "\u2717 **UserPromptSubmit blocked**: ",
)


class QwenObserver(TraitObserver):
    """Each request's token counts come in an empty piece of the answer."""

    _requests: tuple[ModelUse, ...] = ()

    def interpret(self, event: Event) -> Interpreted:
        stated = dig(event.meta, "usage") if type(event) is Text else None
        parent_id = dig(event.meta, "parentToolCallId")
        if stated:
            role: Role = "subagent" if parent_id else "main"
            self._requests += (ModelUse(role=role, usage=read_usage(stated)),)
        if isinstance(parent_id, str):
            return from_sub_agent(event, parent_id)
        if type(event) is Text and event.text:
            return self._read_aside(event) or super().interpret(event)
        return super().interpret(event)

    def _read_aside(self, piece: Text) -> Notice | Stray | None:
        """What the piece is, if it is no part of the answer."""
        if dig(piece.meta, "source") == "background_notification_response":
            return Stray(piece)  # The model speaks of a background job, in a turn of its own.
        if dig(piece.meta, "contextCompression") or _COMPACTED.match(piece.text):
            self.forgot = True
            return Notice(text=piece.text.strip())
        if dig(piece.meta, "qwenDiscreteMessage"):
            return Notice(text=piece.text.strip())
        if piece.text.startswith(_WARNINGS):
            return Notice(severity="warning", text=piece.text.strip())
        return None

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        uses = by_model(self._requests)
        return [u.model_copy(update={"model": model}) if u.role == "main" else u for u in uses]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return str(dig(call.meta, "toolName")).startswith(f"mcp__{server}__")
