"""What Qwen Code makes of a prompt's attachments."""

import re
from collections.abc import Sequence
from pathlib import Path

from acp_bridge._acp.agent import Agent
from acp_bridge._model.content import COMMON_IMAGES, PDF, Block
from acp_bridge._model.types import Launch
from acp_bridge._model.values import dig, objects
from acp_bridge._providers import folders
from acp_bridge._providers.dialect import Dialect, with_plain_path
from acp_bridge._providers.qwen.settings import SYSTEM_SETTINGS, home_directory
from acp_bridge._providers.setup import Setup

# 0.24.4 goes by a model's name, unless its settings state `modalities`. Where it thinks that the
# model cannot see an image, it sends a placeholder.
_SEES_IMAGES = re.compile(
    r"gemini-|gpt-|o\d|claude-|coder-model|qwen[\d.]*-(omni|vl-)|qwen3\.[5-8]-plus|qwen3\.6-35b"
    r"|qwen3\.8-(flash|max)|deepseek-.*vision|glm-[\d.]+v|glm-5\.3-flash|minimax-m3|kimi-k(3|2\.)"
    r"|doubao-(seed-|.*(vision|vl))"
)
_READS_PDFS = re.compile(r"gemini-|claude-|qwen[\d.]*-omni")
_OTHER_FAMILIES = re.compile(r"qwen|deepseek|glm-|minimax-|kimi-|doubao")


class QwenDialect(Dialect):
    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        model = (model or "").rpartition("|")[2].partition("(")[0]  # as in `a|b|MODEL(openai)`
        modalities = _stated_modalities(launch, model)
        if modalities is None:
            name = _plain(model)
            modalities = {"image": _SEES_IMAGES.match(name), "pdf": _READS_PDFS.match(name)}
        images = COMMON_IMAGES if dig(modalities, "image") else ()
        return (*images, PDF) if dig(modalities, "pdf") else images

    def reword(self, blocks: list[Block]) -> list[Block]:
        """It drops a link to a file that is missing, ignored or outside the folder."""
        reworded = []
        for block in map(with_plain_path, blocks):
            if block["type"] == "resource_link" and block["uri"].startswith("file://"):
                reworded.append({"type": "text", "text": f"\n[{block['uri']}]\n"})
            reworded.append(block)
        return reworded


def knows_modalities(model: str) -> bool:
    """Whether it can tell from this name what the model takes."""
    return any(names.match(_plain(model)) for names in (_SEES_IMAGES, _OTHER_FAMILIES))


def _plain(model: str) -> str:
    return model.lower().rpartition("/")[2]


def _stated_modalities(launch: Launch, model: str) -> object:
    users = folders.read_json(home_directory(launch.env) / "settings.json")
    ours = folders.read_json(Path(launch.env[SYSTEM_SETTINGS]))
    settings = folders.merged(users, ours)
    listed = settings.get("modelProviders")
    for entries in listed.values() if isinstance(listed, dict) else ():
        for entry in objects(entries):
            if entry.get("id") == model:
                return dig(entry, "generationConfig", "modalities")
    return dig(settings, "model", "generationConfig", "modalities")
