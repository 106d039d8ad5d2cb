"""The JSON-RPC face of a `Bridge`. It translates and keeps order; the rules are in `Session`."""

from acp_bridge._server.stdio import serve

__all__ = ["serve"]
