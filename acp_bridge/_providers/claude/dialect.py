"""What a session of Claude Code is opened with, and what each of its slash commands does."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from acp_bridge._acp.agent import Agent
from acp_bridge._model.content import COMMON_IMAGES, PDF, Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import Launch
from acp_bridge._providers.claude.folder import Findings
from acp_bridge._providers.claude.pins import needs_host_control, needs_placeholder, pins
from acp_bridge._providers.claude.plugin import PLUGIN
from acp_bridge._providers.claude.settings import combined, json_object, variables_in
from acp_bridge._providers.dialect import Dialect, command_name
from acp_bridge._providers.logins import NO_KEY
from acp_bridge._providers.setup import Setup
from acp_bridge._providers.tool_shell import cloud_credentials

_NAMES: dict[CommandKind, str] = {
    "clear": "clear new reset",
    "local": "agents color context cost list-agents peers recap reload-plugins reload-skills "
    "name rename stats usage",
    "turn": "compact goal init review security-review",
    "writes": "commit commit-push-pr heapdump insights team-onboarding ultrareview "
    "__remote-workflow workflow-launch-exec",
    "forbidden": "add-dir advisor auto-mode-setup design-consent design-revoke doctor extra-usage "
    "fast fewer-permission-prompts focus import login logout marketplace memory-pause "
    "pause-memory plugin plugins remote-control statusline toggle-memory update-config "
    "usage-credits",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Alone these show a setting. With these arguments they save it.
_SAVING = {
    **dict.fromkeys(("autocompact", "config", "output-style", "settings"), re.compile(r"\S")),
    "mcp": re.compile(r"\b(en|dis)able\b", re.IGNORECASE),
}
_FOR_THE_SESSION = ("effort", "model")  # where they are listed: none of these versions saves them


class ClaudeDialect(Dialect):
    renews_system_prompt = True

    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        findings: Findings = setup.folder.findings or Findings()
        # 0.63 drops this variable once a session has settings.
        models = json_object(launch.env.get("CLAUDE_MODEL_CONFIG", "")) or {}
        held = pins(launch.env, setup, findings)
        # A folder's variables may be secrets, and settings show on the CLI's command line.
        handed_over = {key: value for key, value in findings.handed_over.items() if key != "env"}
        options: dict[str, Any] = {
            "settings": combined(models, handed_over, held),
            "title": "acp-bridge",  # or else the first prompt goes to another model for one
            "env": variables_in(findings.handed_over),
        }
        if launch.env.get("ANTHROPIC_MODEL") == "default":  # the CLI would send that very word
            options["env"]["ANTHROPIC_MODEL"] = ""
        # This is the final launch, so it has the credentials that `around_process` supplied.
        hidden = cloud_credentials(launch.env, setup)
        options["env"]["ACP_BRIDGE_HIDDEN"] = " ".join(hidden)
        if needs_placeholder(launch.env, setup, findings):  # also before it reads its settings
            options["env"] |= {"ANTHROPIC_API_KEY": NO_KEY, "CLAUDE_CODE_OAUTH_TOKEN": ""}
        if needs_host_control(launch.env, setup, findings):
            options["env"]["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] = "1"
        if setup.cost_cap:
            options["maxBudgetUsd"] = setup.cost_cap
        if setup.folder.kept_out:
            options["settingSources"] = ["user"]
        if any(path.name == "scheduled_tasks.json" for path in setup.folder.kept_out):
            options["env"]["CLAUDE_CODE_DISABLE_CRON"] = "1"
        if findings.server_files:
            options["extraArgs"] = {"mcp-config": str(findings.server_files[-1])}
        if findings.plugin:  # the option `plugins` would replace a list in `session_meta`
            directory = findings.plugin.directory(setup.cache_dir)
            options.setdefault("extraArgs", {})["plugin-dir"] = str(directory)
        return {"_meta": {"claudeCode": {"options": options}}}

    def system_prompt_fields(self, agent: Agent, text: str) -> dict[str, Any]:
        # With a snapshot, 0.101 keeps the system prompt that the conversation began with.
        return {"_meta": {"systemPrompt": {"append": text, "snapshot": False}}}

    def media_types(
        self, agent: Agent, launch: Launch, setup: Setup, model: str | None
    ) -> Sequence[str]:
        # 0.63 drops a PDF too.
        return (*COMMON_IMAGES, PDF) if agent.version >= (0, 101) else COMMON_IMAGES

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        return command_kind(blocks, listed)


def command_kind(blocks: Sequence[Block], listed: Collection[str]) -> CommandKind:
    """The CLI finds a command in any block, and which one it takes depends on its version."""
    kinds = [_kind(block, listed) for block in blocks]
    for kind in ("forbidden", "writes"):
        if kind in kinds:
            return kind
    if len(kinds) == 1:
        return kinds[0]
    return "turn" if set(kinds) - {"none"} == {"turn"} else "none"


def _kind(block: Block, listed: Collection[str]) -> CommandKind:
    name = command_name(block)
    if not name:
        return "none"
    if name in _SAVING:
        arguments = block["text"].lstrip()[len(name) + 1 :]
        if _SAVING[name].search(arguments):
            return "forbidden"
        return "local" if name in listed else "none"
    if name in _FOR_THE_SESSION:
        return "local" if name in listed else "forbidden"
    is_listed = name in listed or f"{PLUGIN}:{name}" in listed
    return _KINDS.get(name, "turn" if is_listed else "none")
