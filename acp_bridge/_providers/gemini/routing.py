"""Which model an id means to gemini, and gemini behind the gateway."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.gemini.folder import Findings, routing_in_home
from acp_bridge._providers.gemini.settings import read_settings
from acp_bridge._providers.logins import passing_login
from acp_bridge._providers.routing import Route, Routing, cannot_front
from acp_bridge._providers.setup import Setup

_ALIASES = {"pro": r"-pro\b", "flash": r"-flash\b(?!-lite)", "flash-lite": r"-flash-lite\b"}
_API = ("GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com")
_CODE_ASSIST = ("CODE_ASSIST_ENDPOINT", "https://cloudcode-pa.googleapis.com")
_ADDRESSES = {
    "gemini-api-key": _API,
    "gateway": _API,
    "oauth-personal": _CODE_ASSIST,
    "compute-default-credentials": _CODE_ASSIST,
}


class GeminiRouting(Routing):
    guesses_role = False

    def same_model(self, chosen: str, ran: str) -> bool:
        if chosen in _ALIASES and re.search(_ALIASES[chosen], ran):
            return True
        return chosen.startswith("auto") or super().same_model(chosen, ran)

    def route(self, launch: Launch, setup: Setup) -> Route:
        env = launch.env
        settings = read_settings(Path(env.get("GEMINI_CLI_HOME") or user_home(env)))
        has_key = bool(env.get("GEMINI_API_KEY"))
        auth_type = dig(settings, "security", "auth", "selectedType")
        auth_type = auth_type or (has_key and "gemini-api-key")
        if not auth_type:
            raise cannot_front("gemini with no key and no login", "Set GEMINI_API_KEY or log in")
        if str(auth_type) not in _ADDRESSES:
            raise cannot_front(f"gemini with the auth type {auth_type}")
        variable, default = address = _ADDRESSES[auth_type]
        findings: Findings = setup.folder.findings or Findings()
        # The default would get a key that is meant for another address, or miss the proxy.
        for name in sorted((findings.routing | routing_in_home(env)) - env.keys()):
            if name == variable or name.lower() in ("https_proxy", "http_proxy"):
                raise cannot_front(f"gemini with {name} in a .env file", "Give it in Provider.env")
        url = env.get(variable) or default
        return Route(url, setup.traits.key_variables, env, has_login=address is _CODE_ASSIST)

    def redirect(self, launch: Launch, setup: Setup, url: str) -> Launch:
        return super().redirect(passing_login(launch), setup, url)

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        request = body.get("request") or body
        tools = {
            str(function.get("name"))
            for group in objects(dig(request, "tools"))
            for function in objects(group.get("functionDeclarations"))
        }
        if tools:  # no header tells: a sub-agent is known by the tool with which it ends
            return "subagent" if "complete_task" in tools else "main"
        parts = objects(dig(request, "systemInstruction", "parts"))
        compacts = any("<state_snapshot>" in str(part.get("text")) for part in parts)
        return "compaction" if compacts else "side"
