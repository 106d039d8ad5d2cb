"""The observer that reads an agent's output as its `Traits` say."""

from collections.abc import Sequence
from typing import Any

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind, declared
from acp_bridge._model.values import dig
from acp_bridge._providers.quirks import Ask, Observer, Sifted
from acp_bridge.events import Attachment, Event, Notice, Text, ToolCall

READ_HERE = ("token_counts", "error_prefix", "notice_prefixes", "empty_turn_fails")
"""The traits that no other observer honours."""

SAID_NOTHING = "It ended the turn with nothing, and did not say why."

Counts = dict[str, int]


class TraitObserver(Observer):
    _traits = declared()  # between turns, text is left as it is
    _prefixes: tuple[str, ...] = ()
    _held: Text | None = None
    """What reads like a failure, until the turn shows whether it is one."""
    _answered = False
    _used_tools = False
    _counts: Counts | None = None
    total: Counts | None = None
    """The lasting observer's: the running total as last stated."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        traits = self._traits = self.lasting.setup.traits
        self._prefixes = (*traits.notice_prefixes, *filter(None, [traits.error_prefix]))

    def sift(self, event: Event) -> Sifted:
        if type(event) is Text:
            if not event.text:
                return event
            if event.text.startswith(self._prefixes):
                return self._read_remark(event)
        elif type(event) is ToolCall:
            self._used_tools = True
        elif type(event) is not Attachment:
            return event
        self._answered = True
        if (held := self._held) is None:
            return event
        self._held = None
        return [held, event]

    def _read_remark(self, piece: Text) -> Sifted:
        for prefix in self._traits.notice_prefixes:
            if piece.text.startswith(prefix):
                return Notice(text=piece.text.removeprefix(prefix).strip())
        earlier, self._held = self._held, piece
        return earlier

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        self._counts = self._share(_counts_in(reply))
        if dig(reply, "stopReason") != "end_turn":
            return [self._held] if self._held else None
        if self._held:
            if not self._answered and self._counts and self._counts.get("outputTokens"):
                return [self._held]  # the model wrote something, and this is all that there is
            self.error = {"message": self._held.text.removeprefix(self._traits.error_prefix or "")}
        elif self._traits.empty_turn_fails and not self._answered and self.command == "none":
            self.error = {"message": SAID_NOTHING}
        return None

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
