"""Calling a tool of an MCP server that the client gave with a session. HTTP only."""

import json

from ._wire import Json, dig, encode


def call_tool(server: Json, name: str, arguments: Json) -> tuple[str, bool]:
    """The tool's text, and whether it failed."""
    from http.client import HTTPConnection  # Only this step pays for the imports.
    from urllib.parse import urlsplit

    url = urlsplit(server["url"])
    headers = {pair["name"]: pair["value"] for pair in server.get("headers", ())}
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    def post(method: str, params: Json, **identity: int) -> Json:
        connection = HTTPConnection(url.netloc)
        try:
            message = {"jsonrpc": "2.0", **identity, "method": method, "params": params}
            connection.request("POST", url.path, encode(message), headers)
            response = connection.getresponse()
            if session := response.getheader("Mcp-Session-Id"):
                headers["Mcp-Session-Id"] = session
            body = response.read()
        finally:
            connection.close()
        if response.status >= 300:
            raise OSError(f"HTTP {response.status}")
        events = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
        return dict(json.loads(events[-1] if events else body or b"{}"))

    client = {"name": "fake", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    try:
        post("initialize", hello, id=1)
        post("notifications/initialized", {})
        reply = post("tools/call", {"name": name, "arguments": arguments}, id=2)
    except Exception as error:  # A real agent tells its model of a server that is gone.
        return f"{type(error).__name__}: {error}", True
    if "error" in reply:
        return str(dig(reply, "error", "message")), True
    texts = [block.get("text", f"[{block['type']}]") for block in reply["result"]["content"]]
    return "\n".join(texts), bool(reply["result"].get("isError"))
