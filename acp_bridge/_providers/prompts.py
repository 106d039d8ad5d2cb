"""The prompts in a request to a model, for agents that mark its purpose in no other way."""

from typing import Any

from acp_bridge._model.values import objects


def system_prompt(body: dict[str, Any]) -> str:
    """Wherever the API keeps it."""
    in_messages = [m for m in _messages(body) if m.get("role") in ("system", "developer")]
    parts = [body.get("system"), body.get("instructions"), *(m.get("content") for m in in_messages)]
    return "".join(map(_text, parts))


def last_prompt(body: dict[str, Any]) -> str:
    """The text of the last message, if that is the user's and not a tool's."""
    last = _messages(body)[-1:]
    return _text(last[0].get("content")) if last and last[0].get("role") == "user" else ""


def _messages(body: dict[str, Any]) -> list[dict[str, Any]]:
    return list(objects(body.get("messages") or body.get("input")))


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", "")) for part in objects(content))
