"""Which model an id means to Qwen Code, and where its requests go."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._providers import folders
from acp_bridge._providers.prompts import last_prompt, system_prompt
from acp_bridge._providers.qwen.settings import SYSTEM_SETTINGS, URL, home_directory
from acp_bridge._providers.routing import Route, Routing, objection_to_dotenv
from acp_bridge._providers.setup import Setup

_COMPACTING = "You are the component that summarizes a conversation"
_SUB_AGENTS_RULE = "You operate in non-interactive mode: do not ask the user questions"
_DASHSCOPE = re.compile(
    r"https?://[^/]*(dashscope(-\w+)?\.aliyuncs|\.maas\.aliyuncs|\.alicloudapi"
    r"|\.alibaba-inc|\.aliyun-inc)\.com(:\d+)?(/|$)",
    re.IGNORECASE,
)
_DASHSCOPE_PROXY = "DASHSCOPE_PROXY_BASE_URL"  # It treats that address as DashScope's own.


class QwenRouting(Routing):
    adapts_to = (
        r"//[^/]*\b(api\.openai\.com|anthropic\.com|openrouter\.ai|deepseek\.com|z\.ai|bigmodel\.cn"
        r"|xiaomimimo\.com|modelscope\.cn|minimaxi?\.(io|com)|(mistral|cerebras|fireworks)\.ai)\b"
    )

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        listed = re.fullmatch(r"\$runtime\|openai\|(.+)\(openai\)", model)  # as named at launch
        return listed[1] if listed else model, {}

    def route(self, launch: Launch, setup: Setup) -> Route:
        return replace(super().route(launch, setup), objection=_objection(launch, setup))

    def redirect(self, launch: Launch, setup: Setup, url: str) -> Launch:
        address = launch.env.get(URL, "")
        is_proxy = address.rstrip("/") == launch.env.get(_DASHSCOPE_PROXY, "").rstrip("/")
        if is_proxy or _DASHSCOPE.match(address):
            launch = replace(launch, env={**launch.env, _DASHSCOPE_PROXY: url})
        return super().redirect(launch, setup, url)

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        # 0.24 sends no header that tells. A forked sub-agent has its parent's system prompt.
        system = system_prompt(body)
        if system.startswith(_COMPACTING) or last_prompt(body).startswith(_COMPACTING):
            return "compaction"
        return "subagent" if _SUB_AGENTS_RULE in system else super().role(path, headers, body)


def _objection(launch: Launch, setup: Setup) -> str:
    homes = [home_directory(launch.env)]
    if not setup.folder.kept_out:
        homes.append(Path(launch.cwd, ".qwen"))
    for file in (Path(launch.env[SYSTEM_SETTINGS]), *(home / "settings.json" for home in homes)):
        settings = folders.read_json(file)
        if folders.has_content(settings.get("modelProviders")):
            return "its settings list models, which go to addresses of their own"
        if settings.get("proxy"):
            return "its settings name a proxy"
    return objection_to_dotenv(*(home / ".env" for home in homes))
