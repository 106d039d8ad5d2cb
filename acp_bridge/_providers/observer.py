"""Reading an agent's output as the agent means it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from acp_bridge._acp.usage import read_usage
from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind, Traits
from acp_bridge._model.types import Launch, ModelEvidence, ModelUse
from acp_bridge._model.values import dig
from acp_bridge._providers.dialect import command_name
from acp_bridge._providers.setup import Setup
from acp_bridge.events import Attachment, Event, Notice, Text, Thought, ToolCall

Ask = Callable[[str], Awaitable[str]]
"""Sends the provider a command of its own, and returns the answer, which nobody else sees."""

SAID_NOTHING = "It ended the turn with nothing, and did not say why."

_COMPACTING_COMMANDS = ("compact", "compress")
_LONGEST_SUMMARY = 100_000  # characters in one notice

Counts = dict[str, int]


@dataclass(frozen=True)
class Stray:
    """An event that is no part of the running turn. It goes to `Session.events`."""

    event: Event


Interpreted = Event | Stray | list[Event | Stray] | None


def from_sub_agent(event: Event, parent_id: str) -> list[Event | Stray]:
    """What `interpret` returns for an event of the sub-agent that this tool call started.

    It is a list so that it never takes the short path on which plain text joins the answer.
    """
    if isinstance(event, Text | Thought | ToolCall):
        return [event.model_copy(update={"parent_id": parent_id})]
    return [Stray(event) if isinstance(event, Attachment) else event]


class Observer:
    """Reads a provider's output as the provider means it.

    One observer lives as long as the process, and reads what comes between turns. Each turn has
    another, which reaches the first as `lasting`.
    """

    evidence: ModelEvidence = "observed"
    """What `models` is worth: `reported` if the agent names the model that it asked for."""
    leaves_out_requests = False
    """Whether the turn has made a request that the agent's counts do not cover."""
    last_message = ""
    """The turn's last message by the agent's own record, if `conclude` has read that."""

    def __init__(self, lasting: Self | None = None) -> None:
        self.lasting: Self = lasting or self
        self.models: list[str] = []
        """The models that the provider named as having answered."""
        self.error: dict[str, Any] | None = None
        """A failure, as a JSON-RPC error, that the provider will not report as one."""
        self.must_abort = False
        """Whether `error` is reason to end the turn without waiting for its reply."""
        self.stop_reason: str | None = None
        """The true one, if the reply's is not."""
        self.reached_cap = False
        """Whether the provider stopped itself at `Setup.cost_cap`."""
        self.forgot = False
        """Whether the turn may have dropped earlier prompts, and the instructions on them."""
        self.command: CommandKind = "none"
        """What the turn's prompt was sent as."""
        self.goes_on = False
        """Whether the turn's work is still running, even if the prompt has had its reply."""
        self.postponed: list[Event] = []
        """Events that it cannot read yet. They are given to it again after `look_up`."""

    def started(self, launch: Launch, setup: Setup) -> None:
        """Told to the lasting observer, with what was launched in the end."""
        self.launch, self.setup = launch, setup

    def opened(self, session_id: str, *, continued: bool) -> None:
        """Told to the lasting observer: the provider's session, and whether it has a past."""
        self.session_id, self.continued = session_id, continued

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        """The turn's prompt is about to be sent."""
        self.command = command

    def interpret(self, event: Event) -> Interpreted:
        """The event as the caller should see it, several in its place, or None to drop it.

        An `OptionsChanged` made here is taken into the settings. A `TextDiscarded` takes back
        the message so far, and is given its text.
        """
        return event

    async def look_up(self) -> None:
        """Find out whatever it takes to read the events in `postponed`."""

    def saw_model(self, model: object) -> None:
        if isinstance(model, str) and model and model not in self.models:
            self.models.append(model)

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        """Gather what else there is to know, once the turn has its reply. May add events to it."""
        return None

    def tokens(self, reply: Any) -> Any:
        """The turn's token counts, in the shape of ACP's `usage`."""
        return dig(reply, "usage")

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        """What each model took. `model` is the main one; `reply` is None after a failure."""
        stated = self.tokens(reply)
        if not stated:
            return [ModelUse(model=model, role="main")] if self.models else []
        return [ModelUse(model=model, role="main", usage=read_usage(stated))]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        """Whether it is known to be a call to this MCP server. The model can forge a title."""
        return False

    def starts_sub_agent(self, call: ToolCall) -> bool:
        """For an agent whose sub-agents' calls show only in their requests for permission."""
        return False

    def background_jobs(self) -> Sequence[str]:
        """Names for the work that would die with the process. Asked of the lasting observer."""
        return ()


class TraitObserver(Observer):
    """Reads the output as the agent's traits say."""

    _traits = Traits.model_construct()  # Between turns, text is left as it is.
    _prefixes: tuple[str, ...] = ()
    _held: Text | None = None
    """What reads like a failure, until the turn shows whether it is one."""
    _is_compacting = False
    """Whether the prompt is a command to compact, whose output is no answer."""
    _summary = ""
    """What a compaction has said so far."""
    _answered = False
    _used_tools = False
    _counts: Counts | None = None
    total: Counts | None = None
    """The lasting observer's: the running total as last stated."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        traits = self._traits = self.lasting.setup.traits
        self._prefixes = (*traits.notice_prefixes, *filter(None, [traits.error_prefix]))
        name = command_name(blocks[0]) if command == "turn" else None
        self._is_compacting = name in _COMPACTING_COMMANDS

    def interpret(self, event: Event) -> Interpreted:
        if type(event) is Text:
            if not event.text:
                return event
            if event.text.startswith(self._prefixes):
                return self._read_remark(event)
            if self._is_compacting:
                return self._add_to_summary(event)
        elif type(event) is ToolCall:
            self._used_tools = True
        elif type(event) is not Attachment:
            return event
        self._answered = True
        held = self._held
        if held is None:
            return event
        self._held = None
        return [held, event]

    def _add_to_summary(self, piece: Text) -> list[Event | Stray]:
        """A summary streams like an answer. Its pieces make one notice."""
        self.forgot = True
        self._summary += piece.text
        return [*self._end_summary()] if len(self._summary) > _LONGEST_SUMMARY else []

    def _end_summary(self) -> list[Event]:
        text, self._summary = self._summary.strip(), ""
        return [Notice(text=text)] if text else []

    def _read_remark(self, piece: Text) -> Interpreted:
        for prefix in self._traits.notice_prefixes:
            if piece.text.startswith(prefix):
                return Notice(text=piece.text.removeprefix(prefix).strip())
        earlier, self._held = self._held, piece
        return earlier

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        self._counts = self._share(_counts_in(reply))
        events = self._end_summary()
        if dig(reply, "stopReason") != "end_turn":
            return [*events, self._held] if self._held else events
        if self._held:
            if not self._answered and self._counts and self._counts.get("outputTokens"):
                return [*events, self._held]  # the model wrote something, and this is all there is
            self.error = {"message": self._held.text.removeprefix(self._traits.error_prefix or "")}
        elif self._traits.empty_turn_fails and not self._answered and self.command == "none":
            self.error = {"message": SAID_NOTHING}
        return events

    def tokens(self, reply: Any) -> Any:
        return _counts_in(reply) if self._traits.token_counts == "turn" else self._counts

    def _share(self, stated: Counts) -> Counts | None:
        """The turn's own counts, or None if what is stated does not give them."""
        covered = self._traits.token_counts
        if covered in ("turn", "last_request"):
            return None if covered == "last_request" and self._used_tools else stated
        if not stated:
            return None
        before, self.lasting.total = self.lasting.total, stated
        if before is None and covered == "conversation" and self.lasting.continued:
            return None  # its total began in another process
        share = {name: count - (before or {}).get(name, 0) for name, count in stated.items()}
        return share if any(share.values()) and min(share.values()) >= 0 else None


def _counts_in(reply: Any) -> Counts:
    stated = dig(reply, "usage")
    items = stated.items() if isinstance(stated, dict) else ()
    return {name: count for name, count in items if type(count) is int}
