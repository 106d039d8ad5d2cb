"""Reads Claude Code's output, with the help of the raw messages that its adapter passes on."""

from collections import Counter, defaultdict
from typing import Any, Self

from acp_bridge._acp.failures import AUTH_REQUIRED
from acp_bridge._acp.usage import UsedBetweenTurns
from acp_bridge._model.usage import ModelUse, Role, counted
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.observer import Interpreted, Observer, Stray, from_sub_agent
from acp_bridge.events import (
    Commands,
    ContextUsage,
    Event,
    Notice,
    OptionsChanged,
    Text,
    ToolCall,
    Unknown,
)

_SYSTEM = "api_retry background_tasks_changed compact_boundary init task_notification task_started"
RAW_MESSAGES = [
    *({"type": "system", "subtype": subtype} for subtype in _SYSTEM.split()),
    *({"type": type_} for type_ in ("assistant", "command_lifecycle", "result")),
]
# 0.63 has no notices, and says these as part of the answer.
_MARKERS = ("Compacting...", "\n\nCompacting completed.")
_WARNINGS = ("**Notice:** ", "**Suggestion:** ", "**Warning:** ", "\n\nCompacting failed")
# Each part of `Usage`, as the reply's `usage`, its `_meta.quota` and a raw result name it.
_PARTS = {
    "input_tokens": ("inputTokens",),
    "output_tokens": ("outputTokens",),
    "cached_read_tokens": ("cachedReadTokens", "cachedInputTokens", "cacheReadInputTokens"),
    "cached_write_tokens": ("cachedWriteTokens", "cacheCreationInputTokens"),
}


class Activity:
    """What a process is doing, which outlasts a turn. All its observers share one."""

    def __init__(self) -> None:
        self.in_own_turn = False
        """Whether a turn runs that no prompt began: a background job has ended, say."""
        self.jobs: dict[str, str] = {}
        self.spent_unasked: Counter[str] = Counter()
        """The tokens of such turns, until they are reported. No prompt's reply counts them."""
        self.totals: dict[str, Counter[str]] = {}

    def follow(self, kind: object, message: dict[str, Any], *, prompt_started: bool) -> None:
        match kind:
            case "command_lifecycle":
                if message.get("state") == "started":  # perhaps in the middle of its own turn
                    self.in_own_turn = False
            case "init":
                self.in_own_turn = not prompt_started
            case "result":
                self.in_own_turn = False
            case "task_started":
                self.jobs[str(message.get("task_id"))] = str(message.get("description"))
            case "task_notification":
                self.jobs.pop(str(message.get("task_id")), None)
            case "background_tasks_changed":
                tasks = objects(message.get("tasks"))
                self.jobs = {str(t.get("task_id")): str(t.get("description")) for t in tasks}

    def take_spent(self, totals: Any) -> dict[str, Counter[str]]:
        """What a result's totals by model have gained since the result before it."""
        if not isinstance(totals, dict):
            return {}
        before, self.totals = self.totals, _by_model(totals)
        return {name: now - before.get(name, Counter()) for name, now in self.totals.items()}


class ClaudeObserver(Observer):
    def __init__(self, lasting: Self | None = None) -> None:
        super().__init__(lasting)
        self._announced: object = None
        self._failure: object = None
        """What the CLI has last said of a failed request, which it also sends as an answer."""
        self._refusals = 0
        self._prompt_started = False
        self._spent: dict[str, Counter[str]] = defaultdict(Counter)
        self._spent_has_past = False
        self._results = 0
        self._other_work: set[Role] = set()
        self._subagents: dict[str, None] = {}
        self.activity: Activity = lasting.activity if lasting else Activity()

    def interpret(self, event: Event) -> Interpreted:
        if type(event) is Unknown and event.name == "_claude/sdkMessage":
            message = dig(event.data, "message")
            return self._read(message) if isinstance(message, dict) else None
        spent = self.activity.spent_unasked
        if spent and type(event) is ContextUsage:  # It follows the result, with the cost.
            used = UsedBetweenTurns(usage=counted(**{part: spent[part] for part in _PARTS}))
            spent.clear()
            return [Stray(event), Stray(used)]
        if self._is_interrupted:
            return event if isinstance(event, Commands | OptionsChanged) else Stray(event)
        parent_id = event.meta and dig(event.meta, "claudeCode", "parentToolUseId")
        if isinstance(parent_id, str):
            return from_sub_agent(event, parent_id)
        if type(event) is ToolCall:
            name = dig(event.meta, "claudeCode", "toolResponse", "resolvedModel")
            if isinstance(name, str):
                self._subagents[name.removesuffix("[1m]")] = None
        elif type(event) is Text:
            if event.meta and dig(event.meta, "claudeCode", "kind") == "informational":
                return Notice(severity="warning", text=event.text)
            if event.text == self._failure:
                return Notice(severity="warning", text=event.text)
            if event.text in _MARKERS:
                return Notice(text=event.text.strip())
            if event.message_id is None and event.text.startswith(_WARNINGS):
                return Notice(severity="warning", text=event.text.strip())
            if self._announced:
                self.saw_model(self._announced)
                self._announced = None
        if type(event) is ContextUsage and "cost" not in (event.model_extra or ()):
            # 0.101 names the model that is about to write; after a compaction, the last that did.
            self._announced = dig(event.meta, "_claude/model")
        return event

    def saw_model(self, model: object) -> None:
        if model != "<synthetic>":  # the author of messages that the CLI makes up
            super().saw_model(model)

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return str(dig(call.meta, "claudeCode", "toolName")).startswith(f"mcp__{server}__")

    def background_jobs(self) -> list[str]:
        return list(self.activity.jobs.values())

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        """The reply's `usage` is the main loop alone. The counts by model have everything."""
        rows = objects(dig(reply, "_meta", "quota", "model_usage"))
        stated = _by_model({str(row.get("model")): row.get("token_count") for row in rows})
        # Later versions give no counts with a turn that was cut short, and their totals do not
        # begin anew with each process.
        if not stated and dig(reply, "usage") and not dig(reply, "_meta", "quota"):
            stated = self._spent
        # 0.101 leaves out what follows a background agent's report, if that comes in the turn.
        if _tokens_in(self._spent) > _tokens_in(stated) and not self._spent_has_past:
            stated = self._spent
        self.leaves_out_requests |= self._spent_has_past and self._results > 1
        spent = {name: counts for name, counts in stated.items() if +counts}
        if not spent:
            return super().uses(reply, model)
        main = [name for name in spent if name in self.models]
        if not main and self.models:  # a cloud's id for it is not the one that answers
            loop = _counts(self.tokens(reply))
            main = [name for name in spent if spent[name] == loop][:1] or list(spent)[:1]
        causes = self._other_work or {"side"}
        other = next(iter(causes)) if len(causes) == 1 else None
        uses = []
        for name, counts in spent.items():
            loop = _counts(self.tokens(reply)) if main == [name] else Counter()
            if +loop and loop < counts:
                rest = Counter({part: counts[part] - loop[part] for part in _PARTS})
                uses += [_use(name, "main", loop), _use(name, other, rest)]
            else:
                uses.append(_use(name, "main" if name in main else other, counts))
        # In the first turn after a resume, 0.101 counts the main loop alone.
        uses += [ModelUse(model=n, role="subagent") for n in self._subagents if n not in spent]
        return sorted(uses, key=lambda use: use.role != "main")

    @property
    def _is_interrupted(self) -> bool:
        """Whether this observes a turn, and what comes now belongs to another."""
        return self.activity.in_own_turn and self is not self.lasting

    def _read(self, message: dict[str, Any]) -> Interpreted:
        activity = self.activity
        kind = message.get("subtype") if message.get("type") == "system" else message.get("type")
        is_unasked = activity.in_own_turn or self is self.lasting
        activity.follow(kind, message, prompt_started=self._prompt_started)
        match kind:
            case "command_lifecycle" if message.get("state") == "started":
                self._prompt_started = True
            case "result":
                self.reached_cap |= message.get("subtype") == "error_max_budget_usd"
                # The first totals after a resume may include the earlier processes' tokens.
                has_past = self.lasting.continued and not activity.totals
                self._spent_has_past |= has_past
                self._results += not is_unasked
                for name, counts in activity.take_spent(message.get("modelUsage")).items():
                    if not is_unasked:
                        self._spent[name].update(counts)
                    elif not has_past:
                        activity.spent_unasked.update(counts)
            case "task_started" if message.get("task_type") != "local_bash":
                self._other_work.add("subagent")
            case "compact_boundary":
                self.forgot = True
                self._other_work.add("compaction")
            case "api_retry":
                notice = self._retry(message)
                return Stray(notice) if self._is_interrupted else notice
            case "assistant" if not (message.get("parent_tool_use_id") or activity.in_own_turn):
                self._answered(message)
        return None

    def _retry(self, message: dict[str, Any]) -> Notice:
        status, cause = message.get("error_status"), message.get("error")
        self._refusals += status == 401
        # A bad key is retried for three minutes. One retry lets a login be refreshed.
        if self._refusals > 1:
            self.error = {"code": AUTH_REQUIRED, "message": f"HTTP 401 {cause}"}
            self.must_abort = True
        failure = f"HTTP {status}" if status else "no answer"
        return Notice(severity="warning", text=f"Retrying after {failure}: {cause}")

    def _answered(self, message: dict[str, Any]) -> None:
        self.saw_model(dig(message, "message", "model"))
        self.error, self._refusals = None, 0
        blocks = objects(dig(message, "message", "content"))
        if message.get("error") and blocks:
            self._failure = blocks[0].get("text")
        if any(block.get("name") in ("WebFetch", "WebSearch") for block in blocks):
            self._other_work.add("side")


def _counts(stated: Any) -> Counter[str]:
    found = ((part, dig(stated, key)) for part, keys in _PARTS.items() for key in keys)
    return Counter({part: count for part, count in found if type(count) is int})


def _by_model(stated: dict[Any, Any]) -> dict[str, Counter[str]]:
    spent: dict[str, Counter[str]] = defaultdict(Counter)
    for name, counts in stated.items():
        spent[str(name).removesuffix("[1m]")].update(_counts(counts))
    return spent


def _tokens_in(spent: dict[str, Counter[str]]) -> int:
    return sum(counts.total() for counts in spent.values())


def _use(model: str, role: Role | None, counts: Counter[str]) -> ModelUse:
    return ModelUse(model=model, role=role, usage=counted(**{p: counts[p] for p in _PARTS}))
