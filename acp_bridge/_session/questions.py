"""Answering what a provider asks: leave for a tool call, or a form to fill in."""

import json
from dataclasses import dataclass
from typing import Any

from acp_bridge._errors import BridgeError, quote
from acp_bridge._session.jobs import settled
from acp_bridge._types import (
    Elicitation,
    ElicitationCallback,
    PermissionOption,
    PermissionRequest,
    Permissions,
)
from acp_bridge._values import dig, objects
from acp_bridge.events import ToolCall

_READING = ("read", "search", "think")
NO_PERMISSION_ANSWER = {"outcome": {"outcome": "cancelled"}}
NO_FORM_ANSWER = {"action": "cancel"}


@dataclass
class Answerer:
    session_id: str
    permissions: Permissions = "read"
    on_elicitation: ElicitationCallback | None = None

    async def permission(self, tool_call: ToolCall, params: Any) -> tuple[Any, bool]:
        """The reply, and whether it grants the call. Options are told apart by kind alone."""
        options = tuple(
            PermissionOption(
                id=str(raw.get("optionId")), name=str(raw.get("name")), kind=str(raw.get("kind"))
            )
            for raw in objects(dig(params, "options"))
        )
        verdict: object
        if callable(self.permissions):
            request = PermissionRequest(
                session_id=self.session_id, tool_call=tool_call, options=options
            )
            verdict = await settled(self.permissions(request))
        else:
            reads = self.permissions == "read" and tool_call.tool_kind in _READING
            verdict = reads or self.permissions == "all"
        if (option := self._pick(options, verdict)) is None:
            return NO_PERMISSION_ANSWER, False
        reply = {"outcome": {"outcome": "selected", "optionId": option.id}}
        return reply, option.kind.startswith("allow")

    def _pick(
        self, options: tuple[PermissionOption, ...], verdict: object
    ) -> PermissionOption | None:
        if isinstance(verdict, bool):
            # A standing grant would let later calls past the policy.
            grants = ["allow_once", *["allow_always"] * (self.permissions == "all")]
            kinds = [*grants * verdict, "reject_once", "reject_always"]
            return next((o for kind in kinds for o in options if o.kind == kind), None)
        named = [o for o in options if o.id == verdict] + [o for o in options if o.kind == verdict]
        if not named:
            raise BridgeError(
                "invalid_argument",
                f"The permission callback answered {quote(verdict)}. Return True, False, or "
                f"one of: {', '.join(quote(option.id) for option in options)}.",
            )
        return named[0]

    async def form(self, params: Any) -> Any:
        schema = dig(params, "requestedSchema")
        if not self.on_elicitation or not isinstance(schema, dict):
            return {"action": "decline"}
        message = str(dig(params, "message") or "")
        request = Elicitation(session_id=self.session_id, message=message, requested_schema=schema)
        if (values := await settled(self.on_elicitation(request))) is None:
            return {"action": "decline"}
        try:
            content = json.loads(json.dumps({**values}, allow_nan=False))
        except (TypeError, ValueError):
            message = "on_elicitation must return a dict of JSON values, or None to decline."
            raise BridgeError("invalid_argument", message) from None
        return {"action": "accept", "content": content}
