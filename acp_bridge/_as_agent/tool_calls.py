"""A `ToolCall` in ACP's fields. What a provider sent is passed on only where it fits the schema."""

import re
from typing import Any

from acp_bridge._acp.calls import FINISHED
from acp_bridge.events import ToolCall

_KINDS = ("read", "edit", "delete", "move", "search", "execute", "think", "fetch", "switch_mode")
_STATUSES = ("pending", "in_progress", *FINISHED)
# Each update replaces the content, so the whole of a growing output would be sent over and over.
_RUNNING_OUTPUT_CHARS = 4000


def fields_of(call: ToolCall) -> dict[str, Any]:
    """All but its id."""
    fields: dict[str, Any] = {
        "title": call.title or call.command or call.name or call.tool_kind,
        "kind": call.tool_kind if call.tool_kind in _KINDS else "other",
        "status": call.status if call.status in _STATUSES else "in_progress",
        "content": _content(call),
        "locations": [place for place in map(_location, call.locations) if place],
        "rawInput": call.raw_input,
        "rawOutput": call.raw_output,
    }
    if call.command is not None:
        # Providers spell these in their own ways, and the client is to need only one.
        given = call.raw_input if isinstance(call.raw_input, dict) else {}
        fields["rawInput"] = given | {"command": call.command}
        ending = {"output": call.output, "exit_code": call.exit_code}
        fields["rawOutput"] = ending if call.status in FINISHED else None
    return fields


def text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def content_block(block: Any) -> dict[str, Any] | None:
    """The same block with only the keys that it needs. None if it lacks one of those."""
    match block:
        case {"type": "text", "text": str(text)}:
            return text_block(text)
        case {"type": "image" | "audio" as kind, "data": str(data), "mimeType": str(media_type)}:
            return {"type": kind, "data": data, "mimeType": media_type}
        case {"type": "resource_link", "uri": str(uri)}:
            return {"type": "resource_link", "uri": uri, "name": str(block.get("name") or uri)}
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
            return {"type": "resource", "resource": {"uri": uri, "text": text}}
        case {"type": "resource", "resource": {"uri": str(uri), "blob": str(blob)}}:
            return {"type": "resource", "resource": {"uri": uri, "blob": blob}}
    return None


def _content(call: ToolCall) -> list[dict[str, Any]]:
    parts = [part for part in map(_content_part, call.content) if part]
    if call.output and (call.command is not None or not parts):
        output = call.output if call.status in FINISHED else call.output[-_RUNNING_OUTPUT_CHARS:]
        diffs = [part for part in parts if part["type"] == "diff"]
        return [*diffs, {"type": "content", "content": text_block(fenced(output))}]
    return parts


def _content_part(part: dict[str, Any]) -> dict[str, Any] | None:
    """A terminal is left out, since the client has no terminal of that id."""
    match part:
        case {"type": "diff", "path": str(path), "newText": str(new)}:
            old = part.get("oldText") if isinstance(part.get("oldText"), str) else None
            return {"type": "diff", "path": path, "oldText": old, "newText": new}
        case {"type": "content", "content": given}:
            block = content_block(given)
            return {"type": "content", "content": block} if block else None
    return None


def _location(place: dict[str, Any]) -> dict[str, Any] | None:
    path, line = place.get("path"), place.get("line")
    if not isinstance(path, str):
        return None
    is_line = type(line) is int and 0 <= line < 2**32
    return {"path": path, "line": line} if is_line else {"path": path}


def fenced(output: str) -> str:
    """Clients read text as Markdown. The fence is longer than any that the output has."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", output))])
    ending = "" if output.endswith("\n") else "\n"
    return f"{fence}\n{output}{ending}{fence}"
