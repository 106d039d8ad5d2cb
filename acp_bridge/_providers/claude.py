"""Claude Code, through claude-agent-acp. A quirk holds for 0.31 to 0.101 unless it says so."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from acp_bridge._acp.agent import Agent, parse_version
from acp_bridge._model.content import Block
from acp_bridge._model.traits import declared
from acp_bridge._model.types import Launch, OptionValue
from acp_bridge._model.values import dig
from acp_bridge._providers.claude_commands import command_kind
from acp_bridge._providers.claude_files import ClaudeFiles
from acp_bridge._providers.claude_folder import Findings, judge
from acp_bridge._providers.claude_output import RAW_MESSAGES, ClaudeObserver
from acp_bridge._providers.claude_pins import needs_host_control, needs_placeholder, pins, wants_max
from acp_bridge._providers.claude_routing import ClaudeRouting
from acp_bridge._providers.claude_settings import (
    combined,
    config_directory,
    json_object,
    variables_in,
)
from acp_bridge._providers.folders import json_files, paths_in
from acp_bridge._providers.logins import NO_KEY, withholding_login
from acp_bridge._providers.node import manifest_of
from acp_bridge._providers.quirks import (
    CommandKind,
    Folder,
    Package,
    Quirks,
    Setup,
    Trust,
    is_on,
    user_home,
)
from acp_bridge._providers.recipes import StubRecipe
from acp_bridge._providers.tool_shell import cloud_credentials
from acp_bridge._sandbox.paths import AgentPaths
from acp_bridge.events import ToolCall

_FAMILIES = {"opusplan": ("opus", "sonnet"), "best": ("opus", "fable")}
_FULL_ID = re.compile(r"(claude-[a-z0-9-]+?)(?:[-@](\d{8})|-latest|-0)?(?:-v\d+(?::\d+)?)?$")
_TOOL_SETUP = Path(__file__).with_name("claude_tools.sh")
_AWS = ("AWS_*", "CLAUDE_CODE_AWS_*", "CLAUDE_CODE_SKIP_*_AUTH", "ENABLE_PROMPT_CACHING_1H_BEDROCK")
_GOOGLE = (
    *("CLAUDE_CODE_SKIP_*_AUTH", "CLOUDSDK_*", "CLOUD_ML_REGION", "GCE_METADATA_*"),
    *("GCLOUD_PROJECT", "GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_*", "VERTEX_REGION_*"),
)
_AZURE = ("AZURE_*", "CLAUDE_CODE_SKIP_*_AUTH", "IDENTITY_ENDPOINT", "IDENTITY_HEADER", "MSI_*")
_MANAGED_SETTINGS = Path("/etc/claude-code/managed-settings.json")
_CLOUDS = {"aws": _AWS, "google": _GOOGLE, "azure": _AZURE}
_SETTINGS = (
    "CLAUDE.md agents commands hooks local output-styles plugins rules settings.json "
    "settings.local.json skills"
)


class Claude(Quirks):
    package: Package | None = Package(
        "@agentclientprotocol/claude-agent-acp", "0.101.0", "claude-agent-acp", node=22
    )
    command: Sequence[str] = ("claude-agent-acp",)
    vendor = "anthropic"
    # Not all of CLAUDE_*: a host that runs inside Claude Code has some that change the child.
    variables: Sequence[str] = (
        "ANTHROPIC_*",
        "API_TIMEOUT_MS",
        "BASH_*_TIMEOUT_MS",
        "CLAUDE_CODE_API_KEY_HELPER_TTL_MS",
        "CLAUDE_CODE_CERT_STORE",
        "CLAUDE_CODE_CLIENT_*",
        "CLAUDE_CODE_DISABLE_*",
        "CLAUDE_CODE_EXECUTABLE",
        "CLAUDE_CODE_GIT_BASH_PATH",
        "CLAUDE_CODE_MAX_*",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_PROXY_*",
        "CLAUDE_CODE_SUBPROCESS_ENV_SCRUB",
        "CLAUDE_CODE_USE_*",
        "CLAUDE_CONFIG_DIR",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_GROWTHBOOK",
        "DISABLE_PROMPT_CACHING*",
        "DISABLE_TELEMETRY",
        "MAX_MCP_OUTPUT_TOKENS",
        "MCP_TIMEOUT",
        "MCP_TOOL_TIMEOUT",
    )
    switches: ClassVar[Mapping[str, Sequence[str]]] = {
        "CLAUDE_CODE_USE_ANTHROPIC_AWS": _AWS,
        "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": _GOOGLE,
        "CLAUDE_CODE_USE_BEDROCK": _AWS,
        "CLAUDE_CODE_USE_FOUNDRY": _AZURE,
        "CLAUDE_CODE_USE_MANTLE": _AWS,
        "CLAUDE_CODE_USE_VERTEX": _GOOGLE,
    }
    login_variables = (
        "CLAUDE_CODE_OAUTH_TOKEN",
        "CLAUDE_CODE_USE_BEDROCK",
        "CLAUDE_CODE_USE_FOUNDRY",
        "CLAUDE_CODE_USE_VERTEX",
    )
    auth_methods: ClassVar[Mapping[str, Literal["key", "login", "other"]]] = {
        "api-key": "key",
        "login": "login",
    }
    login_hint = (
        "Set a valid ANTHROPIC_API_KEY, or run `claude` and log in. A login goes to a base URL "
        'only with auth_method="login".'
    )
    unlisted_models = ("claude-*",)
    unlisted_at_launch = True  # a call would guess at the id
    tested = ("0.31.0", "0.101.0")
    traits = declared(
        asking_modes=("default",),  # it starts in `auto`, which writes unasked
        safe_commands_unasked=True,
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        home_variable="CLAUDE_CONFIG_DIR",
        base_url_variable="ANTHROPIC_BASE_URL",
    )
    # Or it shows the model only a name, behind its own search tool.
    host_tool_meta: ClassVar[Mapping[str, Any]] = {"anthropic/alwaysLoad": True}
    reading_modes = ("plan", "dontAsk")
    folder_hooks = (".claude/settings*.json",)
    caps_cost = True
    observer = ClaudeObserver
    conversation_files = ClaudeFiles
    stub_recipe = StubRecipe(
        "anthropic",
        env={"CLAUDE_CODE_MAX_RETRIES": "0", "DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"},
    )

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        return [config_directory(env) / ".credentials.json"]

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        home = config_directory(env)
        servers = (home if env.get("CLAUDE_CONFIG_DIR") else user_home(env)) / ".claude.json"
        parsed = json_files(home / "settings.json", _MANAGED_SETTINGS)
        for own in json_files(servers).values():  # It also has the servers of other folders.
            here = (dig(own, "projects", str(place)) for place in (folder, *folder.parents))
            parsed[servers] = [dig(each, "mcpServers") for each in (own, *here)]
        variables = {**env, **variables_in(parsed.get(home / "settings.json", {}))}
        needed = [globs for switch, globs in self.switches.items() if is_on(variables.get(switch))]
        state = paths_in(home, "debug file-history plans projects tasks todos")
        if any(path.exists() for path in self.login_files(env)):
            state.append(home)  # It refreshes a login by rename, under a lock beside it.
        return AgentPaths(
            state=state,
            settings=[servers, *paths_in(home, _SETTINGS)],
            parsed=parsed,
            scratch=paths_in(home, "ide session-env sessions shell-snapshots"),
            read=[home, _TOOL_SETUP, setup.cache_dir / "claude-plugins"],
            clouds=[cloud for cloud, globs in _CLOUDS.items() if globs in needed],
        )

    def is_too_old_to_confine(self, executable: Path) -> bool:
        # 0.31 stops if it cannot rewrite `.claude.json`, which can name programs to run.
        manifest = manifest_of(str(executable))
        is_adapter = str(dig(manifest, "name")).endswith("/claude-agent-acp")
        return is_adapter and parse_version(str(dig(manifest, "version"))) < (0, 44)

    def routing(self) -> ClaudeRouting:
        return ClaudeRouting(self.base_url_variable, self.key_variables)

    def judge_folder(self, env: Mapping[str, str], cwd: Path, trust: Trust) -> Folder:
        return judge(env, cwd, trust)

    def allow_for_grants(self, launch: Launch, setup: Setup) -> Folder:
        return judge(launch.env, Path(launch.cwd), setup.trust, setup.granted)

    def launch_options(self, options: Mapping[str, OptionValue]) -> Mapping[str, OptionValue]:
        # 0.44 and 0.31 accept this effort in a call, and run another.
        return {"effort": "max"} if wants_max(options) else {}

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        if self.base_url_variable in setup.given and setup.auth_method != "login":
            launch = withholding_login(launch)
        # Suggestions are requests to the model that nobody here would read.
        env = {"CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false", **launch.env}
        if env.get("CLAUDE_ENV_FILE") not in (None, str(_TOOL_SETUP)):
            env["ACP_BRIDGE_ENV_FILE"] = env["CLAUDE_ENV_FILE"]  # our file runs the caller's
        env["CLAUDE_ENV_FILE"] = str(_TOOL_SETUP)
        if setup.has_mcp_servers:  # 0.44 would prompt without a server that takes 2 s to start
            env = {"MCP_CONNECTION_NONBLOCKING": "0", "MCP_CONNECT_TIMEOUT_MS": "20000", **env}
        if setup.folder.findings and (usual := setup.folder.findings.usual_model):
            env.setdefault("ANTHROPIC_MODEL", usual)
        if setup.folder.findings and setup.folder.findings.plugin:
            setup.folder.findings.plugin.write(setup.cache_dir)
        if model := setup.unlisted_model:
            env |= {"ANTHROPIC_MODEL": model, "ANTHROPIC_CUSTOM_MODEL_OPTION": model}
        return replace(launch, env=env)

    def spare_terms(self, setup: Setup) -> object:
        return ()  # the adapter starts the CLI for each session, in its directory

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        # 0.31 lists `sonnet[1m]` and no `sonnet`.
        spellings = [model, f"{model}[1m]"]
        if model in ("sonnet", "opus"):  # on Vertex they have only full ids, in no fixed order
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

    def survives_api_errors(self, agent: Agent) -> bool:
        return agent.version >= (0, 44)  # 0.31 then ends the next turn without running it

    def cost_survives_resume(self, agent: Agent) -> bool:
        return agent.version > (0, 44, 0)

    def system_prompt_fields(self, agent: Agent, text: str) -> dict[str, Any]:
        return {"_meta": {"systemPrompt": {"append": text}}}

    def command_kind(
        self, agent: Agent, blocks: Sequence[Block], listed: Collection[str]
    ) -> CommandKind:
        return command_kind(blocks, listed)

    def calls_server(self, call: ToolCall, server: str) -> bool:
        return str(dig(call.meta, "claudeCode", "toolName")).startswith(f"mcp__{server}__")

    def session_meta(self) -> dict[str, Any]:
        return {"claudeCode": {"emitRawSDKMessages": RAW_MESSAGES}}

    def session_fields(self, agent: Agent, launch: Launch, setup: Setup) -> dict[str, Any]:
        findings: Findings = setup.folder.findings or Findings()
        # 0.44 and 0.31 drop this variable once a session has settings.
        models = json_object(launch.env.get("CLAUDE_MODEL_CONFIG", "")) or {}
        held = pins(launch.env, setup, findings, takes_max=agent.version > (0, 44, 0))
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
        return {"_meta": combined(self.session_meta(), {"claudeCode": {"options": options}})}
