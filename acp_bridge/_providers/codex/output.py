"""What codex means by its output."""

import re
from collections.abc import Sequence
from typing import Any

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch, ModelUse
from acp_bridge._model.values import dig
from acp_bridge._providers.codex.config import given_config
from acp_bridge._providers.codex.dialect import split_command
from acp_bridge._providers.observer import Observer
from acp_bridge._providers.setup import Setup
from acp_bridge.events import ContextUsage, Event, Notice, Text, Thought, ToolCall, Unknown

_REROUTED = re.compile(r"Model rerouted\W+(?:Switched )?from \S+ to (\S+?)[.,:]?(?:\s|$)")
# 1.10 has no notices. It sends each of these as a chunk of the answer.
_REMARKS = ("Warning: ", "Config warning: ", "*Context compacted")


class CodexObserver(Observer):
    _command_name = ""
    _request_sizes: tuple[int | None, ...] = ()
    """The tokens of each of the turn's requests."""
    review_model: object = None
    """A review runs on this, if it is set, and nothing on the wire says so."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._command_name = "" if command == "none" else split_command(blocks[0])[0].lower()
        if command == "turn" and self._command_name.startswith("review"):
            self.saw_model(self.lasting.review_model)
            self.evidence, self.leaves_out_requests = "reported", True

    def started(self, launch: Launch, setup: Setup) -> None:
        super().started(launch, setup)
        self.review_model = given_config(launch.env).get("review_model")

    def tokens(self, reply: Any) -> Any:
        """Up to 2.0 it states only the last request's, which would pass for the whole turn's."""
        stated, sizes = super().tokens(reply), self._request_sizes
        is_only_the_last = len(sizes) > 1 and dig(stated, "totalTokens") == sizes[-1]
        return None if is_only_the_last else stated

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        uses = super().uses(reply, model)
        if self._command_name == "compact":
            return [use.model_copy(update={"role": "compaction"}) for use in uses]
        return uses

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return bool(dig(call.meta, "is_mcp_tool_call") and dig(call.raw_input, "server") == server)

    def starts_sub_agent(self, call: ToolCall) -> bool:
        return bool(dig(call.raw_input, "activityKind") == "started")

    def interpret(self, event: Event) -> Event | None:
        if type(event) is Text and event.message_id is None:  # It is not the model's text.
            if self.error:
                self.error["data"] = {"message": event.text.strip()}
                return None
            if event.text.startswith(_REMARKS):
                event = Notice(severity="warning", text=event.text.strip())
        if type(event) is ToolCall and dig(event.raw_input, "agentThreadId"):
            self.leaves_out_requests = True  # 2.13 counts only the main thread.
        if type(event) is Thought and event.text.startswith("Model rerouted from "):
            event = Notice(severity="warning", text=event.text.strip())
        if type(event) is Notice:
            rerouted = _REROUTED.search(f"{event.text} {event.description or ''}")
            if rerouted:
                self.saw_model(rerouted[1])
        elif type(event) is ContextUsage:
            self._request_sizes += (event.used,)
        elif type(event) is Unknown:
            status = dig(event.data, "_meta", "codex")
            # 2.13 ends a failed request as `end_turn`, with this and the error as text.
            if dig(status, "threadStatus", "type") == "systemError":
                self.error = {"message": "The model's API refused the request."}
            if dig(status, "error", "willRetry"):
                return Notice(severity="warning", text=str(dig(status, "error", "message")))
            return None if dig(status, "threadStatus") else event
        return event
