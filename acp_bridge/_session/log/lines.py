"""Events to the log's lines and back, with the keys that we passed masked."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import ValidationError

from acp_bridge import entries, events
from acp_bridge._util.json import encode, encode_event
from acp_bridge._util.secrets import MASK, MESSAGE_GAP, TELLTALE, Secrets
from acp_bridge.entries import Entry
from acp_bridge.events import Event, Text, TextDiscarded, Thought, Unknown


def to_json(event: Event, secrets: Secrets) -> bytes:
    data = encode_event(event)
    return encode(secrets.mask_json(json.loads(data))) if secrets.are_in(data) else data


def to_line(turn_id: str | None, event: bytes) -> bytes:
    return b'{"turn_id":%b,"event":%b}' % (encode(turn_id), event)


def read_entry(line: bytes) -> Entry:
    fields = json.loads(line)
    return Entry(seq=fields["seq"], turn_id=fields["turn_id"], event=_event(fields["event"]))


def _event(fields: dict[str, Any]) -> Event:
    try:
        return _classes()[fields["kind"]].model_validate(fields, by_alias=False, by_name=True)
    except (KeyError, ValidationError):  # a later release wrote it
        return Unknown(name=fields["kind"], data=fields)


@cache
def _classes() -> dict[str, type[Event]]:
    named = [vars(module)[name] for module in (events, entries) for name in module.__all__]
    return {c.model_fields["kind"].default: c for c in named if issubclass(c, Event)}


class ChunkMasker:
    """Masks a key that arrives a few characters at a time, in the answer or in the thoughts.

    Other events may come between its pieces. They go ahead of the chunks that are held, since a
    question that waited behind them would never be answered.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._answer = _HeldChunks(secrets)
        self._others: dict[tuple[str, str | None], _HeldChunks] = defaultdict(
            lambda: _HeldChunks(secrets)
        )
        """The thoughts, and each sub-agent's text and thoughts, by their kind and parent."""

    def mask(self, events: Iterable[Event]) -> list[Event]:
        """The events that can be logged now."""
        ready: list[Event] = []
        for event in events:
            if isinstance(event, Text) and not event.parent_id:
                ready += self._answer.add(event)
            elif isinstance(event, Text | Thought):
                ready += self._others[event.kind, event.parent_id].add(event)
            elif isinstance(event, TextDiscarded):  # It must follow the text that it takes back.
                ready += [*self._answer.release(), event]
            else:
                ready.append(event)
        return ready

    def release(self) -> list[Text | Thought]:
        """The chunks that are still held when the turn ends."""
        return [c for held in (*self._others.values(), self._answer) for c in held.release()]


class _HeldChunks:
    """Chunks wait here while they end in the beginning of a key, and are joined if it completes."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held: list[Text | Thought] = []
        self._text = ""
        """What the agent wrote in them."""
        self._passed = ""
        """The end of the earlier text, which is too little of a key to be held."""

    def add(self, chunk: Text | Thought) -> list[Text | Thought]:
        """The chunks that need wait no longer."""
        self._held.append(chunk)
        is_our_gap = chunk.text == MESSAGE_GAP and not chunk.origin
        if not is_our_gap:
            self._text += chunk.text
        if self._secrets.may_follow(self._passed + self._text):
            return []
        return self.release()

    def release(self) -> list[Text | Thought]:
        chunks, self._held = self._held, []
        text = self._passed + "".join(chunk.text for chunk in chunks)
        masked = self._secrets.mask(text)
        if masked != text:
            unsent = masked[min(len(self._passed), masked.index(MASK)) :]
            first = chunks[0]
            chunks = [
                type(first)(text=unsent, message_id=first.message_id, parent_id=first.parent_id)
            ]
        self._passed = masked.removesuffix(MESSAGE_GAP)[1 - TELLTALE :]
        self._text = ""
        return chunks
