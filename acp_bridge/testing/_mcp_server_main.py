"""A stdio MCP server with one tool. It is run by its path, with the standard library alone."""

import json
import os
import sys
from typing import Any

_TOOL = {
    "name": "name_animal",
    "description": "Name the animal of the day.",
    "inputSchema": {"type": "object", "properties": {}},
}


def _reply(method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "zoo", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        return {"result": {"tools": [_TOOL]}}
    if method == "tools/call":
        # The answer shows that the server was given both its argument and its variable.
        text = f"{sys.argv[1]}-{os.environ.get('ANIMAL')}"
        return {"result": {"content": [{"type": "text", "text": text}]}}
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": -32601, "message": "Method not found"}}


def main() -> None:
    for line in sys.stdin:
        message = json.loads(line)
        if "id" in message and "method" in message:
            reply = _reply(message["method"], message.get("params") or {})
            sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}) + "\n")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
