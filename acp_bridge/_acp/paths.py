"""The paths that a tool call names. Agents give only some of them as its `locations`."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from acp_bridge.events import ToolCall

_PATH_KEY = re.compile(r"(?i)\w*(paths?|dir|director(y|ies))|files?|filename|cwd|uri")
_PATTERN_KEY = re.compile(r"(?i)glob|include|(include_?|file_?)?pattern")
_WILDCARD = re.compile(r"[*?\[{]")


def paths_named(call: ToolCall) -> Iterator[str]:
    """As the agent spelled them. It looks at the file system, so call it in a thread."""
    given = call.raw_input if isinstance(call.raw_input, dict) else {}
    for part in (*call.locations, *call.content):
        yield from _texts(part.get("path"))
    for key, value in given.items():
        if _PATH_KEY.fullmatch(key):
            yield from _texts(value)
        elif _PATTERN_KEY.fullmatch(key):
            yield from filter(_leads_somewhere, map(_before_wildcard, _texts(value)))


def _texts(value: Any) -> Iterator[str]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            yield unquote(urlsplit(item).path) if item.startswith("file:///") else item


def _before_wildcard(pattern: str) -> str:
    return _WILDCARD.split(pattern)[0]


def _leads_somewhere(start: str) -> bool:
    """A pattern may be a glob, or else text to search for, such as `/api/users`."""
    if not start.startswith("/"):
        return start.startswith(("../", "~/"))
    return os.path.exists("/" + start.split("/")[1])
