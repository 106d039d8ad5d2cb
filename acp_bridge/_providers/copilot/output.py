"""What Copilot CLI means by its output.

The model's text, its sub-agents' text and the CLI's own remarks all come as unmarked pieces of the
answer. They are told apart by its raw events, each of which comes just before what it causes.
"""

from typing import Any, Self

from acp_bridge._model.values import dig
from acp_bridge._providers.observer import Interpreted, Stray, TraitObserver, from_sub_agent
from acp_bridge.events import Event, Notice, Text, TextDiscarded, Thought, ToolCall, Unknown

_VENDOR = "github.com/copilot"
_REMARKS = {"session.info": "Info: ", "session.warning": "Warning: ", "session.error": "Error: "}
# Not `assistant.message_delta`, which names the author of each piece. There are so many of those
# that 1.0.102 then drops raw events of every kind whenever the reader falls behind.
_EVENTS = (
    *("assistant.turn_start", "assistant.message_start", "assistant.message"),
    *("subagent.started", "subagent.completed", "subagent.failed"),
    *("assistant.usage", "session.compaction_complete", *_REMARKS),
)
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
CLIENT_META = {_VENDOR: {"events": _EVENTS}}
_MAIN = ""
"""In place of an agent's id, which the main conversation lacks."""


class Speakers:
    """Which agents are at work in a process. All its observers share one."""

    def __init__(self) -> None:
        self.calls: dict[str, str] = {}
        """The tool call that started each sub-agent, by the agent's id."""
        self.thinking = _MAIN
        """The last to have asked its model. Nothing else shows whose a thought is."""
        self.writing: dict[str, int] = {}
        """The agents that are in a message, and how many characters of it have been passed on."""
        self.mixed = ""
        """What came while several were writing. Each message is then passed on when it ends."""

    def stop(self, agent: str) -> None:
        self.writing.pop(agent, None)
        if self.thinking == agent:
            self.thinking = _MAIN
        if not self.writing:
            self.mixed = ""


class CopilotObserver(TraitObserver):
    def __init__(self, lasting: Self | None = None) -> None:
        super().__init__(lasting)
        self.speakers: Speakers = lasting.speakers if lasting else Speakers()
        self.speakers.stop(_MAIN)  # A message that was cancelled has no end.
        self._remark: tuple[str, str] | None = None
        """The prefix of the remark that comes next, and the agent that it is about."""

    def interpret(self, event: Event) -> Interpreted:
        speakers = self.speakers
        if type(event) is Text:
            return self._read_piece(event)
        if type(event) is Unknown and event.name == f"{_VENDOR}/sessionEvent":
            return self._read_raw(event.data)
        if type(event) is Thought and speakers.thinking != _MAIN:
            return self._made_by(speakers.thinking, event)
        if type(event) is ToolCall:
            agent = dig(event.meta, _VENDOR, "agentId")
            if isinstance(agent, str):
                return self._made_by(agent, event)
        return super().interpret(event)

    def _read_piece(self, piece: Text) -> Interpreted:
        speakers = self.speakers
        remark, self._remark = self._remark, None
        if remark and piece.text.startswith(remark[0]):
            return self._read_announced(piece.text, *remark)
        if not speakers.writing:  # a command's output, or a version that has no raw events
            return super().interpret(piece)
        if len(speakers.writing) > 1 or speakers.mixed:
            speakers.mixed += piece.text
            return []
        [agent] = speakers.writing
        speakers.writing[agent] += len(piece.text)
        return self._made_by(agent, piece)

    def _read_announced(self, said: str, prefix: str, agent: str) -> Notice | None:
        text = said.removeprefix(prefix).strip()
        if prefix == "Error: " and agent == _MAIN and self is not self.lasting:
            self.error = {"message": text}
            return None
        return Notice(severity="info" if prefix == "Info: " else "warning", text=text)

    def _read_raw(self, raw: Any) -> Interpreted:
        speakers = self.speakers
        kind, agent = str(dig(raw, "type")), str(dig(raw, "agentId") or _MAIN)
        if kind in _REMARKS:
            self._remark = _REMARKS[kind], agent
        match kind:
            case "assistant.turn_start":
                speakers.thinking = agent
            case "assistant.message_start":
                # After an answer that reached the limit of tokens, it asks for the rest.
                goes_on = self.stop_reason == "max_tokens"
                is_retry = agent == _MAIN and speakers.writing.get(agent) and not goes_on
                speakers.writing[agent] = 0
                if is_retry:  # The API's stream was cut, and the message begins again.
                    return TextDiscarded()
            case "assistant.message":
                return self._end_message(agent, dig(raw, "data", "content"))
            case "assistant.usage" if agent == _MAIN:  # Its reply says `end_turn` all the same.
                self.stop_reason = _STOP_REASONS.get(str(dig(raw, "data", "finishReason")))
            case "subagent.started":
                speakers.calls[agent] = str(dig(raw, "data", "toolCallId") or agent)
            case "subagent.completed" | "subagent.failed" | "session.error":
                speakers.stop(agent)
            case "session.compaction_complete" if agent == _MAIN:
                self.forgot = True
        return None

    def _end_message(self, agent: str, whole: object) -> Interpreted:
        """The rest of the message, if it was written at the same time as another."""
        mixed, passed_on = self.speakers.mixed, self.speakers.writing.get(agent)
        self.speakers.stop(agent)
        if not mixed or passed_on is None:
            return None
        if isinstance(whole, str):
            return self._made_by(agent, Text(text=whole[passed_on:]))
        if agent != _MAIN:
            return None
        # It leaves out the data of a very large event.
        text = "A sub-agent wrote at the same time, and its text may be mixed into the answer."
        return [Notice(severity="warning", text=text), *self._made_by(agent, Text(text=mixed))]

    def _made_by(self, agent: str, event: Event) -> list[Event | Stray]:
        if agent != _MAIN:
            return from_sub_agent(event, self.speakers.calls.get(agent, agent))
        self._answered = True
        failure, self.error = self.error, None
        if failure:  # The model has gone on, so this did not end the turn.
            return [Notice(severity="warning", text=failure["message"]), event]
        return [event]
