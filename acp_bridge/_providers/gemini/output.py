"""What Gemini CLI means by its updates and replies."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from anyio.to_thread import run_sync

from acp_bridge._model.types import Launch, ModelUse, Usage
from acp_bridge._model.usage import counted
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.observer import Ask, Interpreted, Observer
from acp_bridge._providers.setup import Setup
from acp_bridge.events import (
    ContextUsage,
    Event,
    Notice,
    OptionsChanged,
    Text,
    TextDiscarded,
    Thought,
    ToolCall,
)

DEBUG_LOG = "GEMINI_DEBUG_LOG_FILE"
_TOOLS_WITH_A_MODEL = ("invoke_agent", "google_web_search", "web_fetch")  # They begin a call's id.
_MODE = re.compile(r"\[MODE_UPDATE\] (\w+)")
_RETRY = "_[Stream interrupted. Retrying response...]_"
_MCP_FAILURE = re.compile(r"\[MCP error\] Error during discovery for MCP server '(.*?)': (.*)")


class ProcessState:
    """What outlasts a turn. All the observers of a process share one."""

    def __init__(self) -> None:
        self._context_tokens = 0
        self._unread_log: Path | None = None

    def has_compacted(self, context_tokens: int) -> bool:
        """It compacts unannounced. The only sign is a context that has shrunk."""
        before, self._context_tokens = self._context_tokens, context_tokens
        return context_tokens < before / 2

    def watch_log(self, log: Path) -> None:
        self._unread_log = log

    async def take_mcp_failures(self) -> list[Event]:
        log, self._unread_log = self._unread_log, None
        return await run_sync(_mcp_failures, log) if log else []


class GeminiObserver(Observer):
    evidence = "reported"

    def __init__(self, lasting: Self | None = None) -> None:
        super().__init__(lasting)
        self._call_ids: set[str] = set()
        # These three are about the request that followed the last tool call.
        self._answered = False
        self._retried = False
        self._finished = False
        self.process: ProcessState = lasting.process if lasting else ProcessState()

    def started(self, launch: Launch, setup: Setup) -> None:
        super().started(launch, setup)
        if setup.has_mcp_servers and DEBUG_LOG in launch.env:
            self.process.watch_log(Path(launch.cwd, launch.env[DEBUG_LOG]))

    def interpret(self, event: Event) -> Interpreted:
        if type(event) is Text:
            mode = event.text.startswith("[") and _MODE.fullmatch(event.text)
            if mode:
                notice = Notice(text=f"The mode is now {mode[1]}.")
                return [notice, OptionsChanged(values={"mode": mode[1]})]
            self._answered = self._answered or bool(event.text.strip())
        elif type(event) is Thought and event.text == _RETRY:  # 0.47 gives no sign
            abandoned = self._answered
            self._answered, self._retried, self._finished = False, True, False
            return [TextDiscarded(), event] if abandoned else event
        elif type(event) is ToolCall:
            self._answered, self._retried = False, False
            self.leaves_out_requests |= event.id.startswith(_TOOLS_WITH_A_MODEL)
            is_new = event.id not in self._call_ids
            self._call_ids.add(event.id)
            if is_new and event.status == "failed":
                # 0.72 does not announce a call that its policy denies. Unless the call ends the
                # message, what the model said before it becomes part of the answer.
                return event.model_copy(update={"origin": "tool_call"})
        elif type(event) is ContextUsage and event.used is not None:
            self._finished = True
            # A summary need not keep the system prompt.
            self.forgot |= self.process.has_compacted(event.used)
        return event

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event]:
        # The reply shows a remapped id but hides a fallback; /about does the opposite.
        for usage in _by_model(reply):
            if not _is_auto(usage.get("model")):
                self.saw_model(usage.get("model"))
        is_routed = not chosen or _is_auto(chosen)
        # It counts the conversation alone, and not the requests that route or compact it.
        self.leaves_out_requests |= self.forgot or (is_routed and bool(_by_model(reply)))
        if not is_routed:
            about = re.search(r"^- Model: (\S+)", await ask("/about"), re.MULTILINE)
            if about and about[1] != chosen:
                self.models.insert(0, about[1])
        events = await self.process.take_mcp_failures()
        if self.command == "none" and dig(reply, "stopReason") == "end_turn":
            events += self._judge_ending()
        return events

    def calls_server(self, call: ToolCall, server: str) -> bool:
        if call.meta:
            return bool(dig(call.meta, "gemini-cli", "mcp", "server_name") == server)
        # 0.47 says nothing, but makes each id begin with the name of the tool that is called.
        return call.tool_kind == "other" and call.id.startswith(f"mcp_{server}_")

    def _judge_ending(self) -> list[Event]:
        """It ends with `end_turn` when it gives up: after SAFETY, a spoiled call, a cut stream."""
        if self._answered:
            if self._retried and not self._finished:
                self.error = {"code": 503, "message": "The API's answer was cut off each time."}
            return []
        if self._call_ids and not self._retried:
            text = "The model said nothing after its last tool call. It may have been blocked."
        else:
            self.stop_reason = "refusal"
            text = "Gemini's API blocked the answer or spoiled it, and the CLI does not say why."
        return [Notice(severity="warning", text=text)]

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        counts, stated = dig(reply, "_meta", "quota", "token_count"), dig(reply, "usage")
        if not counts:
            return super().uses(reply, model)
        whole = _usage(counts, dig(stated, "cachedReadTokens"), dig(stated, "thoughtTokens"))
        by_model = _by_model(reply)
        if len(by_model) < 2 or any(_is_auto(use.get("model")) for use in by_model):
            return [ModelUse(model=model, role="main", usage=whole)]
        if whole.cached_read_tokens or whole.thought_tokens:  # which it gives for the turn alone
            named = [ModelUse(model=use.get("model"), role="main") for use in by_model]
            return [*named, ModelUse(role="main", usage=whole)]
        return [
            ModelUse(model=use.get("model"), role="main", usage=_usage(use.get("token_count")))
            for use in by_model
        ]


def _by_model(reply: Any) -> list[dict[str, Any]]:
    return list(objects(dig(reply, "_meta", "quota", "model_usage")))


def _is_auto(model: object) -> bool:
    """0.72 books a request that ends in a tool call to the choice, and not to the routed model."""
    return str(model).startswith("auto")


def _usage(counts: Any, cached: object = None, thoughts: object = None) -> Usage:
    """Its input has the cached tokens in it. Its output has no thoughts. 0.47 states neither."""
    read = dig(counts, "input_tokens")
    if type(read) is int and type(cached) is int:
        read -= cached
    return counted(
        input_tokens=read,
        cached_read_tokens=cached,
        output_tokens=dig(counts, "output_tokens"),
        thought_tokens=thoughts,
    )


def _mcp_failures(log: Path) -> list[Event]:
    text = log.read_text("utf-8", "replace") if log.is_file() else ""
    return [
        Notice(severity="warning", text=f"The MCP server {name} failed to start: {cause[:200]}")
        for name, cause in dict(_MCP_FAILURE.findall(text)).items()
    ]
