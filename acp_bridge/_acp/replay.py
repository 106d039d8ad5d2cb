"""Whether a conversation that a provider replays ends where a transcript does. No I/O."""

from collections.abc import Sequence

from acp_bridge._model.types import Message
from acp_bridge._model.values import dig
from acp_bridge.events import Commands, ContextUsage, Event, Notice, Unknown


def is_history(event: Event) -> bool:
    """Whether a replay would be made of events like this one."""
    if isinstance(event, Unknown):
        return event.name.endswith("_chunk") or event.name == "other_session"
    return not isinstance(event, Notice | Commands | ContextUsage)


class Replay:
    def __init__(self) -> None:
        self._prompts: list[str] = []
        self._in_prompt = False

    def add(self, event: Event) -> None:
        is_prompt = isinstance(event, Unknown) and event.name == "user_message_chunk"
        if isinstance(event, Unknown) and is_prompt:
            if not self._in_prompt:
                self._prompts.append("")
            self._prompts[-1] += str(dig(event.data, "content", "text") or "")
        self._in_prompt = is_prompt

    def ends_with(self, transcript: Sequence[Message]) -> bool:
        """False when in doubt. The same words may have been sent again, so they are counted."""
        asked = [_squeezed(message.text) for message in transcript if message.role == "user"]
        replayed = [_squeezed(prompt) for prompt in self._prompts]
        if not (asked and replayed and replayed[-1].endswith(last := asked[-1]) and last):
            return False
        return sum(last in text for text in replayed) <= sum(last in text for text in asked)


def _squeezed(text: str) -> str:
    return "".join(text.split())  # a prompt's blocks are joined in more than one way
