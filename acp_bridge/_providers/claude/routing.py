"""Which model an id means to Claude Code, and Claude Code behind the gateway."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._model.values import dig, objects
from acp_bridge._providers.claude.folder import Findings
from acp_bridge._providers.claude.launch import managed_settings
from acp_bridge._providers.claude.pins import ALIAS, DETOURS, KEYS, needs_host_control, pins
from acp_bridge._providers.claude.settings import Settings, combined, json_object, variables_in
from acp_bridge._providers.folders import is_on
from acp_bridge._providers.logins import passing_login
from acp_bridge._providers.routing import (
    Choice,
    ClientCertificate,
    Route,
    Routing,
    cannot_front,
    url_variable,
)
from acp_bridge._providers.setup import Setup

_FAMILIES = {"opusplan": ("opus", "sonnet"), "best": ("opus", "fable")}
_FULL_ID = re.compile(r"(claude-[a-z0-9-]+?)(?:[-@](\d{8})|-latest|-0)?(?:-v\d+(?::\d+)?)?$")
_DEFAULT_URL = "https://api.anthropic.com"
_API_KEY = "sk-ant-api"
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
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
    guesses_role = False
    refusal_status = 402  # it sends a request six times after a 400

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        # It may list a model only with its long context.
        spellings = [model, f"{model}[1m]"]
        if model in ("sonnet[1m]", "opus[1m]"):  # On 0.101 the plain names have that context.
            spellings.append(model.removesuffix("[1m]"))
        # On Vertex these have only full ids, in no fixed order. So has `fable` once it is set.
        if model in ("sonnet", "opus", "fable"):
            family = (id_ for id_ in offered if id_.startswith(f"claude-{model}-"))
            spellings += sorted((id_ for id_ in family if "[" not in id_), reverse=True)
        return next((id_ for id_ in spellings if id_ in offered), None)

    def same_model(self, chosen: str, ran: str) -> bool:
        chosen, ran = chosen.removesuffix("[1m]"), ran.removesuffix("[1m]")
        if super().same_model(chosen, ran):
            return True
        wanted, got = (_FULL_ID.search(id_.replace(".", "-")) for id_ in (chosen, ran))
        if wanted and got:  # an id without a date is answered by a dated one
            return wanted[1] == got[1] and (wanted[2] is None or got[2] in (None, wanted[2]))
        return any(family in re.split(r"\W", ran) for family in _FAMILIES.get(chosen, (chosen,)))

    def aliases(self, launch: Launch, setup: Setup) -> Mapping[str, str]:
        findings: Findings = setup.folder.findings or Findings()
        settings = combined(
            {"env": dict(launch.env)},
            json_object(launch.env.get("CLAUDE_MODEL_CONFIG", "")) or {},
            findings.user,
            findings.own,
            pins(launch.env, setup, findings),
            managed_settings(),
        )
        renamed = settings.get("modelOverrides")
        aliases = dict(renamed) if isinstance(renamed, dict) else {}
        for variable, model in variables_in(settings).items():
            alias = ALIAS.fullmatch(variable)
            if alias and model:
                aliases[alias[1].lower()] = aliases.get(model, model)
        return {name: str(model) for name, model in aliases.items()}

    def foreseen_swap(self, choice: Choice, launch: Launch, setup: Setup) -> str | None:
        if (choice.model, choice.mode) == ("haiku", "plan"):
            aliases = self.aliases(launch, setup)
            if aliases.get("haiku", "haiku") != aliases.get("sonnet"):
                return 'Sonnet in place of "haiku" in the mode "plan". Change the model or the mode'
        findings: Findings = setup.folder.findings or Findings()
        for settings in (findings.user, findings.own, managed_settings()):
            cap = self._effort_cap(settings, choice.model or "default")
            if cap in _EFFORTS and choice.effort in _EFFORTS[_EFFORTS.index(cap) + 1 :]:
                return (
                    f'the effort "{cap}" in place of "{choice.effort}", because of maxEffortLevel '
                    "in its settings. Choose a lower effort, or raise that setting"
                )
        return None

    def _effort_cap(self, settings: Settings, chosen: str) -> Any:
        """A model's own cap replaces the general one of the same file."""
        by_model = settings.get("modelSettings")
        for model in by_model if isinstance(by_model, dict) else ():
            cap = dig(by_model, model, "maxEffortLevel")
            if cap and self.same_model(chosen, model):
                return cap
        return settings.get("maxEffortLevel")

    def route(self, launch: Launch, setup: Setup) -> Route:
        findings: Findings = setup.folder.findings or Findings()
        files = combined(findings.user, findings.own)
        given = {name: value for name, value in launch.env.items() if name in setup.given}
        # A file's variables beat the process's, but for those that the bridge holds.
        env = {**launch.env, **variables_in(files), **given}
        if needs_host_control(launch.env, setup, findings):  # which drops the files' addresses
            env |= {name: launch.env.get(name, "") for name in (url_variable(setup), *DETOURS)}
        for detour in DETOURS:
            value = (given if url_variable(setup) in given else env).get(detour, "")
            if is_on(value):
                raise cannot_front(f"claude with {detour}")
        certificate = None
        file = env.get("CLAUDE_CODE_CLIENT_CERT")
        if file:
            passphrase = env.get("CLAUDE_CODE_CLIENT_KEY_PASSPHRASE", "")
            certificate = ClientCertificate(file, env.get("CLAUDE_CODE_CLIENT_KEY"), passphrase)
        has_others = any(env.get(name) != launch.env.get(name) for name in KEYS)
        url = env.get(url_variable(setup)) or _DEFAULT_URL
        return Route(
            url,
            setup.traits.key_variables,
            env,
            has_login=has_others or "apiKeyHelper" in files or "CLAUDE_CODE_OAUTH_TOKEN" in env,
            client_certificate=certificate,
            objection=_objection(url),
        )

    def redirect(self, launch: Launch, setup: Setup, url: str) -> Launch:
        launch = super().redirect(passing_login(launch), setup, url)
        return replace(launch, env={**launch.env, "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"})

    def token_prefix(self, key: str, enforcing: bool) -> str:
        # With this prefix it writes titles on Haiku, and without it on the chosen model.
        return f"{_API_KEY}03-" if key.startswith(_API_KEY) and not enforcing else ""

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        role = _ROLES.get(headers.get("x-claude-code-request-class", ""))
        if role:
            return role
        # 0.63 sends no class. A web search has only the API's tool.
        tools = {str(t.get("name")) for t in objects(body.get("tools")) if "input_schema" in t}
        if not tools:
            return "side"
        is_subagent = "x-claude-code-agent-id" in headers or tools.isdisjoint(_MAIN_TOOLS)
        return "subagent" if is_subagent else "main"


def _objection(url: str) -> str:
    if re.match(r"https?://api\.anthropic\.com(?![\w.-])", url, re.IGNORECASE):
        return "on any other address claude does not fetch an organisation's managed settings"
    managed = variables_in(managed_settings())
    if managed.keys() & {"ANTHROPIC_BASE_URL", *DETOURS}:
        return "an administrator's settings name its address"
    return ""
