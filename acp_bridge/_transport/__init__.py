"""Child processes and JSON-RPC over their pipes. Nothing here knows of ACP."""
