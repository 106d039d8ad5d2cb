"""The blocking API: `Bridge`, `Session` and `Turn`, without `await`.

They have the names, parameters and rules of the async ones. Everything else, such as `Provider` and
`BridgeError`, comes from `acp_bridge`.
"""

from acp_bridge.sync._api import Bridge, Session, Turn

__all__ = ["Bridge", "Session", "Turn"]
