"""What OpenCode makes of a prompt's attachments."""

from collections.abc import Sequence

from acp_bridge._acp.agent import Agent
from acp_bridge._model.content import COMMON_IMAGES, PDF, Block
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig
from acp_bridge._providers import folders
from acp_bridge._providers.dialect import Dialect
from acp_bridge._providers.opencode.catalogue import read_catalogue
from acp_bridge._providers.opencode.settings import CONFIG
from acp_bridge._providers.setup import Setup


class OpenCodeDialect(Dialect):
    """After a file of a type that it does not know, 1.19.5 fails every prompt of the session."""

    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        vendor, _, name = (model or "").partition("/")
        ours = folders.parse_json(launch.env.get(CONFIG, ""), CONFIG)
        entry = dig(folders.merged(setup.folder.findings.settings, ours), "provider", vendor)
        inputs = dig(entry, "models", name, "modalities", "input")
        if not isinstance(inputs, list):
            listed_as = str(dig(entry, "models", name, "id") or name)
            listed = dig(read_catalogue(launch.env, setup), vendor, "models", listed_as)
            inputs = dig(listed, "modalities", "input")
        if not isinstance(inputs, list):
            # A vendor that the user has defined takes only text. Of the others nothing is known.
            inputs = [] if dig(entry, "npm") else ["image", "pdf"]
        images = COMMON_IMAGES if "image" in inputs else ()
        return (*images, PDF) if "pdf" in inputs else images

    def reword(self, blocks: list[Block]) -> list[Block]:
        return [_untyped(block) if block["type"] == "resource_link" else block for block in blocks]


def _untyped(link: Block) -> Block:
    """It gives a link with no type to its tool for reading, which goes by the content."""
    return {key: value for key, value in link.items() if key != "mimeType"}
