"""What Kimi Code means by its output."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import ModelUse
from acp_bridge._model.usage import Role, by_model, counted
from acp_bridge._model.values import dig
from acp_bridge._providers import folders
from acp_bridge._providers.kimi.settings import home_directory
from acp_bridge._providers.observer import Ask, Interpreted, TraitObserver
from acp_bridge.events import Event, Notice, Text, ToolCall

_LOG_SECONDS, _POLL_SECONDS = 2, 0.01
# 2.1 sends each of these as one piece of the answer.
_OF_COMPACTION = re.compile(
    r"Compacting conversation context(…$| with instruction: )"
    r"|Compaction (completed\.\n- Messages compacted: |cancelled\.$)"
)
# Its reply to /compact. Until that has ended, it answers a prompt with nothing and runs it later.
_IN_BACKGROUND = "Context compaction started"
# It says this whenever a turn waits for its own compaction, which then goes well.
_WAITING = "Compaction is blocked by the current turn; retry when the turn is idle."
_BEHIND = (
    "kimi has not yet written the end of this turn to its log. Its token counts may be too low, "
    "and a fork, an export or a move before the next turn may lack that end."
)


class KimiObserver(TraitObserver):
    """It tells of failures, models and tokens only in its session's logs, one for each agent."""

    evidence = "reported"
    _began = 0.0
    _is_behind = False
    _uses: Sequence[ModelUse] = ()
    offsets: Mapping[Path, int] = {}
    """The lasting observer's: how far each log has been read."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._began = int(time.time() * 1000)

    def interpret(self, event: Event) -> Interpreted:
        if type(event) is Text:
            if event.text == _WAITING:
                return None
            if self._is_compacting and event.text.startswith(_IN_BACKGROUND):
                self.goes_on = not self.forgot  # A quick one may have ended already.
                return None
            if _OF_COMPACTION.match(event.text):
                self.forgot, self.goes_on = True, False
                return Notice(text=event.text)
        return super().interpret(event)

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        events = await super().conclude(reply, chosen, ask)
        records = await self._records() if self.command != "local" else []
        uses, model = [], {}
        for role, record in records:
            if record.get("type") == "llm.request":
                model[role] = record.get("model")
                if role == "main" and record.get("kind") == "loop":
                    self.saw_model(model[role])
            elif record.get("type") == "usage.record":
                usage = counted(
                    input_tokens=dig(record, "usage", "inputOther"),
                    cached_read_tokens=dig(record, "usage", "inputCacheRead"),
                    cached_write_tokens=dig(record, "usage", "inputCacheCreation"),
                    output_tokens=dig(record, "usage", "output"),
                )
                uses.append(ModelUse(model=model.get(role), role=role, usage=usage))
            elif role == "main" and dig(record, "event", "type") == "step.end":
                was_cut = record["event"].get("finishReason") == "max_tokens"
                self.stop_reason = "max_tokens" if was_cut else None  # 2.1 says `end_turn`.
            elif _ends_turn(role, record) and record.get("error"):
                failure = record["error"]
                status = dig(failure, "details", "statusCode")
                self.error = {"code": status, "message": dig(failure, "message")}
        self._uses = by_model(uses)
        if self._is_behind and self._answered:
            return [*(events or ()), Notice(severity="warning", text=_BEHIND)]
        return events

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        return list(self._uses)

    async def _records(self) -> list[tuple[Role, dict[str, Any]]]:
        """The turn's. It writes the last of them just after its reply, and gives no sign."""
        records: list[tuple[Role, dict[str, Any]]] = []
        with anyio.move_on_after(_LOG_SECONDS) as deadline:
            while (more := await run_sync(self._read_on)) is not None:
                records += more
                if self.command != "none" or any(_ends_turn(*each) for each in more):
                    break
                await anyio.sleep(_POLL_SECONDS)
        self._is_behind = deadline.cancelled_caught
        return records

    def _read_on(self) -> list[tuple[Role, dict[str, Any]]] | None:
        """None if there is no log here to read."""
        lasting, records = self.lasting, list[tuple[Role, dict[str, Any]]]()
        sessions = (home_directory(lasting.launch.env) / "sessions").glob("*")
        logs = folders.found((s / lasting.session_id for s in sessions), "agents/*/wire.jsonl")
        try:
            for log in logs:
                with log.open("rb") as file:
                    start = file.seek(lasting.offsets.get(log, 0))
                    whole, newline, _ = file.read().rpartition(b"\n")
                lasting.offsets = {**lasting.offsets, log: start + len(whole + newline)}
                role: Role = "main" if log.parent.name == "main" else "subagent"
                written = map(json.loads, whole.splitlines())
                records += [(role, r) for r in written if (dig(r, "time") or 0) >= self._began]
        except (OSError, ValueError):
            return None
        return records if logs else None

    def starts_sub_agent(self, call: ToolCall) -> bool:
        return bool(re.match(r"Launching .*agent", call.title))

    def calls_server(self, call: ToolCall, server: str) -> bool:
        # A permission request has the tool's name for its title, and never the model's words.
        return call.tool_kind == "other" and call.title.startswith(f"mcp__{server}__")


def _ends_turn(role: Role, record: dict[str, Any]) -> bool:
    return role == "main" and record.get("type") == "turn.ended"
