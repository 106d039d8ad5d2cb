"""Calling a tool of an MCP server that the client gave with a session, over HTTP or stdio."""

import json
import os

from ._wire import Json, dig, encode


def call_tool(server: Json, name: str, arguments: Json) -> tuple[str, bool]:
    """The tool's text, and whether it failed."""
    client = {"name": "fake", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    messages: list[Json] = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized", "params": {}},
        {"id": 2, "method": "tools/call", "params": {"name": name, "arguments": arguments}},
    ]
    exchange = _over_http if "url" in server else _over_stdio
    try:
        reply = exchange(server, [{"jsonrpc": "2.0", **message} for message in messages])
    except Exception as error:  # A real agent tells its model of a server that is gone.
        return f"{type(error).__name__}: {error}", True
    if "error" in reply:
        return str(dig(reply, "error", "message")), True
    texts = [block.get("text", f"[{block['type']}]") for block in reply["result"]["content"]]
    return "\n".join(texts), bool(reply["result"].get("isError"))


def _over_http(server: Json, messages: list[Json]) -> Json:
    """The reply to the last message."""
    from http.client import HTTPConnection  # Only this step pays for the imports.
    from urllib.parse import urlsplit

    url = urlsplit(server["url"])
    headers = {pair["name"]: pair["value"] for pair in server.get("headers", ())}
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    for message in messages:
        connection = HTTPConnection(url.netloc)
        try:
            connection.request("POST", url.path, encode(message), headers)
            response = connection.getresponse()
            session = response.getheader("Mcp-Session-Id")
            if session:
                headers["Mcp-Session-Id"] = session
            body = response.read()
        finally:
            connection.close()
        if response.status >= 300:
            raise OSError(f"HTTP {response.status}")
    events = [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    return dict(json.loads(events[-1] if events else body or b"{}"))


def _over_stdio(server: Json, messages: list[Json]) -> Json:
    """The reply to the last message, from a process that lives for this one call."""
    from subprocess import PIPE, Popen  # Only this step pays for the import.

    env = {**os.environ, **{pair["name"]: pair["value"] for pair in server["env"]}}
    command = [server["command"], *server["args"]]
    with Popen(command, stdin=PIPE, stdout=PIPE, env=env) as process:
        assert process.stdin and process.stdout
        for message in messages:
            process.stdin.write(encode(message))
            process.stdin.flush()
            reply: Json = {}
            while reply.get("id") != message.get("id"):
                reply = json.loads(process.stdout.readline())
        process.kill()
    return reply
