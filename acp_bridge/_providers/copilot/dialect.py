"""What Copilot CLI makes of a prompt's attachments."""

from collections.abc import Sequence

from acp_bridge._acp.agent import Agent
from acp_bridge._model.content import COMMON_IMAGES, Block
from acp_bridge._model.types import Launch
from acp_bridge._providers.dialect import Dialect
from acp_bridge._providers.setup import Setup


class CopilotDialect(Dialect):
    """1.0.102 shows the model an image. Of any other file it gives only a temporary path."""

    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        return COMMON_IMAGES

    def reword(self, blocks: list[Block]) -> list[Block]:
        return [_inline(block) if block["type"] == "resource" else block for block in blocks]


def _inline(block: Block) -> Block:
    uri, text = block["resource"]["uri"], block["resource"]["text"]
    return {"type": "text", "text": f'<attachment uri="{uri}">\n{text}\n</attachment>'}
