"""The token counts that an agent states."""

from typing import Any, Literal

from acp_bridge._model.usage import Usage, counted
from acp_bridge._model.values import dig
from acp_bridge.events import Event

_PARTS = {
    "input_tokens": "inputTokens",
    "cached_read_tokens": "cachedReadTokens",
    "cached_write_tokens": "cachedWriteTokens",
    "output_tokens": "outputTokens",
    "thought_tokens": "thoughtTokens",
}


class UsedBetweenTurns(Event):
    """An observer's word that the agent has used this for no prompt. No caller sees it."""

    kind: Literal["used_between_turns"] = "used_between_turns"
    usage: Usage


def read_usage(stated: Any) -> Usage:
    """From ACP's `usage`, which does not say whether its parts overlap. Its total shows that."""
    parts = {
        name: count
        for name, key in _PARTS.items()
        if type(count := dig(stated, key)) is int and count >= 0
    }
    if type(total := dig(stated, "totalTokens")) is not int or total < 0:
        return counted(**parts)
    cached = parts.get("cached_read_tokens", 0) + parts.get("cached_write_tokens", 0)
    thoughts = parts.get("thought_tokens", 0)
    for in_input, in_output in ((0, 0), (cached, 0), (0, thoughts), (cached, thoughts)):
        overlaps = {"input_tokens": in_input, "output_tokens": in_output}
        apart = {name: count - overlaps.get(name, 0) for name, count in parts.items()}
        if sum(apart.values()) == total and min(apart.values(), default=0) >= 0:
            parts = apart
            break
    # A greater total has tokens in it that the agent does not itemise.
    return Usage.model_validate(parts | {"total_tokens": max(total, sum(parts.values()))})
