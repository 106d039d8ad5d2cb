"""Run Claude Code, Codex and other ACP agents on the model and options you chose.

Start with `Bridge`, which makes each `Session`. `acp_bridge.sync` has the same API without `await`.
A turn's events are in `acp_bridge.events`, and what a session keeps of its turns is in
`acp_bridge.entries`. `__version__` is the release, as a string.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from acp_bridge import entries, events
    from acp_bridge._api.bridge import Bridge
    from acp_bridge._api.session import Session
    from acp_bridge._api.turn import Turn
    from acp_bridge._model.budget import Budget
    from acp_bridge._model.content import Image, Resource
    from acp_bridge._model.errors import BridgeError
    from acp_bridge._model.provider import McpServer, Provider, Sandbox
    from acp_bridge._model.snapshot import Snapshot
    from acp_bridge._model.traits import Traits
    from acp_bridge._model.types import (
        AgentInfo,
        Change,
        Choice,
        Confinement,
        Elicitation,
        FileChange,
        Launch,
        Limits,
        Message,
        ModelUse,
        Offered,
        Option,
        PermissionOption,
        PermissionRequest,
        ProviderSession,
        Result,
        Timeouts,
        Usage,
    )
    from acp_bridge._version import __version__

__all__ = [
    "AgentInfo",
    "Bridge",
    "BridgeError",
    "Budget",
    "Change",
    "Choice",
    "Confinement",
    "Elicitation",
    "FileChange",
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
    "ProviderSession",
    "Resource",
    "Result",
    "Sandbox",
    "Session",
    "Snapshot",
    "Timeouts",
    "Traits",
    "Turn",
    "Usage",
    "__version__",
    "entries",
    "events",
]

# pytest imports this package for the plugin on every run, so each name is loaded on first use.
# Those that are not listed here come from `_model.types`.
_MODULES = {
    "Bridge": "_api.bridge",
    "BridgeError": "_model.errors",
    "Budget": "_model.budget",
    "Image": "_model.content",
    "McpServer": "_model.provider",
    "Provider": "_model.provider",
    "Resource": "_model.content",
    "Sandbox": "_model.provider",
    "Session": "_api.session",
    "Snapshot": "_model.snapshot",
    "Traits": "_model.traits",
    "Turn": "_api.turn",
    "__version__": "_version",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in ("entries", "events"):
            return import_module(f"{__name__}.{name}")
        module = import_module(f"{__name__}.{_MODULES.get(name, '_model.types')}")
        return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
