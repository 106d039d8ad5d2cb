"""Which model an id means to codex, and codex behind the gateway."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._model.values import dig
from acp_bridge._providers.codex.config import (
    API_URL,
    OUR_PROVIDER,
    codex_home,
    effective_config,
    given_config,
    table,
)
from acp_bridge._providers.folders import merged
from acp_bridge._providers.logins import passing_login
from acp_bridge._providers.routing import Route, Routing, cannot_front, objection_to_dotenv
from acp_bridge._providers.setup import Setup

_EFFORT = "none|minimal|low|medium|high|xhigh|max|ultra|persistent"
_WITH_EFFORT = re.compile(rf"(.+?)(?:/({_EFFORT})|\[({_EFFORT})\])")
_CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_SUBAGENTS: Mapping[str, Role] = {
    "compact": "compaction",
    "guardian": "side",  # it judges requests for permission
    "memory_consolidation": "side",
}


class CodexRouting(Routing):
    guesses_role = False
    adapts_to = r"\.azure\.|azure-api\.|azurefd\.|windows\.net/openai"

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        # Left whole, `gpt-5.5/high` reaches the API as the model's name.
        parts = _WITH_EFFORT.fullmatch(model)
        if parts:
            return parts[1], {"effort": parts[2] or parts[3]}
        return model, {}

    def route(self, launch: Launch, setup: Setup) -> Route:
        settings = effective_config(launch.env)
        name = str(settings.get("model_provider", "openai"))
        provider = table(settings, "model_providers", name)
        url = _url_of_login(launch.env) if name == "openai" else provider.get("base_url")
        if not isinstance(url, str) or "aws" in provider or "bedrock" in name:
            raise cannot_front(f"codex's model provider {name}", "Set base_url")
        key = str(provider.get("env_key", ""))
        return Route(
            url,
            [*setup.traits.key_variables, key],
            launch.env,
            has_login=not launch.env.get(key),
            ca_variables=["CODEX_CA_CERTIFICATE"],
            objection=objection_to_dotenv(codex_home(launch.env) / ".env"),
        )

    def redirect(self, launch: Launch, setup: Setup, url: str) -> Launch:
        name = effective_config(launch.env).get("model_provider", "openai")
        if name in ("openai", OUR_PROVIDER):
            return super().redirect(passing_login(launch), setup, url)
        # The user's own provider keeps its name, its headers and so its conversations.
        moved = {"model_providers": {name: {"base_url": url, "supports_websockets": False}}}
        config = json.dumps(merged(given_config(launch.env), moved))
        return replace(launch, env={**launch.env, "CODEX_CONFIG": config})

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        try:
            kind = dig(json.loads(headers.get("x-codex-turn-metadata", "{}")), "request_kind")
        except ValueError:
            kind = None
        if kind == "compaction" or path.endswith("/compact"):
            return "compaction"
        name = headers.get("x-openai-subagent")
        if name:
            return _SUBAGENTS.get(name, "subagent")
        return "main" if kind == "turn" else "side"

    def same_effort(self, chosen: str, sent: str | None) -> bool:
        if chosen == "persistent":  # 2.14 sends it under another name.
            return sent in (chosen, "disabled")
        # 2.13's `ultra` is a way of working, for which it sends one of the model's top levels.
        return super().same_effort(chosen, sent) or (chosen == "ultra" and sent in ("xhigh", "max"))


def _url_of_login(env: Mapping[str, str]) -> str:
    """`codex login` stores a ChatGPT login or a key, in a file or else in the system's keyring."""
    try:
        login = json.loads((codex_home(env) / "auth.json").read_bytes())
    except (OSError, ValueError):
        login = None
    is_key = dig(login, "OPENAI_API_KEY") and dig(login, "auth_mode") in (None, "apikey")
    return API_URL if is_key else _CHATGPT_URL
