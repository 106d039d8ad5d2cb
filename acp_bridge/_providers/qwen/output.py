"""What Qwen Code means by its output."""

import logging
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from anyio.to_thread import run_sync

from acp_bridge._acp.usage import read_usage
from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import ModelUse
from acp_bridge._model.usage import Role, by_model
from acp_bridge._model.values import dig
from acp_bridge._providers.observer import Ask, Interpreted, Stray, TraitObserver, from_sub_agent
from acp_bridge._providers.qwen.files import QwenFiles
from acp_bridge._providers.qwen.replies import last_message
from acp_bridge.events import Event, Notice, Text, ToolCall

logger = logging.getLogger("acp_bridge")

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
    log_offset = 0
    """The lasting observer's: how much of the conversation's log has been read."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._began = datetime.now(UTC)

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

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        if self.command == "none" and dig(reply, "stopReason") == "end_turn":
            try:
                await run_sync(self._read_log)
            except OSError as error:  # The text is then left as the wire has it.
                logger.debug("Cannot read qwen's log of the turn: %s", error)
        return await super().conclude(reply, chosen, ask)

    def _read_log(self) -> None:
        lasting = self.lasting
        for log in QwenFiles(lasting.launch, lasting.session_id).find().values():
            self.last_message, lasting.log_offset = last_message(
                log.path, lasting.log_offset, self._began
            )

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        uses = by_model(self._requests)
        return [u.model_copy(update={"model": model}) if u.role == "main" else u for u in uses]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return str(dig(call.meta, "toolName")).startswith(f"mcp__{server}__")
