"""Which model an id means to Qwen Code, and where its requests go."""

import re
from collections.abc import Mapping
from typing import Any

from acp_bridge._model.usage import Role
from acp_bridge._providers.prompts import last_prompt, system_prompt
from acp_bridge._providers.routing import Routing

_COMPACTING = "You are the component that summarizes a conversation"
_SUB_AGENTS_RULE = "You operate in non-interactive mode: do not ask the user questions"


class QwenRouting(Routing):
    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        listed = re.fullmatch(r"\$runtime\|openai\|(.+)\(openai\)", model)  # as named at launch
        return listed[1] if listed else model, {}

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        # 0.24 sends no header that tells. A forked sub-agent has its parent's system prompt.
        system = system_prompt(body)
        if system.startswith(_COMPACTING) or last_prompt(body).startswith(_COMPACTING):
            return "compaction"
        return "subagent" if _SUB_AGENTS_RULE in system else super().role(path, headers, body)
