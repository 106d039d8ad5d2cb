"""A session's events and past turns, as ACP's `session/update` notifications."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from acp_bridge import events
from acp_bridge._acp.calls import FINISHED
from acp_bridge._as_agent.client import Client
from acp_bridge._as_agent.tool_calls import content_block, fields_of
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Usage
from acp_bridge._model.values import dig
from acp_bridge._session.history import result_of
from acp_bridge._util.json import encode
from acp_bridge.entries import PastTurn

_CHUNK = b'%b{"sessionUpdate":"%b","content":{"type":"text","text":%b}%b}}}\n'
_PROMPT, _ANSWER, _THOUGHT = b"user_message_chunk", b"agent_message_chunk", b"agent_thought_chunk"
_PRIORITIES = ("high", "medium", "low")
_STEP_STATUSES = ("pending", "in_progress", "completed")


class Updates:
    """Owns what the client has been told of one session's tool calls."""

    def __init__(self, client: Client, session_id: str) -> None:
        self._client = client
        self._head = (
            b'{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":%b,"update":'
            % encode(session_id)
        )
        self._calls: dict[str, dict[str, Any]] = {}
        """The fields that were last sent, by the provider's id of the call."""
        self._uses: Counter[str] = Counter()
        """How many calls have had each such id."""

    def send(self, name: str, /, **fields: Any) -> None:
        update = encode({"sessionUpdate": name, **fields})
        self._client.outbox.put(b"%b%b}}\n" % (self._head, update))

    def event(self, event: events.Event) -> None:
        """Those that are not named here have no form in the protocol."""
        match event:
            case events.Text() if not event.parent_id:
                self._chunk(_ANSWER, event.text, event.message_id)
            case events.Text() | events.Thought():  # A sub-agent's text is no part of the answer.
                self._chunk(_THOUGHT, event.text, event.message_id)
            case events.ToolCall():
                self.tool_call(event)
            case events.Plan():
                self.send("plan", entries=[_step(entry) for entry in event.entries])
            case events.ContextUsage():
                self.usage(Usage(context_used=event.used, context_size=event.size))
            case events.Attachment():
                self._attachment(event)
            case events.Notice():
                self.notice(event.severity, event.text, event.description)
            case events.TextDiscarded():
                # The protocol cannot take text back. The break keeps the next try apart from it.
                self.notice("warning", "The provider abandoned the message above.")
                self.say("\n\n")
            case events.ModelSubstituted():
                self.notice("warning", f"{event.model} answered in place of {event.chosen}.")
            case events.HistoryHandedOver():
                cut = ", without its beginning" if event.truncated else ""
                self.notice(
                    "info", f"The provider was given the conversation as a transcript{cut}."
                )

    def say(self, text: str) -> None:
        self._chunk(_ANSWER, text)

    def notice(self, severity: str, title: str, description: str | None = None) -> None:
        """A client without notices gets a thought, which it shows apart from the answer."""
        severity = severity if severity in ("warning", "error") else "info"
        if self._client.takes_notices:
            self.send("notice", severity=severity, title=title or severity, description=description)
        else:
            text = " ".join(filter(None, [title, description]))
            self._chunk(_THOUGHT, f"\n\n[{severity}] {text}\n\n")

    def tool_call(self, call: events.ToolCall) -> dict[str, Any]:
        """Announce the call, or send what has changed. Returns all its fields."""
        before = self._calls.get(call.id)
        if before is None:
            self._uses[call.id] += 1
        # A new process may begin its ids anew, and a client would change the earlier call.
        use = self._uses[call.id]
        call_id = call.id if use == 1 else f"{call.id}#{use}"
        self._calls[call.id] = fields = fields_of(call)
        if before is None:
            self.send("tool_call", toolCallId=call_id, **fields)
        elif fields != before:
            news = {name: value for name, value in fields.items() if value != before[name]}
            self.send("tool_call_update", toolCallId=call_id, **news)
        return {"toolCallId": call_id, **fields}

    def end_turn(self) -> None:
        """Only the calls that run on in the background can still change."""
        calls = self._calls.items()
        self._calls = {id_: fields for id_, fields in calls if fields["status"] not in FINISHED}

    def usage(self, usage: Usage) -> None:
        """The protocol has no way to give the cost without the context."""
        used, size = usage.context_used, usage.context_size
        if used is None or size is None or min(used, size) < 0:
            return
        is_priced = usage.cost is not None and usage.currency
        cost = {"cost": {"amount": usage.cost, "currency": usage.currency}} if is_priced else {}
        self.send("usage_update", used=used, size=size, **cost)

    def commands(self, commands: Sequence[events.Command]) -> None:
        self.send("available_commands_update", availableCommands=list(map(_command, commands)))

    def session_info(self, snapshot: Snapshot) -> None:
        self.send("session_info_update", **title_and_time(snapshot))

    def replay(self, turn: PastTurn) -> None:
        """The history does not keep where in the text each call came, so the calls go first."""
        for text in filter(None, [turn.prompt, *(f"\n\n{text}" for text in turn.steering)]):
            self._chunk(_PROMPT, text, f"{turn.id}-prompt")
        result = result_of(turn)
        for call in result.tool_calls if result else ():
            self.tool_call(call)
        self._calls = {}
        if result and result.text:
            self._chunk(_ANSWER, result.text, f"{turn.id}-answer")
        if turn.error:  # A notice is only for what is happening now.
            self._chunk(_THOUGHT, f"[error] {turn.error.message}")

    def _chunk(self, name: bytes, text: str, message_id: str | None = None) -> None:
        """Nearly all updates are chunks, and a template costs half as much as a nested dict."""
        named = b',"messageId":%b' % encode(message_id) if message_id else b""
        self._client.outbox.put(_CHUNK % (self._head, name, encode(text), named))

    def _attachment(self, event: events.Attachment) -> None:
        block = content_block(event.content)
        if block:
            self.send("agent_message_chunk", content=block)
        else:
            self.notice("warning", "The answer has a part that the protocol has no form for.")


def title_and_time(snapshot: Snapshot) -> dict[str, Any]:
    return {"title": snapshot.title or snapshot.name, "updatedAt": snapshot.updated_at.isoformat()}


def _step(entry: events.PlanEntry) -> dict[str, Any]:
    return {
        "content": entry.content,
        "priority": entry.priority if entry.priority in _PRIORITIES else "medium",
        "status": entry.status if entry.status in _STEP_STATUSES else "pending",
    }


def _command(command: events.Command) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": command.name, "description": command.description or ""}
    hint = dig(command.model_extra, "input", "hint")
    return fields | {"input": {"hint": hint}} if isinstance(hint, str) else fields
