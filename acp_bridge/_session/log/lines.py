"""Events to the log's lines and back, with the keys that we passed masked."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import ValidationError

from acp_bridge import entries, events
from acp_bridge._util.json import encode, encode_event
from acp_bridge._util.secrets import MASK, TELLTALE, Secrets
from acp_bridge.entries import Entry
from acp_bridge.events import Event, Text, Thought, Unknown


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


class Chunks:
    """A key arrives a few characters at a time, and must be masked all the same.

    Chunks wait here while they end in the beginning of a key. They are joined only if it completes.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held: list[Text | Thought] = []
        self._passed = ""  # the end of the earlier text, too little of a key to be held

    def sift(self, events: Iterable[Event]) -> list[Event]:
        ready: list[Event] = []
        for event in events:
            if self._held and type(event) is not type(self._held[0]):
                ready += self.release()
            if not isinstance(event, Text | Thought):
                ready.append(event)
                continue
            self._held.append(event)
            if not self._secrets.may_follow(self._text()):
                ready += self.release()
        return ready

    def release(self) -> list[Text | Thought]:
        masked = self._secrets.mask(text := self._text())
        held, self._held = self._held, []
        if held and masked != text:
            new = masked[min(len(self._passed), masked.index(MASK)) :]
            held = [type(held[0])(text=new, message_id=held[0].message_id)]
        self._passed = masked[1 - TELLTALE :]
        return held

    def _text(self) -> str:
        return self._passed + "".join(chunk.text for chunk in self._held)
