"""What Gemini CLI makes of a prompt."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from acp_bridge._acp.agent import Agent
from acp_bridge._model.content import COMMON_IMAGES, PDF, Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch
from acp_bridge._providers.dialect import ESCAPE, Dialect, with_plain_path
from acp_bridge._providers.setup import Setup

_COMMANDS: dict[str, CommandKind] = {
    "about": "local",
    "extensions": "local",
    "extensions disable": "forbidden",
    "extensions enable": "forbidden",
    "extensions install": "forbidden",
    "extensions link": "forbidden",
    "extensions uninstall": "forbidden",
    "help": "local",
    "init": "writes",
    "memory": "local",
    "restore": "writes",
    "restore list": "local",
}
_SPACE = re.compile(r"[\s\ufeff]+")  # as JavaScript has it
# It reads a command after the first two, and a load drops the prompts that begin with the others.
_SIGNS = ("$", "/", "?", "<session_context>", "<hook_context>")


class GeminiDialect(Dialect):
    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        leading = takewhile(lambda block: block["type"] == "text", blocks)
        text = _trimmed("".join(block["text"] for block in leading))
        if not text.startswith(("/", "$")):
            return "none"
        name, *rest = _SPACE.split(_trimmed(text[1:]), maxsplit=2)
        unknown: CommandKind = "writes" if name in listed else "none"  # a later version's
        return _COMMANDS.get(" ".join([name, *rest[:1]])) or _COMMANDS.get(name, unknown)

    def as_text(self, blocks: Sequence[Block]) -> list[Block]:
        result = list(blocks)
        for place, block in enumerate(blocks):
            text = _trimmed(block["text"]) if block["type"] == "text" else ""
            if text:
                if text.startswith(_SIGNS):
                    result[place] = block | {"text": ESCAPE + block["text"]}
                break  # only the start of the whole prompt counts
        return result

    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        # It sends any bytes on. Its API takes only these.
        return (*COMMON_IMAGES, "image/heic", "image/heif", PDF, "audio/*", "video/*")

    def reword(self, blocks: list[Block]) -> list[Block]:
        blocks = [with_plain_path(block) for block in blocks]
        if all(block["type"] in ("text", "image") for block in blocks):
            return blocks
        # Beside a resource it drops images, unless they are resources too.
        return [
            _as_resource(block, f"image:{place}") if block["type"] == "image" else block
            for place, block in enumerate(blocks, 1)
        ]


def _trimmed(text: str) -> str:
    space = _SPACE.match(text)
    return text[space.end() :] if space else text


def _as_resource(image: Block, uri: str) -> Block:
    resource = {"uri": uri, "blob": image["data"], "mimeType": image["mimeType"]}
    return {"type": "resource", "resource": resource}
