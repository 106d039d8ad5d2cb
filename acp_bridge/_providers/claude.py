"""Claude Code, through claude-agent-acp. A quirk holds for 0.31 to 0.101 unless it says so."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from acp_bridge._acp.agent import Agent
from acp_bridge._acp.failures import AUTH_REQUIRED
from acp_bridge._providers.quirks import Observer, Package, Quirks, Setup, user_home
from acp_bridge._types import Launch
from acp_bridge._values import dig, objects
from acp_bridge.events import ContextUsage, Event, Notice, Text, Unknown

_FAMILIES = {"opusplan": ("opus", "sonnet"), "best": ("opus", "fable")}
_FULL_ID = re.compile(r"(claude-[a-z0-9-]+?)(?:[-@](\d{8})|-latest|-0)?(?:-v\d+(?::\d+)?)?$")
_MARKERS = ("Compacting...", "\n\nCompacting completed.")  # 0.44 and 0.31 say these as answers


class ClaudeObserver(Observer):
    _announced: object = None

    def sift(self, event: Event) -> Event | None:
        if type(event) is Text:
            if event.meta and dig(event.meta, "claudeCode", "kind") == "informational":
                return Notice(severity="warning", text=event.text)
            if event.text in _MARKERS:
                return Notice(text=event.text.strip())
            if self._announced:
                self.saw_model(self._announced)
                self._announced = None
            return event if event.text else None  # 0.44 and 0.31 open with an empty chunk
        if type(event) is ContextUsage and "cost" not in (event.model_extra or ()):
            # 0.101 names the model that is about to write; after a compaction, the last that did.
            self._announced = dig(event.meta, "_claude/model")
        elif type(event) is Unknown and event.name == "_claude/sdkMessage":
            return self._read(dig(event.data, "message"))
        return event

    def saw_model(self, model: object) -> None:
        if model != "<synthetic>":  # the author of messages that the CLI makes up
            super().saw_model(model)

    def _read(self, message: Any) -> Event | None:
        if dig(message, "subtype") == "api_retry":
            status, cause = message.get("error_status"), message.get("error")
            # A bad key is retried for three minutes. One retry lets a login be refreshed.
            if status == 401 and message.get("attempt") != 1:
                self.error = {"code": AUTH_REQUIRED, "message": f"HTTP 401 {cause}"}
                self.hopeless = True
            failure = f"HTTP {status}" if status else "no answer"
            return Notice(severity="warning", text=f"Retrying after {failure}: {cause}")
        if dig(message, "type") == "assistant" and not message.get("parent_tool_use_id"):
            self.saw_model(dig(message, "message", "model"))
            self.error = None
            if cause := message.get("error"):  # 0.31 may end a failed turn as an empty success
                blocks = objects(dig(message, "message", "content"))
                said = " ".join(str(block.get("text", "")) for block in blocks)
                if cause != "max_output_tokens":
                    self.error = {"message": said, "data": {"errorKind": cause}}
        return None


class Claude(Quirks):
    package: Package | None = Package(
        "@agentclientprotocol/claude-agent-acp", "0.101.0", "claude-agent-acp", node=22
    )
    command: Sequence[str] = ("claude-agent-acp",)
    # Not all of CLAUDE_*: a host that runs inside Claude Code has some that change the child.
    variables: Sequence[str] = (
        "ANTHROPIC_*",
        "CLAUDE_CODE_CLIENT_*",
        "CLAUDE_CODE_DISABLE_*",
        "CLAUDE_CODE_EXECUTABLE",
        "CLAUDE_CODE_MAX_*",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_USE_*",
        "CLAUDE_CONFIG_DIR",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_TELEMETRY",
    )
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    login_variables = (
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_FOUNDRY",
        "CLAUDE_CODE_USE_VERTEX",
    )
    home_variable = "CLAUDE_CONFIG_DIR"
    base_url_variable = "ANTHROPIC_BASE_URL"
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {
        "api-key": "key",
        "login": "login",
    }
    login_hint = "Set a valid ANTHROPIC_API_KEY, or run `claude` and log in."
    unlisted_models = ("claude-*",)
    unlisted_at_launch = True  # a call would guess at the id
    asking_modes = ("default",)  # it starts in `auto`, which writes unasked
    observer = ClaudeObserver

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        home = Path(env.get("CLAUDE_CONFIG_DIR") or user_home(env) / ".claude")
        return [home / ".credentials.json"]

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        # Suggestions are requests to the model that nobody here would read.
        env = {"CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false", **launch.env}
        if setup.has_mcp_servers:  # 0.44 would prompt without a server that takes 2 s to start
            env = {"MCP_CONNECTION_NONBLOCKING": "0", "MCP_CONNECT_TIMEOUT_MS": "20000", **env}
        if model := setup.unlisted_model:
            env |= {"ANTHROPIC_MODEL": model, "ANTHROPIC_CUSTOM_MODEL_OPTION": model}
        return replace(launch, env=env)

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        # 0.31 lists `sonnet[1m]` and no `sonnet`.
        return next((id_ for id_ in (model, f"{model}[1m]") if id_ in offered), None)

    def same_model(self, chosen: str, ran: str) -> bool:
        chosen, ran = chosen.removesuffix("[1m]"), ran.removesuffix("[1m]")
        if super().same_model(chosen, ran):
            return True
        wanted, got = (_FULL_ID.search(id_.replace(".", "-")) for id_ in (chosen, ran))
        if wanted and got:  # an id without a date is answered by a dated one
            return wanted[1] == got[1] and (wanted[2] is None or got[2] in (None, wanted[2]))
        return any(family in re.split(r"\W", ran) for family in _FAMILIES.get(chosen, (chosen,)))

    def survives_api_errors(self, agent: Agent) -> bool:
        return agent.version >= (0, 44)  # 0.31 then ends the next turn without running it

    def cost_survives_resume(self, agent: Agent) -> bool:
        return agent.version > (0, 44, 0)

    def system_prompt_fields(self, agent: Agent, text: str) -> dict[str, Any]:
        return {"_meta": {"systemPrompt": {"append": text}}}

    def session_meta(self) -> dict[str, Any]:
        # The only word of retries, and before 0.101 of the model that answered.
        wanted = [{"type": "system", "subtype": "api_retry"}, {"type": "assistant"}]
        return {"claudeCode": {"emitRawSDKMessages": wanted}}
