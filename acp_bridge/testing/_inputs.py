"""The scenarios for what a caller gives the model: attachments and MCP servers."""

import base64
import os
import sys
from pathlib import Path

from anyio.to_thread import run_sync

from acp_bridge._model.content import PDF, Image, Part, Resource
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import McpServer
from acp_bridge.testing._features import check_tool_call
from acp_bridge.testing._trial import NoPass, Trial, check

_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAIAAAD8GO2jAAAAKElEQVR4nO3NsQ0AAAzCMP"
    "5/un0CNkuZ41wybXsHAAAAAAAAAAAAxR4yw/wuPL6QkAAAAABJRU5ErkJggg=="
)
_PDF = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\ntrailer<<>>\n%%EOF\n"
_BINARY = b"PK\x03\x04\x00\xff\xfe the heron's ledger"


def _as_bytes(name: str, media_type: str, data: bytes) -> tuple[Part, str]:
    resource = Resource(uri=f"file:///{name}", data=data, mime_type=media_type)
    return resource, base64.b64encode(data).decode()


# Each attachment, and what a request that holds it must contain.
_ATTACHMENTS: dict[str, tuple[Part, str]] = {
    "an image": (Image(data=base64.b64decode(_PNG), mime_type="image/png"), _PNG),
    "a text file": (
        Resource(uri="file:///zoo.csv", data=b"walruses,3", mime_type="text/csv"),
        "walruses,3",
    ),
    "a PDF": _as_bytes("zoo.pdf", PDF, _PDF),
    "a binary file": _as_bytes("zoo.zip", "application/zip", _BINARY),
}


async def attachments(trial: Trial) -> str:
    """Each reaches the model, or is refused before its prompt is sent."""
    arrived, refused = [], []
    async with trial.session() as session:
        for name, (attachment, sign) in _ATTACHMENTS.items():
            before = len(await trial.seen())
            try:
                await session.prompt([f"Here is {name}.", attachment])
            except BridgeError as error:
                if error.kind != "unsupported" or error.prompt_sent:
                    raise
                check(len(await trial.seen()) == before, f"{name} was refused, and yet sent")
                refused.append(name)
                continue
            requests = (await trial.seen())[before:]
            check(any(sign in seen.text for seen in requests), f"{name} did not reach the model")
            arrived.append(name)
        await trial.turn(session, "Go on.")
    if not arrived:
        raise NoPass("not offered", "it takes no attachments")
    detail = f"reached the model: {', '.join(arrived)}"
    return f"{detail}; refused beforehand: {', '.join(refused)}" if refused else detail


async def mcp_server(trial: Trial) -> str:
    script = Path(__file__).with_name("_mcp_server_main.py")
    server = McpServer(
        name="zoo",
        command=await run_sync(os.path.realpath, sys.executable),
        args=["-I", str(script), "spotted"],
        env={"ANIMAL": "walrus"},
    )
    trial.change_provider(mcp_servers=[server])
    await check_tool_call(trial, "zoo", "name_animal", {}, gives="spotted-walrus")
    return "a stdio server was started, and its tool's result reached the model"
