"""The same API for threads: the same names and parameters, without `await`."""

from acp_bridge.sync._api import Bridge, Session, Turn

__all__ = ["Bridge", "Session", "Turn"]
