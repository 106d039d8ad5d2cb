"""Claude Code behind the gateway."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._model.values import objects
from acp_bridge._providers.claude_folder import Findings
from acp_bridge._providers.claude_pins import DETOURS, KEYS, needs_host_control
from acp_bridge._providers.claude_settings import combined, variables_in
from acp_bridge._providers.logins import passing_login
from acp_bridge._providers.quirks import Setup, is_on
from acp_bridge._providers.routing import ClientCertificate, Route, Routing, cannot_front

_DEFAULT_URL = "https://api.anthropic.com"
_API_KEY = "sk-ant-api"
_MAIN_TOOLS = ("Agent", "EnterPlanMode", "ExitPlanMode")
_ROLES: Mapping[str, Role] = {
    "main": "main",
    "subagent": "subagent",
    "workflow": "subagent",
    "compaction": "compaction",
    "auxiliary": "side",
    "side_reply": "side",
}


class ClaudeRouting(Routing):
    refusal_status = 402  # it sends a request six times after a 400

    def route(self, launch: Launch, setup: Setup) -> Route:
        findings: Findings = setup.folder.findings or Findings()
        files = combined(findings.user, findings.own)
        given = {name: value for name, value in launch.env.items() if name in setup.given}
        # A file's variables beat the process's, but for those that the bridge holds.
        env = {**launch.env, **variables_in(files), **given}
        if needs_host_control(launch.env, setup, findings):  # which drops the files' addresses
            env |= {name: launch.env.get(name, "") for name in (self.url_variable, *DETOURS)}
        for detour in DETOURS:
            value = (given if self.url_variable in given else env).get(detour, "")
            if is_on(value):
                raise cannot_front(f"claude with {detour}")
        certificate = None
        if file := env.get("CLAUDE_CODE_CLIENT_CERT"):
            passphrase = env.get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "")
            certificate = ClientCertificate(file, env.get("CLAUDE_CODE_CLIENT_KEY"), passphrase)
        has_others = any(env.get(name) != launch.env.get(name) for name in KEYS)
        return Route(
            env.get(self.url_variable) or _DEFAULT_URL,
            self.key_variables,
            env,
            has_login=has_others or "apiKeyHelper" in files or "CLAUDE_CODE_OAUTH_TOKEN" in env,
            client_certificate=certificate,
        )

    def redirect(self, launch: Launch, url: str) -> Launch:
        launch = super().redirect(passing_login(launch), url)
        return replace(launch, env={**launch.env, "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"})

    def token_prefix(self, key: str, enforcing: bool) -> str:
        # With this prefix it writes titles on Haiku, and without it on the chosen model.
        return f"{_API_KEY}03-" if key.startswith(_API_KEY) and not enforcing else ""

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        if role := _ROLES.get(headers.get("x-claude-code-request-class", "")):
            return role
        # 0.44 and 0.31 send no class, and 0.31 no agent id. A web search has only the API's tool.
        tools = {str(t.get("name")) for t in objects(body.get("tools")) if "input_schema" in t}
        if not tools:
            return "side"
        is_subagent = "x-claude-code-agent-id" in headers or tools.isdisjoint(_MAIN_TOOLS)
        return "subagent" if is_subagent else "main"
