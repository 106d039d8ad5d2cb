"""Test a provider, or your own code, with no account."""

from acp_bridge.testing._rig import Rig, rig

__all__ = ["Rig", "rig"]
