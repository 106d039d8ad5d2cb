"""Finding, before a start, the stdio MCP servers that an agent would fail to run in silence."""

import os
import shutil

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Launch


def check_commands(provider: Provider, launch: Launch) -> list[str]:
    """Raises for a server that is needed, and gives a notice for an optional one. It blocks."""
    notices = []
    for server in provider.mcp_servers:
        command = server.command
        # A relative path depends on the session's directory, which a spare does not know.
        if not command or (os.sep in command and not os.path.isabs(command)):
            continue
        if shutil.which(command, path=server.env.get("PATH", launch.env.get("PATH"))):
            continue
        problem = f"The command of the MCP server {quote(server.name)} was not found"
        if not server.optional:
            message = f"{problem}. Install it, give its full path, or make the server optional."
            raise BridgeError("unsupported", message)
        notices.append(f"{problem}, so {provider.name} runs without it.")
    return notices
