"""What a session's caller has granted, where the agent's own memory of that is not enough."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from acp_bridge._model.types import PermissionOption, PermissionRequest
from acp_bridge._model.values import dig
from acp_bridge._providers.setup import TOOL_SERVER
from acp_bridge.events import ToolCall


class _ToolGrant(NamedTuple):
    call: ToolCall
    is_standing: bool


class Grants:
    """Those that were given under one policy. The next policy starts with none."""

    def __init__(self) -> None:
        self._standing: dict[tuple[str, str], ToolCall] = {}
        self._for_tools: list[_ToolGrant] = []

    @property
    def has_standing(self) -> bool:
        """Whether any question was answered with `allow_always`."""
        return bool(self._standing)

    @property
    def standing_commands(self) -> list[str]:
        commands = (dig(call.raw_input, "command") for call in self._standing.values())
        return [command for command in commands if isinstance(command, str)]

    def note(self, request: PermissionRequest, option: PermissionOption) -> None:
        call, is_standing = request.tool_call, option.kind == "allow_always"
        if is_standing:
            self._standing[_what_it_does(call), option.id] = call
        # The model chooses a command's title, and so could make one pass for a host tool.
        if request.is_host_tool or (call.tool_kind == "other" and TOOL_SERVER in _label(call)):
            self._for_tools.append(_ToolGrant(call, is_standing))

    def given_before(self, request: PermissionRequest) -> PermissionOption | None:
        """The standing grant for this very call, which a new process no longer knows of."""
        what = _what_it_does(request.tool_call)
        return next((o for o in request.options if (what, o.id) in self._standing), None)

    def use_for_tool(self, name: str, arguments: Mapping[str, Any], names: Collection[str]) -> bool:
        """Whether this call of a host tool, one of `names`, was granted. That uses the grant up."""
        for grant in self._for_tools:
            if _tool_named(grant.call, names) != name:
                continue
            if grant.is_standing:
                return True
            shown = grant.call.raw_input  # Some agents do not show the arguments.
            if not shown or arguments in (shown, dig(shown, "arguments")):
                self._for_tools.remove(grant)
                return True
        return False

    def end_turn(self) -> None:
        self._for_tools = [grant for grant in self._for_tools if grant.is_standing]


def _what_it_does(call: ToolCall) -> str:
    """The model words a command's title and description anew each time, so those do not count."""
    command = dig(call.raw_input, "command")
    if call.tool_kind == "execute" and command:
        return json.dumps([command, dig(call.raw_input, "cwd")])
    facts = [call.tool_kind, call.title, call.raw_input, call.locations, call.content]
    return json.dumps(facts, sort_keys=True)


def _label(call: ToolCall) -> str:
    return f"{call.name or ''} {call.id} {call.title} {json.dumps(call.meta)}"


def _tool_named(call: ToolCall, names: Collection[str]) -> str | None:
    """Each agent decorates a tool's name in its own way, and some add its arguments after it."""
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    found = re.search(rf"(?<![a-zA-Z0-9])({longest_first})(?![a-zA-Z0-9])", _label(call))
    return found[1] if found else None
