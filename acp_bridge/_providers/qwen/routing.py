"""Which model an id means to Qwen Code, and where its requests go."""

import re

from acp_bridge._providers.routing import Routing


class QwenRouting(Routing):
    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        listed = re.fullmatch(r"\$runtime\|openai\|(.+)\(openai\)", model)  # as named at launch
        return listed[1] if listed else model, {}
