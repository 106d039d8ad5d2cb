"""Test an agent, or your own code, with no account."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from acp_bridge.testing._rig import Rig, rig

__all__ = ["Rig", "rig"]


def __getattr__(name: str) -> object:
    # pytest imports this package for the plugin on every run, wanted or not.
    if name in __all__:
        from acp_bridge.testing import _rig

        return getattr(_rig, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
