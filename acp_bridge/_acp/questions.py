"""What an agent asks of us, read from the wire, and the wire form of each answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from acp_bridge._acp.updates import Tools
from acp_bridge._model.types import PermissionOption
from acp_bridge._model.values import dig, objects
from acp_bridge.events import ToolCall

Respond = Callable[[Any], None]


@dataclass(frozen=True)
class PermissionQuestion:
    tool_call: ToolCall
    options: tuple[PermissionOption, ...]
    respond: Respond

    def select(self, option: PermissionOption) -> None:
        self.respond({"outcome": {"outcome": "selected", "optionId": option.id}})

    def cancel(self) -> None:
        self.respond({"outcome": {"outcome": "cancelled"}})


@dataclass(frozen=True)
class FormQuestion:
    message: str
    schema: dict[str, Any] | None
    respond: Respond

    def accept(self, values: Mapping[str, Any]) -> None:
        self.respond({"action": "accept", "content": values})

    def decline(self) -> None:
        self.respond({"action": "decline"})

    def cancel(self) -> None:
        self.respond({"action": "cancel"})


Question = PermissionQuestion | FormQuestion


def read_question(method: str, params: Any, tools: Tools, respond: Respond) -> Question | None:
    """None for a method that we do not offer."""
    if method == "session/request_permission":
        asked = dig(params, "toolCall")
        options = tuple(
            PermissionOption(
                id=str(raw.get("optionId")), name=str(raw.get("name")), kind=str(raw.get("kind"))
            )
            for raw in objects(dig(params, "options"))
        )
        tool_call = tools.merge(asked if isinstance(asked, dict) else {})
        return PermissionQuestion(tool_call, options, respond)
    if method == "elicitation/create":
        schema = dig(params, "requestedSchema")
        message = str(dig(params, "message") or "")
        return FormQuestion(message, schema if isinstance(schema, dict) else None, respond)
    return None
