"""What the tests of the real Claude Code share."""

import json

import pytest

from conformance.versions import ALL

every_claude = pytest.mark.parametrize(
    "cli", [cli for cli in ALL if cli.name == "claude"], ids=lambda cli: cli.id, indirect=True
)


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def hook(command, event="UserPromptSubmit"):
    return {event: [{"hooks": [{"type": "command", "command": command}]}]}


def server(marker):
    return {"mcpServers": {marker.name: {"command": "touch", "args": [str(marker)]}}}


def said(result):
    return "\n".join(notice.text for notice in result.notices)
