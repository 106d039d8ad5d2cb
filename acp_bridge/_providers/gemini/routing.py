"""Which model an id means to gemini, and gemini behind the gateway."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import quote
from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.environment import has_proxy
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.gemini.folder import Findings, routing_in_home
from acp_bridge._providers.gemini.settings import Settings, read_settings
from acp_bridge._providers.logins import passing_login
from acp_bridge._providers.routing import Choice, Route, Routing, cannot_front
from acp_bridge._providers.setup import Setup

_ALIASES = {"pro": r"-pro\b", "flash": r"-flash\b(?!-lite)", "flash-lite": r"-flash-lite\b"}
# Once it lists the first of these, it runs that one for the older ids that match.
_REPLACES = {
    "gemini-3.8-flash": r"gemini-3(\.5)?-flash",
    "gemini-3.5-flash": r"gemini-(2\.5|3|3\.8)-flash",
    "gemini-3.5-flash-lite": r"gemini-3\.1-flash-lite",
    "gemini-3.1-pro-preview": r"gemini-3-pro-preview",
    "gemini-3.1-pro-preview-customtools": r"gemini-3-pro-preview",
}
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
        # With a key it asks for this variant of a model, whichever of the two ids it is given.
        chosen, ran = chosen.removesuffix("-customtools"), ran.removesuffix("-customtools")
        return chosen.startswith("auto") or super().same_model(chosen, ran)

    def aliases(self, launch: Launch, setup: Setup) -> Mapping[str, str]:
        aliases = {}
        for kind in ("aliases", "customAliases"):
            configs = dig(_settings(launch.env), "modelConfigs", kind)
            for name in configs if isinstance(configs, dict) else ():
                aliases[name] = str(dig(configs, name, "modelConfig", "model") or name)
        return aliases

    def foreseen_swap(self, choice: Choice, launch: Launch, setup: Setup) -> str | None:
        for successor, older in _REPLACES.items():
            is_replaced = successor in choice.offered_models and re.fullmatch(
                older, choice.model or ""
            )
            if is_replaced and choice.model not in choice.offered_models:
                return (
                    f'"{successor}" in place of {quote(choice.model)}. Choose a model that it lists'
                )
        return None

    def route(self, launch: Launch, setup: Setup) -> Route:
        env = launch.env
        has_key = bool(env.get("GEMINI_API_KEY"))
        auth_type = dig(_settings(env), "security", "auth", "selectedType")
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
        if not has_proxy(launch.env):  # With these set, 0.47 on Node 26 reaches no MCP server.
            env = {name: value for name, value in launch.env.items() if name.lower() != "no_proxy"}
            launch = replace(launch, env=env)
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


def _settings(env: Mapping[str, str]) -> Settings:
    return read_settings(Path(env.get("GEMINI_CLI_HOME") or user_home(env)))
