"""What Kimi Code makes of a prompt's attachments."""

from collections.abc import Sequence

from acp_bridge._acp.agent import Agent
from acp_bridge._model.content import COMMON_IMAGES
from acp_bridge._model.types import Launch
from acp_bridge._providers.dialect import Dialect
from acp_bridge._providers.setup import Setup


class KimiDialect(Dialect):
    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        return COMMON_IMAGES  # 2.1.0 drops all other bytes.
