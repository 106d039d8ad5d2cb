"""Run Claude Code, Codex and Gemini CLI over ACP, on the model and options you chose."""

from acp_bridge import events
from acp_bridge._bridge import Bridge
from acp_bridge._content import Image, Resource
from acp_bridge._errors import BridgeError
from acp_bridge._providers.provider import McpServer, Provider
from acp_bridge._session.session import Session
from acp_bridge._session.turn import Turn
from acp_bridge._store.record import Snapshot
from acp_bridge._types import (
    Change,
    Choice,
    Elicitation,
    Launch,
    Limits,
    Message,
    ModelUse,
    Offered,
    Option,
    PermissionOption,
    PermissionRequest,
    Result,
    Timeouts,
    Usage,
)
from acp_bridge._version import __version__

__all__ = [
    "Bridge",
    "BridgeError",
    "Change",
    "Choice",
    "Elicitation",
    "Image",
    "Launch",
    "Limits",
    "McpServer",
    "Message",
    "ModelUse",
    "Offered",
    "Option",
    "PermissionOption",
    "PermissionRequest",
    "Provider",
    "Resource",
    "Result",
    "Session",
    "Snapshot",
    "Timeouts",
    "Turn",
    "Usage",
    "__version__",
    "events",
]
